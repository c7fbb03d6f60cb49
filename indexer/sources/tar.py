"""A streaming reader of layers. Unlike `tarfile` it is quick, keeps nothing, and never stops early in silence."""

from collections.abc import Iterator

from cache_tiers.errors import Damaged
from indexer.format import limits
from indexer.format.entries import ACL_ACCESS, ACL_DEFAULT, NO_ID, Entry, Kind
from indexer.format.limits import quoted
from indexer.sources import acl, sparse
from indexer.sources.base import Body, Warn
from indexer.sources.blocks import BlockStream, Stream
from indexer.sources.tar_header import (
    BLOCK,
    Header,
    Records,
    clean_path,
    decimal,
    number,
    parse_header,
    parse_records,
    pax_time,
    text,
)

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
_XATTR = b"SCHILY.xattr."
_ACLS = {b"SCHILY.acl.access": ACL_ACCESS, b"SCHILY.acl.default": ACL_DEFAULT}
_WHITEOUT = b".wh."
_OPAQUE = b".wh..wh..opq"


class TarReader:
    def __init__(self, stream: Stream, label: str, warn: Warn) -> None:
        self._stream = stream
        self._label = label
        self._warn = warn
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
        limits.TRAILING_BYTES.check(self._stream.skip(limits.TRAILING_BYTES.most + 1), self._label)

    def _next_header(self) -> tuple[bytes, Header, Records] | None:
        """Return the next entry's own header, with what the extended headers before it say."""
        records: Records = []
        long_names: Records = []
        self._earlier_header_bytes = self._header_bytes
        while (block := self._stream.read(BLOCK)) != _END and len(block) == BLOCK:
            header = parse_header(block)
            if header.type not in _EXTENSIONS:
                return block, header, records + long_names
            data = self._read_extension(number(header.size))
            if header.type == b"x":
                records = parse_records(data)
            elif header.type in _LONG_NAMES:
                long_names.append((_LONG_NAMES[header.type], text(data)))
            # A global header or a volume label is no file, and containerd applies neither to the files after it.
        if records or long_names or block.strip(b"\0"):
            raise ValueError("it ends inside a header")
        if self._stream.read(BLOCK).strip(b"\0"):
            raise ValueError("a header is blank")
        return None

    def _read_extension(self, size: int) -> bytes:
        if size < 0:
            raise ValueError("a header has a negative size")
        self._header_bytes += max(size, 32)  # Empty ones count too, or there could be no end to them.
        limits.HEADER_BYTES.check(self._header_bytes - self._earlier_header_bytes, self._label)
        limits.LAYER_HEADER_BYTES.check(self._header_bytes, self._label)
        data = self._stream.read(size)
        if len(data) < size:
            raise ValueError("it ends inside a header")
        self._stream.skip(-size % BLOCK)
        return data

    def _read_entry(self, block: bytes, header: Header, records: Records) -> tuple[Entry, "_Stored", Body]:
        pax = dict(records)
        entry = self._describe(header, pax)
        stored = _Stored(self._stream, entry.size, entry.path, self._label)
        if header.type == b"S":
            size, numbers = sparse.gnu_map(block, lambda: self._read_extension(BLOCK))
        elif pax and entry.kind == Kind.FILE and (b"GNU.sparse.size" in pax or b"GNU.sparse.realsize" in pax):
            start = self._stream.position
            size, numbers = sparse.pax_map(records, lambda: self._read_extension(BLOCK))
            stored.left -= self._stream.position - start
        else:
            return entry, stored, stored
        entry.size = size
        return entry, stored, BlockStream(sparse.expand(size, numbers, stored.left, stored))

    def _describe(self, header: Header, pax: dict[bytes, bytes]) -> Entry:
        name = pax.get(b"GNU.sparse.name") or pax.get(b"path") or header.full_name()
        kind = Kind.DIRECTORY if header.type == b"\0" and name.endswith(b"/") else _KINDS.get(header.type)
        if kind is None:
            raise ValueError(f"{quoted(name)} has the unknown type {quoted(header.type)}")
        path = clean_path(name)
        limits.check_path(path, self._label)
        uid = decimal(value) if (value := pax.get(b"uid")) else number(header.uid)
        gid = decimal(value) if (value := pax.get(b"gid")) else number(header.gid)
        seconds, nanoseconds = pax_time(value) if (value := pax.get(b"mtime")) else (number(header.mtime), 0)
        entry = Entry(path, kind, number(header.mode) & 0o7777, uid, gid, seconds, nanoseconds)
        if kind == Kind.FILE:  # No other kind has data, whatever size its header states.
            entry.size = decimal(value) if (value := pax.get(b"size")) else number(header.size)
        elif kind in (Kind.SYMLINK, Kind.HARDLINK):
            entry.target = self._target(entry, pax.get(b"linkpath") or text(header.link))
        elif kind in (Kind.CHAR, Kind.BLOCK):
            entry.major, entry.minor = number(header.major), number(header.minor)
        ids_fit = 0 <= uid < NO_ID and 0 <= gid < NO_ID
        if not ids_fit or entry.major >> 12 or entry.minor >> 20 or entry.size < 0 or abs(seconds) >> 63:
            raise ValueError(f"{quoted(path)} has an owner, size, time or device number out of range")
        if pax:
            entry.xattrs = self._xattrs(path, pax)
        return entry

    def _target(self, entry: Entry, target: bytes) -> bytes:
        if not target or b"\0" in target:
            raise ValueError(f"the link {quoted(entry.path)} has no valid target")
        limits.TARGET_BYTES.check(len(target), f"{quoted(entry.path)} in {self._label}")
        return clean_path(target) if entry.kind == Kind.HARDLINK else target

    def _xattrs(self, path: bytes, pax: dict[bytes, bytes]) -> tuple[tuple[bytes, bytes], ...]:
        xattrs = {key[len(_XATTR) :]: value for key, value in pax.items() if key.startswith(_XATTR)}
        for key, name in _ACLS.items():
            if pax.get(key) and name not in xattrs:
                try:
                    value = acl.encode_acl(pax[key])
                except ValueError as error:
                    self._warn(f"dropping the ACL of {quoted(path)} in {self._label}: {error}")
                    continue
                if key.endswith(b"default") or len(value) > acl.PLAIN_SIZE:
                    xattrs[name] = value
        if xattrs:
            limits.check_xattrs(xattrs, path, self._label)
        return tuple(sorted(xattrs.items()))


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
