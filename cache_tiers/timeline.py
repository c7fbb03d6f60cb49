"""What happened to one image on this node: its milestones, fetches, waits and warnings."""

import contextlib
import time
from collections.abc import Iterator

from cache_tiers.counters import Counters

_SECONDS = 120
_INTERVALS = 500
_WARNINGS = 8


class Timeline:
    """Times are in seconds since `epoch`, when the image was asked for."""

    def __init__(self) -> None:
        self.epoch = time.monotonic()
        self.started = time.time()
        self.moments: dict[str, float] = {}
        self.intervals: list[tuple[float, float, str, int]] = []
        self.fetched = 0
        self.waited = 0.0
        self.warnings: list[str] = []

    def backdate(self, epoch: float) -> None:
        self.started -= self.epoch - epoch
        self.epoch = epoch

    def mark(self, what: str, when: float | None = None) -> None:
        """Only the first time counts."""
        self.moments.setdefault(what, (when or time.monotonic()) - self.epoch)

    def note(self, start: float, what: str, fetched: int = 0) -> None:
        self.fetched += fetched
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
            self.note(start, "wait")
