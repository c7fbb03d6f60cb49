"""Notices sequential reads and mmap walks in one file, and says how far ahead to fetch. No I/O happens here."""

from dataclasses import dataclass
from typing import NamedTuple

MAX_AHEAD = 64 << 20
DATA_READ_AROUND = 1020 << 10
"""What the kernel is told to read at once from a large data file. Other files get its default of 128 KiB."""
# The kernel's own read-ahead arrives a little out of order, and a walk may skip pages.
_SLACK = 1 << 20
_STREAMING = 16 << 20
_MAX_RUNS = 16


class Pace(NamedTuple):
    threshold: int
    """The length from which a run is followed: more than the kernel reads around one random access."""
    factor: int
    """How far to fetch ahead, in lengths of the run so far."""
    most: int


class Advice(NamedTuple):
    """What a read should bring besides its own bytes."""

    window: bool
    """On a miss, the chunks around it in its pack."""
    ahead: range = range(0)
    sequential: bool = False
    streaming: bool = False
    download: bool = False
    """Whether `ahead` is reason enough to begin a download of the file."""


CODE = Pace(640 << 10, 8, MAX_AHEAD)
PROGRAM = Pace(4 << 20, 1, MAX_AHEAD)
"""For a file known to be ELF: its tables are read in runs that say little of what follows."""
DATA = Pace(2 * DATA_READ_AROUND + 1, 32, 1 << 30)


@dataclass
class _Run:
    position: int
    length: int
    requested: int


class Readahead:
    """Follows several runs at once, since threads and processes read one file at different places."""

    def __init__(self, size: int, room: int, pace: Pace = CODE) -> None:
        """`room` is how much can be fetched ahead without being evicted before it is read."""
        self._size = size
        self._pace = pace._replace(most=min(room, pace.most))
        self._runs: list[_Run] = []
        self.sequential = False
        """Whether the last read went on from an earlier one."""
        self.streaming = False
        """Whether the last read was far into a run, so that its chunks are unlikely to be read again soon."""

    def advise(self, offset: int, length: int) -> range:
        """Note a read, and return the bytes to fetch now, often none."""
        end = offset + length
        run = next((run for run in self._runs if abs(offset - run.position) <= _SLACK), None)
        self.sequential = run is not None
        self.streaming = run is not None and run.length > _STREAMING
        if run is None:
            self._runs = [_Run(end, length, end), *self._runs[: _MAX_RUNS - 1]]
            return range(0)
        run.length += min(length, max(end - run.position, 0))
        run.position = max(run.position, end)
        ahead = min(self._pace.factor * run.length, self._pace.most)
        # A second read in a row from the very start of a file is no random access.
        threshold = min(self._pace.threshold, CODE.threshold) if run.length == run.position else self._pace.threshold
        # Top up in large steps, which make long requests.
        if run.length < threshold or run.requested - run.position > ahead * 3 // 4:
            return range(0)
        start = max(run.requested, offset)
        run.requested = min(run.position + ahead, self._size)
        return range(start, run.requested)
