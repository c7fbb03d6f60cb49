"""The most that an image may hold. Each limit is well above what real images have; docs/sources.md lists them."""

from typing import NamedTuple

from cache_tiers.errors import Unsupported


class Limit(NamedTuple):
    most: int
    counted: str
    """What is counted, as it reads after a number."""

    def check(self, amount: int, where: str) -> None:
        if amount > self.most:
            raise self.refusal(where)

    def refusal(self, where: str) -> Unsupported:
        return Unsupported(f"{where} is past the limit of {self.most:,} {self.counted}: rebuild the image within it")


ENTRIES = Limit(2_000_000, "entries")
"""In all layers together, as they are all in memory until they are merged; and in the merged tree."""
TAR_ENTRIES = Limit(1_000_000, "entries")
"""A tar does not state its count, so the time that a refusal takes is in proportion to this."""
PATH_BYTES = Limit(4096, "bytes in a path")
NAME_BYTES = Limit(255, "bytes in a file name")
PATH_DEPTH = Limit(256, "components in a path")
TARGET_BYTES = Limit(4095, "bytes in a link's target")
XATTR_NAME_BYTES = Limit(255, "bytes in the name of an xattr")
XATTR_VALUE_BYTES = Limit(65_535, "bytes in the value of an xattr")
XATTR_BYTES = Limit(128 << 10, "bytes of xattrs on one entry")
HEADER_BYTES = Limit(1 << 20, "bytes of extended headers on one entry")
LAYER_HEADER_BYTES = Limit(256 << 20, "bytes of extended headers")
UNPACKED_BYTES = Limit(256 << 30, "bytes unpacked")
TRAILING_BYTES = Limit(64 << 20, "bytes after the end of the tar archive")
ZSTD_WINDOW_BYTES = Limit(128 << 20, "bytes in a zstd window")
MANIFEST_BYTES = Limit(4 << 20, "bytes in a manifest")
CONFIG_BYTES = Limit(16 << 20, "bytes in an image config")
MANIFESTS = Limit(256, "manifests")
LAYERS = Limit(1000, "layers")


def check_path(path: bytes, where: str) -> None:
    """Refuse a path, spelled like `Entry.path`, that is too long or too deep."""
    if len(path) > NAME_BYTES.most:  # A shorter one is within all three limits.
        where = f"{quoted(path)} in {where}"
        PATH_BYTES.check(len(path), where)
        names = path.split(b"/")
        PATH_DEPTH.check(len(names), where)
        NAME_BYTES.check(max(map(len, names)), where)


def check_xattrs(xattrs: dict[bytes, bytes], path: bytes, where: str) -> None:
    where = f"{quoted(path)} in {where}"
    XATTR_NAME_BYTES.check(max(map(len, xattrs), default=0), where)
    XATTR_VALUE_BYTES.check(max(map(len, xattrs.values()), default=0), where)
    XATTR_BYTES.check(sum(len(name) + len(value) for name, value in xattrs.items()), where)


def quoted(text: bytes) -> str:
    """Spell a name from an image for a message: escaped, and cut to a length that fits a line."""
    return repr(text[:120].decode(errors="backslashreplace")) + ("..." if len(text) > 120 else "")
