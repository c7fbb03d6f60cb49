"""A large file that is arriving: a sparse file in the cache, into which each checked chunk is written at its offset.

Nothing but the file is stored. What an earlier process left in it is found from its extents, and is checked again
before it counts as present, so neither a kill nor a power cut can make it serve a wrong byte.
"""

import contextlib
import ctypes
import errno
import itertools
import os
import threading
from collections.abc import Iterator, Mapping, Sequence

from cache_tiers.digest import Buffer
from cache_tiers.layout import FileContent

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
        os.close(self.descriptor)

    def has(self, positions: range) -> bool:
        return self.present.find(0, positions.start, positions.stop) < 0

    def read(self, offset: int, length: int, *, wait: bool = True) -> bytearray | None:
        """Return None unless all of it is present. Without `wait`, also when it is not in the page cache."""
        evictions = self.evictions
        if not self.has(self.content.span(offset, length)):
            return None
        data = bytearray(max(min(length, self.content.size - offset), 0))
        try:
            count = os.preadv(self.descriptor, [data], offset, 0 if wait else os.RWF_NOWAIT)
        except OSError:
            return None
        # This takes no lock, so a hole may have been punched meanwhile, which would read as zeros.
        return data if count == len(data) and evictions == self.evictions else None

    def write(self, chunks: Mapping[int, Buffer]) -> None:
        """The caller has checked them. Raises `OSError`."""
        with self._lock:
            positions = sorted(position for position in chunks if not self.present[position])
            for _, numbered in itertools.groupby(enumerate(positions), lambda pair: pair[1] - pair[0]):
                run = [position for _, position in numbered]
                self._write_run([chunks[position] for position in run], self.content.start(run[0]))
                self._mark(run)

    def confirm(self, position: int, evictions: int) -> None:
        """An unchecked chunk was found right, by a read that began when `self.evictions` had this value."""
        with self._lock:
            if evictions == self.evictions and not self.present[position]:
                self._mark([position])

    def evict(self, offset: int, length: int) -> None:
        """Free a stretch of the file. Every chunk that touches it is then missing."""
        with self._lock:
            for position in self.content.span(offset, length):
                self.missing += self.present[position]
                self.present[position] = self.unchecked[position] = 0
            self.evictions += 1
            with contextlib.suppress(OSError):
                punch_hole(self.descriptor, offset, length)

    def discard(self) -> None:
        """The file is no longer the cache's, so stop serving it."""
        with self._lock:
            self.discarded = True
            self.present[:] = self.unchecked[:] = bytes(len(self.present))
            self.missing = len(self.present)

    def _write_run(self, pieces: Sequence[Buffer], offset: int) -> None:
        if self.discarded:
            raise OSError(errno.ESTALE, "the file was removed from the cache")
        if os.pwritev(self.descriptor, pieces, offset) < sum(map(len, pieces)):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def _mark(self, positions: Sequence[int]) -> None:
        for position in positions:
            self.present[position] = 1
        self.missing -= len(positions)
