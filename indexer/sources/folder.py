"""A folder as an image of one layer. It has no whiteouts: a file named `.wh.x` is a file."""

import os
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from cache_tiers.errors import Error, NotFound
from indexer.format import limits, platforms
from indexer.format.entries import FILE_TYPES, Entry, Kind
from indexer.sources.base import Advance, Body, Layer, Source, SourceImage, Warn
from indexer.sources.links import Links
from indexer.sources.xattrs import read_xattrs

CONFIG = b'{"config":{},"rootfs":{"type":"layers","diff_ids":[]}}'

_KINDS = {file_type: kind for kind, file_type in FILE_TYPES.items()}


def folder_source(path: str | Path, warn: Warn, links: Links | None = None, *, private: bool = False) -> Source:
    """A `private` folder is meant for its owner alone, so that is no cause for a warning."""
    if not os.path.isdir(path):
        raise NotFound(f"{path} is not a folder: give path: the folder to index")
    name = os.path.basename(os.path.abspath(path))
    layer = FolderLayer(path, warn, links or Links(), private)
    return Source(name or None, [SourceImage(platforms.ANY, CONFIG, [layer], source="folder")])


class FolderLayer(Layer):
    def __init__(self, path: str | Path, warn: Warn, links: Links, private: bool = False) -> None:
        self.label = f"folder {path}"
        self.size = 0
        self.blob_digest = self.diff_id = None
        self._root = os.fsencode(os.path.realpath(path))
        self._warn = warn
        self._links = links
        self._meant_private = private

    def entries(self, advance: Advance) -> Iterator[tuple[Entry, Body | None]]:
        first_names: dict[tuple[int, int], bytes] = {}
        private: list[bytes] = []
        try:
            for path, location, status in self._walk():
                entry = self._describe(path, location, status)
                if not entry.mode & (stat.S_IXOTH if entry.kind == Kind.DIRECTORY else stat.S_IROTH):
                    private.append(path)
                # A file that several links lead to is read once, and they become its hard links.
                shared = status.st_nlink > 1 or (self._links.follows and entry.kind == Kind.FILE)
                if shared and entry.kind != Kind.DIRECTORY:
                    first = first_names.setdefault((status.st_dev, status.st_ino), path)
                    if first != path:
                        entry.kind, entry.target, entry.size = Kind.HARDLINK, first, 0
                if not entry.size:
                    yield entry, None
                    continue
                with open(location, "rb", opener=_open_no_follow) as file:
                    body = _FileBody(file, location, status, advance)
                    yield entry, body
                    body.check_unchanged()
        except OSError as error:
            raise _unreadable(error.filename or self._root, error) from error
        if warning := self._links.warning(self.label):
            self._warn(warning)
        if private and not self._meant_private:
            which = limits.quoted(private[0] or b".") + (f" and {len(private) - 1} more" if private[1:] else "")
            self._warn(
                f"only the owner or group can read {which} in {self.label}, so a pod that runs as another user cannot: "
                "if it should, run `chmod -R a+rX` on the folder, and index it again"
            )

    def _walk(self) -> Iterator[tuple[bytes, bytes, os.stat_result]]:
        """Yield parents first and names in byte order, so that a folder always gives the same layer."""
        pending: list[tuple[bytes, bytes, tuple[bytes, ...]]] = [(b"", self._root, ())]
        count = 0
        while pending:
            path, location, trail = pending.pop()
            limits.check_path(path, self.label)
            status = os.lstat(location)
            if stat.S_ISLNK(status.st_mode) and (target := self._links.resolve(path, location, trail)):
                location, trail, status = target, (*trail, location), os.lstat(target)
            if stat.S_ISSOCK(status.st_mode):
                self._warn(f"skipping the socket {limits.quoted(path)} in {self.label}")
                continue
            yield path, location, status
            if stat.S_ISDIR(status.st_mode):
                names = os.listdir(location)
                count += len(names)
                limits.ENTRIES.check(count, self.label)
                for name in sorted(names, reverse=True):
                    pending.append((os.path.join(path, name), os.path.join(location, name), trail))

    def _describe(self, path: bytes, location: bytes, status: os.stat_result) -> Entry:
        kind = _KINDS[stat.S_IFMT(status.st_mode)]
        seconds, nanoseconds = divmod(status.st_mtime_ns, 10**9)
        entry = Entry(path, kind, stat.S_IMODE(status.st_mode), status.st_uid, status.st_gid, seconds, nanoseconds)
        if kind == Kind.FILE:
            entry.size = status.st_size
        elif kind == Kind.SYMLINK:
            entry.target = os.readlink(location)
        elif kind in (Kind.CHAR, Kind.BLOCK):
            entry.major, entry.minor = os.major(status.st_rdev), os.minor(status.st_rdev)
        if xattrs := read_xattrs(location):
            limits.check_xattrs(xattrs, path, self.label)
            entry.xattrs = tuple(sorted(xattrs.items()))
        return entry


class _FileBody:
    def __init__(self, file: BinaryIO, location: bytes, status: os.stat_result, advance: Advance) -> None:
        self._file = file
        self._location = location
        self._status = status
        self._advance = advance
        self._left = status.st_size

    def read(self, size: int, /) -> bytes:
        size = min(size, self._left)
        try:
            data = self._file.read(size) or b""
        except OSError as error:
            raise _unreadable(self._location, error) from error
        if len(data) < size:
            raise self._changed()
        self._left -= size
        self._advance(size)
        return data

    def check_unchanged(self) -> None:
        before, now = self._status, os.fstat(self._file.fileno())
        if (before.st_ino, before.st_size, before.st_mtime_ns) != (now.st_ino, now.st_size, now.st_mtime_ns):
            raise self._changed()

    def _changed(self) -> Error:
        return Error(f"{os.fsdecode(self._location)!r} changed while it was read: stop what writes it, and try again")


def _open_no_follow(location: str, flags: int) -> int:
    """Should a symlink or a FIFO have taken the file's place, neither follow it nor wait on it."""
    return os.open(location, flags | os.O_NOFOLLOW | os.O_NONBLOCK)


def _unreadable(location: bytes, error: OSError) -> Error:
    return Error(
        f"cannot read {os.fsdecode(location)!r}: {error.strerror}: make it readable or move it out of the folder"
    )
