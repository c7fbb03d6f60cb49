"""The files of a saved image, in a directory or in a tar archive, which is read in place and never unpacked."""

import contextlib
import os
import posixpath
import stat
import sys
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import IO

from cache_tiers.errors import Error, NotFound
from indexer.format import limits
from indexer.format.entries import Kind
from indexer.sources import compression
from indexer.sources.blocks import Blocks, BlockStream, FileStream, Stream, read_blocks
from indexer.sources.manifests import read_whole
from indexer.sources.tar import TarReader

STANDARD_INPUT = ("-", "/dev/stdin")
_MOST_LINKS = 8


class Files(ABC):
    label: str

    @abstractmethod
    def size(self, name: str) -> int | None:
        """Return None when there is no such file."""

    @abstractmethod
    def _read(self, name: str) -> Blocks: ...

    def has(self, name: str) -> bool:
        return self.size(name) is not None

    def read(self, name: str) -> Blocks:
        if not self.has(name):
            raise NotFound(f"{self.label} lacks the file {name[:200]!r}: save or copy the image again")
        with _reading(self.label):
            yield from self._read(name)

    def document(self, name: str, limit: limits.Limit) -> bytes:
        return read_whole(self.read(name), limit, f"{name[:200]!r} in {self.label}")


class Directory(Files):
    def __init__(self, path: str) -> None:
        self.label = path

    def size(self, name: str) -> int | None:
        with _reading(self.label), contextlib.suppress(FileNotFoundError, NotADirectoryError):
            status = os.stat(os.path.join(self.label, name))
            return status.st_size if stat.S_ISREG(status.st_mode) else None
        return None

    def _read(self, name: str) -> Blocks:
        with open(os.path.join(self.label, name), "rb", buffering=0) as file:
            yield from read_blocks(file)


class Archive(Files):
    def __init__(self, file: IO[bytes], stream: Stream, label: str) -> None:
        """List the members of `stream`, whose bytes are in `file` by the time it ends."""
        self.label = label
        self._file = file
        self._members: dict[bytes, tuple[int, int]] = {}
        self._links: dict[bytes, bytes] = {}
        for entry, _ in TarReader(stream, label, xattrs=False).entries():
            if entry.kind == Kind.FILE:
                self._members[entry.path] = stream.position, entry.size
            elif entry.kind == Kind.HARDLINK:
                self._links[entry.path] = entry.target
            elif entry.kind == Kind.SYMLINK:  # `docker save` writes a repeated layer as one.
                self._links[entry.path] = posixpath.join(posixpath.dirname(entry.path), entry.target)

    def _find(self, name: str) -> tuple[int, int] | None:
        path = name.encode()
        for _ in range(_MOST_LINKS):
            path = posixpath.normpath(b"/" + path).lstrip(b"/")
            if path not in self._links:
                break
            path = self._links[path]
        return self._members.get(path)

    def size(self, name: str) -> int | None:
        found = self._find(name)
        return found[1] if found else None

    def _read(self, name: str) -> Blocks:
        # The stream gets a descriptor of its own, since a layer's reader thread can outlive the archive.
        with open(os.dup(self._file.fileno()), "rb", buffering=0) as file:
            yield from read_blocks(FileStream(file.fileno(), *self._find(name) or (0, 0)))


@contextlib.contextmanager
def open_archive(path: str) -> Iterator[Archive]:
    """An archive's manifest usually comes last, so a pipe or a compressed archive goes through a temporary file."""
    label = "standard input" if path in STANDARD_INPUT else path
    with contextlib.ExitStack() as stack:
        with _reading(label):
            if path in STANDARD_INPUT and (not sys.stdin or sys.stdin.isatty()):
                raise Error("nothing is piped in: use `docker save IMAGE | casfs index docker-archive:-`")
            file = sys.stdin.buffer if path in STANDARD_INPUT else stack.enter_context(open(path, "rb"))
            codec, blocks = compression.peek(read_blocks(file))
            if codec is None and path not in STANDARD_INPUT and file.seekable():
                archive = Archive(file, FileStream(file.fileno(), 0, file.seek(0, os.SEEK_END)), label)
            else:
                spool = stack.enter_context(tempfile.TemporaryFile(prefix="casfs-", buffering=0))
                copied = _copy(compression.decompress(codec, blocks, label), spool, label)
                archive = Archive(spool, BlockStream(copied), label)
        yield archive


def _copy(blocks: Blocks, spool: IO[bytes], label: str) -> Blocks:
    for block in blocks:
        try:
            written = 0
            while written < len(block):
                written += spool.write(block[written:])
        except OSError as error:
            raise Error(
                f"cannot copy {label} to {tempfile.gettempdir()}: {error.strerror}: set TMPDIR to a folder with room"
            ) from error
        yield block


@contextlib.contextmanager
def _reading(label: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        kind = NotFound if isinstance(error, FileNotFoundError) else Error
        raise kind(f"cannot read {error.filename or label}: {error.strerror}: check the path and its mode") from error
