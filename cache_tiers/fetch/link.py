"""The scheduler of one store's link. It alone decides which request starts, is sent again, or gives way.

A reader that is blocked goes before all prefetch in three ways. Its request starts at once, prefetch is held to the
link's window, and prefetch that has outgrown the window, because the link turned out slower, is put back in the queue.

Trying again after a failure is up to whoever still wants the bytes. All state lives on the trio thread.
"""

import time
from collections import deque
from collections.abc import Callable

import structlog
import trio

from cache_tiers.counters import Counters
from cache_tiers.errors import Error
from cache_tiers.fetch.bandwidth import MOST, Bandwidth
from cache_tiers.fetch.requests import SPECULATIVE, Attempt, Priority, Request, Source, Work
from cache_tiers.tasks import blocking

_ORDER = [
    (Priority.DEMAND, False),
    (Priority.DEMAND, True),
    *[(priority, False) for priority in SPECULATIVE],
    *[(priority, True) for priority in SPECULATIVE],
    *[(priority, bulk) for priority in (Priority.WARM, Priority.FILL) for bulk in (False, True)],
]
"""The queues, by priority and by whether they hold bulk work."""
# A span starts while fewer than this many long ones are under way. This bounds the memory that they take.
_LANES = {
    Priority.DEMAND: 20,
    Priority.READAHEAD: 5,
    Priority.PROFILE: 5,
    Priority.GUESS: 4,
    Priority.WARM: 8,
    Priority.FILL: 3,
}
_LANES_BESIDE_DEMAND = 3
_SHORT_LANES = 8
"""So many more lanes are open to short spans, which take little memory and little of the link."""

_TICK = 0.05
_GIVE_WAY_AFTER = 0.2
_OUTGROWN = 4
"""Windows."""

# An attempt gets a second beside it when it has taken `_LAG` times as long as usual, and at least so many seconds.
_LAG = 4
_AWAITED_SECONDS, _PREFETCH_SECONDS, _SHARED_SECONDS = 0.4, 1.5, 2.0
_MOST_HEDGED = 8
_NEXT_PIECE = 256 << 10

log = structlog.get_logger()


