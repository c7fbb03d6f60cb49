"""What a link to a store can carry, learned from the requests made on it. No I/O happens here.

Whatever is under way shares the link with the next request that a reader waits for. So the bytes under way are kept
to a *window*: enough to fill the link, and no more than it delivers in a fraction of a second.
"""

import statistics
from collections import deque
from collections.abc import Iterable

FEWEST, FIRST, MOST = 8, 12, 32
"""Connections among which a window of long ranges is shared."""

_FIRST_RATE = 48e6
_QUEUE_SECONDS = 0.2
_LEAST_WINDOW = 512 << 10
_SHORTEST, _EFFICIENT, _LONGEST = 256 << 10, 3 << 20, 17 << 20
_ROUND_SECONDS = 1.0
_NOISE = 0.05


class Bandwidth:
    """Rates are in bytes a second. Any thread may call `delivered` and `answered`."""

    def __init__(self) -> None:
        self.rate = _FIRST_RATE
        self.received = 0
        """All bytes so far."""
        self.waited = self.worked = 0.0
        """The seconds that connections have lately spent waiting for bytes, and handing them on."""
        self.connections = FIRST
        self._latencies: deque[float] = deque([0.05], maxlen=32)
        self._speeds: deque[float] = deque(maxlen=5)
        self._growing = True
        self._round: tuple[float, int] | None = None
        self._round_rate = 0.0

    @property
    def window(self) -> int:
        return max(int(self.rate * self._horizon), _LEAST_WINDOW)

    @property
    def _horizon(self) -> float:
        return _QUEUE_SECONDS + 2 * min(self._latencies.copy())

    def range_size(self, work: int) -> int:
        """Return how long a range to ask for, when `work` bytes are wanted in all."""
        # On average half of each range has arrived, and only the rest counts against the window.
        size = min(max(2 * self.window // self.connections, _SHORTEST), _LONGEST)
        # Ranges shrink as the work runs out, so that every connection is busy to the end.
        return min(size, max(work // self.connections, _EFFICIENT))

    def answered(self, seconds: float) -> None:
        """A request's first bytes came after this long."""
        self._latencies.append(seconds)

    def delivered(self, size: int, seconds: float, flowing: float) -> None:
        """The whole link brought `size` bytes in the `seconds` since a request began.

        Only a request whose bytes have been `flowing` for long can lower the estimate: a short one may have been all
        that was asked of the link.
        """
        rate = size / max(seconds, 1e-4)
        if rate > self.rate or flowing > self._horizon:
            self.rate = rate

    def completed(self, size: int, seconds: float) -> None:
        if size >= _SHORTEST // 2:
            self._speeds.append(size / max(seconds, 1e-4))

    def usual_seconds(self, size: int, speeds: Iterable[float]) -> float:
        """Return how long one request usually takes to bring `size` bytes, given the `speeds` of those under way."""
        known = [*self._speeds, *speeds]
        return statistics.median(self._latencies.copy()) + (size / statistics.median(known) if known else 0)

    def probe(self, now: float, backlog: bool) -> None:
        """Use more connections while that raises the throughput, and fewer while that does not lower it.

        Throughput says something only while there is a `backlog` of work. And where connections spend most of their
        time waiting for the cores or the disk, more of them would only take memory.
        """
        if not backlog or self._round is None:
            self._round = (now, self.received) if backlog else None
            self.waited = self.worked = 0.0
            return
        began, before = self._round
        if now < began + _ROUND_SECONDS:
            return
        rate, last = (self.received - before) / (now - began), self._round_rate
        self._growing = rate > last * (1 + _NOISE) if self._growing else rate < last * (1 - _NOISE)
        self._growing &= self.waited >= self.worked
        self.waited = self.worked = 0.0
        self.connections = min(max(round(self.connections * (1.4 if self._growing else 0.85)), FEWEST), MOST)
        self._round_rate, self._round = rate, (now, self.received)
