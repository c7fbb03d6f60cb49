"""A file that is being downloaded: a sparse file in the cache, into which each checked chunk is written at its offset.

Nothing but the file is stored. What an earlier process left in it is found from its extents, and is checked again
before it counts as present, so neither a kill nor a power cut can make it serve a wrong byte.
"""

import bisect
import contextlib
import ctypes
import errno
import os
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from cache_tiers.digest import Buffer, Digest, digest_of
from cache_tiers.disk import seals
from cache_tiers.disk.page_cache import read_cached_into
from cache_tiers.locations import FileContent
from cache_tiers.tasks import blocking

_KEEP_SIZE, _PUNCH_HOLE = 0x01, 0x03
_libc = ctypes.CDLL(None, use_errno=True)


def extents(descriptor: int) -> Iterator[range]:
    """Yield the stretches of a sparse file that hold data."""
    end = 0
    while True:
        try:
            start = os.lseek(descriptor, end, os.SEEK_DATA)
        except OSError as error:
            if error.errno == errno.ENXIO:
                return
            raise
        yield range(start, end := os.lseek(descriptor, start, os.SEEK_HOLE))


def runs(positions: Iterable[int]) -> Iterator[range]:
    """Yield the stretches of consecutive numbers, in order."""
    start = stop = 0
    for position in sorted(positions):
        if position != stop:
            yield from [range(start, stop)] * (start < stop)
            start = position
        stop = position + 1
    yield from [range(start, stop)] * (start < stop)


def punch_hole(descriptor: int, offset: int, length: int) -> None:
    if _libc.fallocate(descriptor, _PUNCH_HOLE, ctypes.c_int64(offset), ctypes.c_int64(length)):
        raise OSError(number := ctypes.get_errno(), os.strerror(number))


def _overlaps(stretch: range, others: list[range]) -> bool:
    return any(other.start < stretch.stop and stretch.start < other.stop for other in others)