class Link:
    def __init__(self, nursery: trio.Nursery, source: Source, counters: Counters, shared: bool) -> None:
        """`shared` says that `source` goes through a shared cache."""
        self.bandwidth = Bandwidth()
        self._nursery = nursery
        self._source = source
        self._counters = counters
        self._shared = shared
        self._queues: dict[tuple[Priority, bool], deque[Work]] = {key: deque() for key in _ORDER}
        self._active: set[Request] = set()
        self._watching = False
        self._complained = 0.0

    @property
    def busy(self) -> bool:
        return bool(self._active) or any(work.queued for queue in self._queues.values() for work in queue)

    def submit(self, *works: Work) -> None:
        for work in works:
            self._queues[work.priority, work.bulk].append(work)
        self._dispatch()

    def hurry(self, request: Request) -> None:
        """A reader waits for this request."""
        request.awaited_since = request.awaited_since or time.monotonic()
        if request.queued and not request.urgent:
            request.urgent = True
            self._queues[Priority.DEMAND, request.bulk].append(request)
            self._dispatch()

    def call_off(self, unwanted: Callable[[Work], bool]) -> None:
        """Forget the work that has not started and is `unwanted`."""
        for queue in self._queues.values():
            for work in queue:
                if work.queued and unwanted(work):
                    work.call_off()
        self._dispatch()

    async def cancel(self, request: Request) -> None:
        """End a request, started or not, with what it has brought so far."""
        if request.queued:
            request.call_off()
        elif not request.over:
            with trio.CancelScope(shield=True):
                await self._finish(request)

    def _dispatch(self) -> None:
        for (priority, bulk), queue in self._queues.items():
            while queue:
                if not queue[0].queued:
                    queue.popleft()
                elif self._admits(priority, bulk):
                    for request in queue[0].take(self._range_size() if bulk else 0):
                        self._start(request)
                else:
                    break

    def _admits(self, priority: Priority, bulk: bool) -> bool:
        """Work gets a window beside all that is less urgent, which then starts nothing until there is room again."""
        window, spans = self.bandwidth.window, [each for each in self._active if not each.bulk]
        if not bulk:
            lanes = _LANES[priority]
            if priority > Priority.READAHEAD and any(each.urgent for each in spans):
                lanes = min(lanes, _LANES_BESIDE_DEMAND)
            rivals = spans if priority in SPECULATIVE else self._active
            has_lane = sum(not each.short for each in spans) < lanes and len(spans) < lanes + _SHORT_LANES
            return has_lane and (priority is Priority.DEMAND or sum(each.left for each in rivals) < window)
        if priority is Priority.DEMAND:
            urgent = [each for each in self._active if each.urgent]
            fits = len(urgent) < MOST and sum(each.left for each in urgent) < window
            return fits or not any(each.bulk for each in urgent)
        starting = any(each.urgent or each.priority is Priority.PROFILE for each in spans)
        if priority is Priority.FILL or (starting and priority > Priority.READAHEAD):
            window //= 2
        return len(self._active) - len(spans) < MOST and sum(each.left for each in self._active) < window

    def _range_size(self) -> int:
        queued = (work.queued for (_, bulk), queue in self._queues.items() if bulk for work in queue)
        return self.bandwidth.range_size(sum(queued) + sum(each.left for each in self._active if each.bulk))

    def _start(self, request: Request) -> None:
        request.started = True
        request.began = request.progressed = time.monotonic()
        self._active.add(request)
        self._attempt(request)
        if not self._watching:
            self._watching = True
            self._nursery.start_soon(self._watch)

    def _attempt(self, request: Request) -> None:
        request.attempts.append(attempt := Attempt(request, self._source, self.bandwidth))
        self._nursery.start_soon(self._run, request, attempt)

    async def _run(self, request: Request, attempt: Attempt) -> None:
        failure = None
        try:
            await request.prepare()
            await blocking(request.bring, attempt)
        except Exception as error:
            failure = error
        if attempt.dropped:
            return
        request.attempts.remove(attempt)
        reported = self._report(failure, request.priority) if failure else None
        request.error = reported if request.rest() else None
        if not (request.error and request.attempts):
            await self._finish(request)

    async def _finish(self, request: Request) -> None:
        self._drop_attempts(request)
        request.over, request.left = True, 0
        self._account(request)
        await request.keep()
        self._active.remove(request)
        request.close()
        self._dispatch()

    def _drop_attempts(self, request: Request, keep: int = 0) -> None:
        while len(request.attempts) > keep:
            request.attempts.pop(0).dropped = True

    def _account(self, request: Request) -> None:
        origin, brought = request.origin, request.brought()
        if not (total := sum(brought.values())):
            return
        origin.timeline.note(request.began, request.priority.name.lower(), total, brought)
        if request.priority in SPECULATIVE:
            self._counters.prefetched += total
            for digest, size in brought.items():
                self._counters.prefetch_used += (used := request.already_used(digest, size))
                if used < size:
                    origin.unused[digest] = origin.unused.get(digest, 0) + size - used

    def _report(self, error: Exception, priority: Priority) -> Error:
        """Count and log a failed attempt, and return the failure as readers should see it."""
        self._counters.errors["store" if isinstance(error, Error) else "internal"] += 1
        failure = error if isinstance(error, Error) else Error(f"cannot read from the store: {error!r}")
        if time.monotonic() > self._complained + 5:
            self._complained = time.monotonic()
            log.warning("a request failed", why=priority.name.lower(), error=str(failure))
        return failure

    async def _watch(self) -> None:
        while self._active:
            await trio.sleep(_TICK)
            now = time.monotonic()
            fetching = [each for each in self._active if each.attempts and each.left and each.uses_store]
            self._give_way(fetching, now)
            self._hedge([each for each in fetching if each.attempts], now)
            self.bandwidth.probe(now, backlog=any(queue for (_, bulk), queue in self._queues.items() if bulk))
            self._dispatch()
        self._watching = False

    def _give_way(self, fetching: list[Request], now: float) -> None:
        if not any(each.awaited_since and now > each.awaited_since + _GIVE_WAY_AFTER for each in fetching):
            return
        prefetch = [each for each in fetching if not (each.awaited_since or each.urgent)]
        if sum(each.left for each in prefetch) > _OUTGROWN * self.bandwidth.window:
            for request in sorted(prefetch, key=lambda each: -each.began):
                self._drop_attempts(request)
                self._active.remove(request)
                request.started = False
                self._queues[request.priority, request.bulk].appendleft(request)

    def _hedge(self, fetching: list[Request], now: float) -> None:
        """Ask again, on another connection, for the rest of each request that has stalled or crawls."""
        speeds = [each.attempts[-1].speed for each in fetching if each.attempts[-1].received]
        hedged = sum(len(each.attempts) > 1 for each in fetching)
        for request in fetching:
            if (hedged < _MOST_HEDGED or len(request.attempts) > 1) and self._lags(request, speeds, now):
                hedged += len(request.attempts) == 1
                request.hedges += 1
                self._counters.hedges += 1
                self._drop_attempts(request, keep=1)
                self._attempt(request)

    def _lags(self, request: Request, speeds: list[float], now: float) -> bool:
        attempt = request.attempts[-1]
        # With a shared cache only the node that is at the store asks again, and only when nothing is coming.
        if self._shared and not (request.tally.store_requests and now > attempt.progressed + _SHARED_SECONDS):
            return False
        # Each hedge that has not helped doubles the wait, in case it is the link that has become slow.
        seconds = attempt.waited(now) / (1 << request.hedges)
        if seconds < (_AWAITED_SECONDS if request.awaited_since else _PREFETCH_SECONDS):
            return False
        return seconds > _LAG * self.bandwidth.usual_seconds(attempt.received + _NEXT_PIECE, speeds)
