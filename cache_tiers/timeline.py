"""What happened to one image on this node: its milestones, fetches, waits and warnings."""

import contextlib
import time
from collections import deque
from collections.abc import Iterable, Iterator
from contextvars import ContextVar

from cache_tiers.counters import Counters, Used
from cache_tiers.digest import Digest

_SECONDS = 120
_INTERVALS = 500
_WARNINGS = 8

task_waited: ContextVar[float] = ContextVar("task_waited", default=0.0)
"""The seconds for which the current task has waited for the network, so that a read can tell its own wait."""


class Stopwatch:
    """Adds up intervals, counting the time in which several overlap once. They must come in the order of their ends."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self._recent: deque[tuple[float, float]] = deque(maxlen=64)

    def add(self, start: float, end: float) -> None:
        while self._recent and self._recent[-1][1] >= start:
            earlier, its_end = self._recent.pop()
            self.seconds -= its_end - earlier
            start = min(start, earlier)
        self._recent.append((start, end))
        self.seconds += end - start


class Timeline:
    """Times are in seconds since `epoch`, when the image was asked for."""

    def __init__(self) -> None:
        self.epoch = time.monotonic()
        self.started = time.time()
        self.moments: dict[str, float] = {}
        self.intervals: list[tuple[float, float, str, int]] = []
        self.fetched = 0
        self.fetching = Stopwatch()
        self.brought: set[Digest] = set()
        """The chunks and downloads that were fetched for the image's present start."""
        self.used = Used()
        self.starts = 0
        self.waited = 0.0
        self.warnings: list[str] = []

    def backdate(self, epoch: float) -> None:
        self.started -= self.epoch - epoch
        self.epoch = epoch

    def mark(self, what: str, when: float | None = None) -> None:
        """Record a milestone, unless it has been reached before."""
        self.moments.setdefault(what, (when or time.monotonic()) - self.epoch)

    def note(self, start: float, what: str, fetched: int = 0, digests: Iterable[Digest] = ()) -> None:
        if fetched:
            self.fetched += fetched
            self.fetching.add(start, time.monotonic())
        if what != "warm":
            self.brought.update(digests)
        if len(self.intervals) < _INTERVALS and start - self.epoch < _SECONDS:
            self.intervals.append((start - self.epoch, time.monotonic() - self.epoch, what, fetched))

    def warn(self, message: str) -> None:
        if message not in self.warnings and len(self.warnings) < _WARNINGS:
            self.warnings.append(message)

    @contextlib.contextmanager
    def waiting(self, counters: Counters) -> Iterator[None]:
        """Count the block as a container's wait for the network."""
        start = time.monotonic()
        counters.waiting += 1
        try:
            yield
        finally:
            counters.waiting -= 1
            counters.waited_seconds += (waited := time.monotonic() - start)
            self.waited += waited
            task_waited.set(task_waited.get() + waited)
            self.note(start, "wait")
