"""How many connections to keep busy with long ranges: about the fewest that reach the highest throughput.

More than that only slow the requests that containers wait for. No I/O happens here.
"""

FEWEST, FIRST, MOST = 6, 14, 96
_ROUND_SECONDS = 0.4
_NOISE = 0.05


class ConnectionLimit:
    """Grows while that raises the throughput, and shrinks while that does not lower it."""

    def __init__(self) -> None:
        self.value = FIRST
        self._growing = True
        self._rate = 0.0
        self._round: tuple[float, int] | None = None

    def observe(self, now: float, received: int, backlog: bool) -> None:
        """`received` counts all bytes so far. Throughput says something only while there is a `backlog` of work."""
        if not backlog or self._round is None:
            self._round = (now, received) if backlog else None
            return
        began, before = self._round
        if now < began + _ROUND_SECONDS:
            return
        rate = (received - before) / (now - began)
        self._growing = rate > self._rate * (1 + _NOISE) if self._growing else rate < self._rate * (1 - _NOISE)
        self.value = min(max(round(self.value * (1.3 if self._growing else 0.88)), FEWEST), MOST)
        self._rate, self._round = rate, (now, received)
