"""Notices sequential reads and mmap walks in one file, and says how far ahead to fetch. No I/O happens here."""

from dataclasses import dataclass

MAX_AHEAD = 64 << 20
STREAM_REQUEST = 12 << 20
# The kernel's own read-ahead arrives a little out of order, and a walk may skip pages.
_SLACK = 1 << 20
# More than the kernel reads around one random access.
_THRESHOLD = 640 << 10
_STREAMING = 16 << 20
_MAX_RUNS = 16


@dataclass
class _Run:
    position: int
    length: int
    requested: int


class Readahead:
    """Follows several runs at once, since threads and processes read one file at different places."""

    def __init__(self, size: int, room: int) -> None:
        """`room` is how much can be fetched ahead without being evicted before it is read."""
        self._size = size
        self._most = min(room, MAX_AHEAD)
        self._runs: list[_Run] = []
        self.streaming = False
        """Whether the last read was far into a run, so that its chunks are unlikely to be read again soon."""

    def advise(self, offset: int, length: int) -> range:
        """Note a read, and return the bytes to fetch now, often none."""
        end = offset + length
        run = next((run for run in self._runs if abs(offset - run.position) <= _SLACK), None)
        self.streaming = run is not None and run.length > _STREAMING
        if run is None:
            self._runs = [_Run(end, length, end), *self._runs[: _MAX_RUNS - 1]]
            return range(0)
        run.length += min(length, max(end - run.position, 0))
        run.position = max(run.position, end)
        ahead = min(8 * run.length, self._most)
        # Top up in steps of a whole request or more.
        if run.length < _THRESHOLD or run.requested - run.position > max(ahead - STREAM_REQUEST, ahead // 2):
            return range(0)
        start = max(run.requested, offset)
        run.requested = min(run.position + ahead, self._size)
        return range(start, run.requested)