class PartialFile:
    """The only user of its descriptor. Chunks are named by their position in `content.chunk_ids`.

    Any thread may call any method. No lock is held during I/O. Instead each read or write names the bytes that it
    works on, and eviction and closing wait until nothing works on theirs.
    """

    def __init__(self, path: str, content: FileContent) -> None:
        self.content = content
        self.present = bytearray(len(content.chunk_ids))
        self.missing = len(content.chunk_ids)
        self.unchecked = bytearray(len(content.chunk_ids))
        """Chunks that an earlier process seems to have written."""
        self.evictions = 0
        self.closed = False
        self.sealed = False
        """Whether it has become a whole file. Any write then shows in its seal, and ends the reading of it."""
        self._changed = threading.Condition()
        self._in_use: list[range] = []
        self._evicting: list[range] = []
        self._descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
        try:
            os.ftruncate(self._descriptor, content.size)
            for extent in extents(self._descriptor):
                for position in content.span(extent.start, len(extent)):
                    self.unchecked[position] = (
                        content.start(position) in extent and content.ends[position] <= extent.stop
                    )
        except OSError:
            self.close()
            raise

    def close(self) -> None:
        """Stop serving the file, and return when nothing reads it and its descriptor is closed. This blocks."""
        with self._changed:
            self.closed = True
            self._forget(range(len(self.present)))
            self._changed.wait_for(lambda: not self._in_use and not self._evicting)
            if self._descriptor >= 0:
                os.close(self._descriptor)
                self._descriptor = -1

    def has(self, positions: range) -> bool:
        return self.present.find(0, positions.start, positions.stop) < 0

    def present_from(self, offset: int) -> int:
        """Return how many bytes are present from this offset on, with no gap."""
        gap = self.present.find(0, bisect.bisect_right(self.content.ends, offset))
        return max((self.content.size if gap < 0 else self.content.start(gap)) - offset, 0)

    def read(self, offset: int, length: int, wait: bool = True) -> bytearray | None:
        """Return None unless all these bytes are present. Without `wait`, they must be in the page cache too."""
        data, count = bytearray(length), -1
        with self._reading(offset, length) as present, contextlib.suppress(OSError):
            if not present:
                return None
            descriptor = self._descriptor
            count = os.preadv(descriptor, [data], offset) if wait else read_cached_into(descriptor, data, offset)
            if count == length and self._is_untouched():
                return data
        if wait:
            self.close()
        return None

    @contextlib.contextmanager
    def spliced_into(self, pipe: int, offset: int, length: int) -> Iterator[bool]:
        """Yield whether all these bytes went into the pipe. It shares their pages, so empty it within the block."""
        with self._reading(offset, length) as present:
            yield present and os.splice(self._descriptor, pipe, length, offset) == length and self._is_untouched()

    def write(self, chunks: Mapping[int, Buffer]) -> list[range]:
        """Write checked chunks, and return the stretches of bytes that are new. Raises `OSError`."""
        new: list[range] = []
        for run in runs(position for position in chunks if not self.present[position]):
            with self._adding(run) as stretch:
                if stretch and self._write([chunks[position] for position in run], stretch):
                    new += map(self._bytes_of, runs(self._mark_present(run)))
                    continue
            self.close()
            break
        return new

    def confirm(self, position: int, digest: Digest) -> None:
        """Take an unchecked chunk as present if its bytes have this digest. This blocks."""
        with self._adding(run := range(position, position + 1)) as stretch:
            with contextlib.suppress(OSError):
                if stretch and digest_of(os.pread(self._descriptor, len(stretch), stretch.start)) == digest:
                    self._mark_present(run)
            # Clear this last, or another reader could find the chunk neither unchecked nor present, and fetch it.
            self.unchecked[position] = 0

    def evict(self, offset: int, length: int) -> bool:
        """Free a stretch of the file. Every chunk that touches it is then missing. Blocks.

        Return False if the descriptor is closed. Nothing reads the file then, so the caller may punch the hole.
        """
        stretch, positions = range(offset, offset + length), self.content.span(offset, length)
        with self._changed:
            if self._descriptor < 0:
                return False
            self._evicting.append(stretch)
            self._forget(positions)
            self._changed.wait_for(lambda: not _overlaps(stretch, self._in_use))
            self._forget(positions)  # A write that was under way may have marked some of them as present again.
            self.evictions += 1
        with contextlib.suppress(OSError):
            punch_hole(self._descriptor, offset, length)
        self._leave(self._evicting, stretch)
        return True

    @contextlib.contextmanager
    def _reading(self, offset: int, length: int) -> Iterator[bool]:
        """Yield whether these bytes are present. If so, they are not evicted until the block ends. This never waits."""
        stretch, positions = range(offset, offset + length), self.content.span(offset, length)
        with self._changed:
            present = not self.closed and self.has(positions) and not _overlaps(stretch, self._evicting)
            if present:
                self._in_use.append(stretch)
        try:
            yield present
        finally:
            if present:
                self._leave(self._in_use, stretch)

    @contextlib.contextmanager
    def _adding(self, positions: range) -> Iterator[range | None]:
        """Yield the byte range of these chunks, or None if the file is closed. It is not evicted during the block."""
        stretch = self._bytes_of(positions)
        with self._changed:
            self._changed.wait_for(lambda: not _overlaps(stretch, self._evicting))
            self._in_use.append(stretch)
        try:
            yield None if self.closed else stretch
        finally:
            self._leave(self._in_use, stretch)

    def _leave(self, stretches: list[range], stretch: range) -> None:
        with self._changed:
            stretches.remove(stretch)
            self._changed.notify_all()

    def _bytes_of(self, positions: range) -> range:
        return range(self.content.start(positions.start), self.content.ends[positions.stop - 1])

    def _mark_present(self, positions: range) -> list[int]:
        """Mark these chunks as present, and return those that were missing."""
        with self._changed:
            new = [] if self.closed else [position for position in positions if not self.present[position]]
            for position in new:
                self.present[position] = 1
            self.missing -= len(new)
        return new

    def _forget(self, positions: range) -> None:
        start, stop = positions.start, positions.stop
        self.missing += self.present.count(1, start, stop)
        self.present[start:stop] = self.unchecked[start:stop] = bytes(len(positions))

    def _is_untouched(self) -> bool:
        """Whether no other program has changed the file. After a truncation, our next write would leave zeros."""
        sealed = self.sealed  # First, as the status may be from just before the file was sealed.
        status = os.fstat(self._descriptor)
        return status.st_size == self.content.size and (not sealed or seals.is_sealed(status))

    def _write(self, pieces: Sequence[Buffer], stretch: range) -> bool:
        """Return False if something else has changed the file."""
        if not self._is_untouched():
            return False
        # Only for speed: ext4 would otherwise reserve each page by itself.
        _libc.fallocate(self._descriptor, _KEEP_SIZE, ctypes.c_int64(stretch.start), ctypes.c_int64(len(stretch)))
        if os.pwritev(self._descriptor, pieces, stretch.start) < len(stretch):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return self._is_untouched()


class Slice(NamedTuple):
    """Bytes of a partial file that were present a moment ago. Reading gives None if they have been evicted since."""

    file: PartialFile
    offset: int
    length: int
    reach: int = 0
    """Sequential reads up to this offset have already been counted, and need not be reported again."""

    def followed_by(self, offset: int, length: int) -> "Slice | None":
        """Return a later read, if it lies within the reach and is still present."""
        within = self.offset < offset and offset + length <= self.reach
        present = within and self.file.has(self.file.content.span(offset, length))
        return Slice(self.file, offset, length) if present else None

    def spliced_into(self, pipe: int) -> contextlib.AbstractContextManager[bool]:
        return self.file.spliced_into(pipe, self.offset, self.length)

    def read_cached(self) -> bytearray | None:
        """Read only from the page cache, without ever waiting for the disk."""
        return self.file.read(self.offset, self.length, wait=False)

    def read_now(self) -> bytearray | None:
        """This blocks, so call it from a worker thread."""
        return self.file.read(self.offset, self.length)

    async def read(self) -> bytearray | None:
        return self.read_cached() or await blocking(self.read_now)
