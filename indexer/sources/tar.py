"""Streams a layer's tar. Unlike `tarfile` it is quick, keeps no entries, and raises if the archive is cut short."""

from collections.abc import Iterator

from cache_tiers.errors import Damaged, Unsupported
from indexer.format import limits
from indexer.format.entries import NO_ID, Entry, Kind
from indexer.format.limits import quoted
from indexer.sources import sparse
from indexer.sources.base import Body
from indexer.sources.blocks import BlockStream, Stream
from indexer.sources.tar_header import BLOCK, Header, clean_path, decimal, parse_header, parse_records, pax_time, text
from indexer.sources.tar_xattrs import pax_xattrs

_END = bytes(BLOCK)
_KINDS = {
    b"0": Kind.FILE,
    b"\0": Kind.FILE,
    b"7": Kind.FILE,
    b"S": Kind.FILE,
    b"1": Kind.HARDLINK,
    b"2": Kind.SYMLINK,
    b"3": Kind.CHAR,
    b"4": Kind.BLOCK,
    b"5": Kind.DIRECTORY,
    b"6": Kind.FIFO,
}
_EXTENSIONS = {b"x", b"g", b"L", b"K", b"V"}
_LONG_NAMES = {b"L": b"path", b"K": b"linkpath"}
_WHITEOUT = b".wh."
_OPAQUE = b".wh..wh..opq"
_EROFS_MAGIC = b"\xe2\xe1\xf5\xe0"
_SQUASHFS_MAGIC = b"hsqs"
_SUPERBLOCK_BYTES = 128 << 10
"""How far into a disk image its superblock may lie."""


class TarReader:
    def __init__(self, stream: Stream, label: str, *, xattrs: bool = True) -> None:
        self._stream = stream
        self._label = label
        self._with_xattrs = xattrs
        self._header_bytes = 0
        self._earlier_header_bytes = 0

    def entries(self) -> Iterator[tuple[Entry, Body | None]]:
        """Yield each entry, then read the stream to its end, so that whoever hashes it has seen all of it."""
        count = unpacked = 0
        try:
            while found := self._next_header():
                entry, stored, body = self._read_entry(*found)
                count += 1
                unpacked += entry.size
                limits.TAR_ENTRIES.check(count, self._label)
                limits.UNPACKED_BYTES.check(unpacked, self._label)
                _apply_whiteout(entry)
                yield entry, body if entry.size else None
                stored.finish()
        except ValueError as error:
            raise _damaged(self._label, f"{error}, before byte {self._stream.position:,}") from error
        # EROFS and ext4 begin with 1,024 zero bytes, which is also how an empty tar archive looks.
        if not count and (start := self._stream.read(_SUPERBLOCK_BYTES)).strip(b"\0"):
            raise self._not_tar("an EROFS file system" if start.startswith(_EROFS_MAGIC) else "a disk image")
        limits.TRAILING_BYTES.check(self._stream.skip(limits.TRAILING_BYTES.most + 1), self._label)

    def _next_header(self) -> tuple[bytes, Header, dict[bytes, bytes]] | None:
        """Return the next entry's own header, with what the extended headers before it say."""
        pax: dict[bytes, bytes] = {}
        long_names: dict[bytes, bytes] = {}
        self._earlier_header_bytes = self._header_bytes
        while (block := self._stream.read(BLOCK)) != _END and len(block) == BLOCK:
            header = self._parse(block)
            if header.type not in _EXTENSIONS:
                pax.update(each for each in long_names.items() if each[1])
                return block, header, pax
            data = self._read_extension(header.size)
            if header.type in _LONG_NAMES:
                long_names[_LONG_NAMES[header.type]] = text(data)
            elif header.type != b"V":
                pax = sparse.pax_fields(parse_records(data))
            if header.type in (b"g", b"V"):
                # A global header or a volume label is no file and applies to none, but uses up the headers before it.
                pax, long_names = {}, {}
        if block != _END and (pax or long_names or block.strip(b"\0")):
            raise ValueError("it ends inside a header")
        if self._stream.read(BLOCK).strip(b"\0"):
            raise ValueError("a header is blank")
        return None

    def _parse(self, block: bytes) -> Header:
        try:
            return parse_header(block)
        except ValueError:
            if self._stream.position == BLOCK and block.startswith(_SQUASHFS_MAGIC):
                raise self._not_tar("a squashfs file system") from None
            raise

    def _not_tar(self, found: str) -> Unsupported:
        return Unsupported(f"{self._label} is {found}, not a tar archive: build the image with tar layers")

    def _read_extension(self, size: int) -> bytes:
        if size < 0:
            raise ValueError("a header has a negative size")
        self._header_bytes += max(size, 32)  # Empty headers count too, or an archive could have endless ones.
        limits.HEADER_BYTES.check(self._header_bytes - self._earlier_header_bytes, self._label)
        limits.LAYER_HEADER_BYTES.check(self._header_bytes, self._label)
        data = self._stream.read(size)
        if len(data) < size:
            raise ValueError("it ends inside a header")
        self._stream.skip(-size % BLOCK)
        return data

    def _read_entry(self, block: bytes, header: Header, pax: dict[bytes, bytes]) -> tuple[Entry, "_Stored", Body]:
        pax_sparse = bool(pax) and header.type != b"S" and sparse.is_pax_sparse(pax)
        entry = self._describe(header, pax, pax.get(b"GNU.sparse.name") if pax_sparse else None)
        stored = _Stored(self._stream, entry.size, entry.path, self._label)
        if not pax_sparse and header.type != b"S":
            return entry, stored, stored
        if pax_sparse and entry.kind == Kind.FILE:
            start = self._stream.position
            size, numbers = sparse.pax_map(pax, entry.size, lambda: self._read_extension(BLOCK))
            stored.left -= self._stream.position - start
        elif header.type == b"S" and header.is_gnu:  # star has this type too, with another layout.
            size, numbers = sparse.gnu_map(block, lambda: self._read_extension(BLOCK))
        else:
            raise ValueError(f"{quoted(entry.path)} has a sparse map that does not suit its header")
        entry.size = size
        return entry, stored, BlockStream(sparse.expand(size, numbers, stored.left, stored))

    def _describe(self, header: Header, pax: dict[bytes, bytes], sparse_name: bytes | None) -> Entry:
        name = pax.get(b"path") or header.name
        kind = Kind.DIRECTORY if header.type == b"\0" and name.endswith(b"/") else _KINDS.get(header.type)
        if kind is None:
            raise ValueError(f"{quoted(name)} has the unknown type {quoted(header.type)}")
        path = clean_path(sparse_name or name)
        limits.check_path(path, self._label)
        entry = Entry(path, kind, header.mode & 0o7777, header.uid, header.gid, header.mtime, 0, header.size)
        if pax:
            _apply_numbers(entry, pax)
            entry.xattrs = pax_xattrs(pax, path, self._label) if self._with_xattrs else ()
        if kind != Kind.FILE:  # No other kind has data, whatever size its header states.
            entry.size = 0
        if kind in (Kind.SYMLINK, Kind.HARDLINK):
            entry.target = self._target(entry, pax.get(b"linkpath") or header.link)
        elif kind in (Kind.CHAR, Kind.BLOCK):
            entry.major, entry.minor = header.major, header.minor
        ids_fit = 0 <= entry.uid < NO_ID and 0 <= entry.gid < NO_ID
        if not ids_fit or entry.major >> 12 or entry.minor >> 20 or entry.size < 0 or abs(entry.mtime) >> 63:
            raise ValueError(f"{quoted(path)} has an owner, size, time or device number out of range")
        return entry

    def _target(self, entry: Entry, target: bytes) -> bytes:
        if not target or b"\0" in target:
            raise ValueError(f"the link {quoted(entry.path)} has no valid target")
        limits.TARGET_BYTES.check(len(target), f"{quoted(entry.path)} in {self._label}")
        return clean_path(target) if entry.kind == Kind.HARDLINK else target


