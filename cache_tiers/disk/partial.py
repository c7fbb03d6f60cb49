"""A large file that is arriving: a sparse file in the cache, into which each checked chunk is written at its offset.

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

from cache_tiers.digest import Buffer
from cache_tiers.disk.page_cache import is_cached, read_cached_into
from cache_tiers.locations import FileContent
from cache_tiers.tasks import blocking

_PUNCH_HOLE = 0x03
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


class PartialFile:
    """Chunks are named by their position in `content.rows`. Any thread may call any method."""

    def __init__(self, path: str, content: FileContent) -> None:
        self.content = content
        self.present = bytearray(len(content.rows))
        self.missing = len(content.rows)
        self.unchecked = bytearray(len(content.rows))
        """Chunks that an earlier process seems to have written."""
        self.evictions = 0
        self.discarded = False
        self._lock = threading.Lock()
        self._reading: set[threading.Lock] = set()
        self.descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
        try:
            os.ftruncate(self.descriptor, content.size)
            for extent in extents(self.descriptor):
                for position in content.span(extent.start, len(extent)):
                    self.unchecked[position] = (
                        content.start(position) in extent and content.ends[position] <= extent.stop
                    )
        except OSError:
            self.close()
            raise

    def close(self) -> None:
        self.discard()
        self._await_readers()
        os.close(self.descriptor)

    def has(self, positions: range) -> bool:
        return self.present.find(0, positions.start, positions.stop) < 0

    def present_from(self, offset: int) -> int:
        """Return how many bytes are present from this offset on, with no gap."""
        gap = self.present.find(0, bisect.bisect_right(self.content.ends, offset))
        return max((self.content.size if gap < 0 else self.content.start(gap)) - offset, 0)

    @contextlib.contextmanager
    def held(self, offset: int, length: int) -> Iterator[bool]:
        """Give whether these bytes are present. If so, no hole is punched in them until the block ends. Never waits."""
        with (reading := threading.Lock()):
            self._reading.add(reading)
            try:
                yield self.has(self.content.span(offset, length))
            finally:
                self._reading.remove(reading)

    def write(self, chunks: Mapping[int, Buffer]) -> None:
        """The caller has checked them. Raises `OSError`."""
        if os.fstat(self.descriptor).st_size != self.content.size:
            self.discard()  # Something else has truncated it, and a write would fill the gap with zeros.
        with self._lock:
            for run in runs(position for position in chunks if not self.present[position]):
                self._write_run([chunks[position] for position in run], self.content.start(run.start))
                self.present[run.start : run.stop] = b"\1" * len(run)
                self.missing -= len(run)

    def confirm(self, position: int, evictions: int) -> None:
        """An unchecked chunk was found right, by a read that began when `self.evictions` had this value."""
        with self._lock:
            if evictions == self.evictions and not (self.present[position] or self.discarded):
                self.present[position] = 1
                self.missing -= 1

    def evict(self, offset: int, length: int) -> None:
        """Free a stretch of the file. Every chunk that touches it is then missing."""
        with self._lock:
            for position in self.content.span(offset, length):
                self.missing += self.present[position]
                self.present[position] = self.unchecked[position] = 0
            self._await_readers()
            with contextlib.suppress(OSError):
                punch_hole(self.descriptor, offset, length)
            self.evictions += 1

    def discard(self) -> None:
        """The file is no longer the cache's, or cannot be read, so stop serving it."""
        with self._lock:
            self.discarded = True
            self.present[:] = self.unchecked[:] = bytes(len(self.present))
            self.missing = len(self.present)

    def _await_readers(self) -> None:
        for reading in list(self._reading):
            with reading:
                pass

    def _write_run(self, pieces: Sequence[Buffer], offset: int) -> None:
        if self.discarded:
            raise OSError(errno.ESTALE, "the file was removed from the cache")
        size = sum(map(len, pieces))
        # Only for speed: ext4 would otherwise reserve each page by itself.
        _libc.fallocate(self.descriptor, 0, ctypes.c_int64(offset), ctypes.c_int64(size))
        if os.pwritev(self.descriptor, pieces, offset) < size:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


class Slice(NamedTuple):
    """Bytes of a partial file that were present a moment ago."""

    file: PartialFile
    offset: int
    length: int
    reach: int = 0
    """A sequential reader's next reads, up to this offset, have been accounted for, and need not be reported."""

    def held(self) -> contextlib.AbstractContextManager[bool]:
        return self.file.held(self.offset, self.length)

    def in_memory(self) -> bool:
        return is_cached(self.file.descriptor, self.offset, self.length)

    async def read(self) -> bytearray | None:
        """Return None if it has been evicted since, or cannot be read."""
        return self._read(wait=False) or await blocking(self._read, wait=True)

    def _read(self, wait: bool) -> bytearray | None:
        data = bytearray(self.length)
        with contextlib.suppress(OSError), self.held() as present:
            if not present:
                return None
            descriptor, offset = self.file.descriptor, self.offset
            count = os.preadv(descriptor, [data], offset) if wait else read_cached_into(descriptor, data, offset)
            if count == self.length:
                return data
        if wait:
            self.file.discard()
        return None