class _Stored:
    """The data that follows one header."""

    __slots__ = ("_label", "_padding", "_path", "_stream", "left")

    def __init__(self, stream: Stream, size: int, path: bytes, label: str) -> None:
        self.left = size
        self._padding = -size % BLOCK
        self._stream = stream
        self._path = path
        self._label = label

    def read(self, size: int, /) -> bytes:
        size = min(size, self.left)
        data = self._stream.read(size)
        if len(data) < size:
            raise self._cut()
        self.left -= size
        return data

    def finish(self) -> None:
        # `umoci insert` ends its layers without the last file's padding.
        if self._stream.skip(self.left + self._padding) < self.left:
            raise self._cut()
        self.left = 0

    def _cut(self) -> Damaged:
        return _damaged(self._label, f"it ends inside {quoted(self._path)}")


def _apply_numbers(entry: Entry, pax: dict[bytes, bytes]) -> None:
    """An empty record leaves the header's value in force."""
    if value := pax.get(b"uid"):
        entry.uid = decimal(value)
    if value := pax.get(b"gid"):
        entry.gid = decimal(value)
    if value := pax.get(b"size"):
        entry.size = decimal(value)
    if value := pax.get(b"mtime"):
        entry.mtime, entry.mtime_nsec = pax_time(value)
    for key in b"atime", b"ctime":
        if value := pax.get(key):
            pax_time(value)  # These times are not kept, but Go refuses bad ones.


def _apply_whiteout(entry: Entry) -> None:
    parent, slash, name = entry.path.rpartition(b"/")
    if not name.startswith(_WHITEOUT):
        return
    hidden = name[len(_WHITEOUT) :]
    if hidden in (b"", b".", b".."):
        raise ValueError(f"the whiteout {quoted(entry.path)} names no file")
    entry.kind, entry.path = (Kind.OPAQUE, parent) if name == _OPAQUE else (Kind.WHITEOUT, parent + slash + hidden)
    entry.size, entry.target, entry.xattrs = 0, b"", ()


def _damaged(label: str, problem: str) -> Damaged:
    return Damaged(f"{label} is not a valid tar archive ({problem}): build or copy the image again")
