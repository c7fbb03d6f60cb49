"""Brings spans from the store to the disk tier, most urgent first, each chunk once however many want it.

A flight is one try, with a second request beside it when the first is unusually slow. Trying again after a failure is
up to whoever still wants the bytes. All state lives on the trio thread; downloads block in worker threads.
"""

import contextlib
import heapq
import itertools
import math
import statistics
import time
from collections import deque
from collections.abc import Generator, Iterable
from typing import TYPE_CHECKING

import structlog
import trio

from cache_tiers.counters import Counters, Tally
from cache_tiers.digest import Digest
from cache_tiers.disk import Disk
from cache_tiers.errors import Error, Unavailable
from cache_tiers.flights import Flight, Origin, Why, split
from cache_tiers.memory import Memory
from cache_tiers.packs import pack_key
from cache_tiers.spans import Span

if TYPE_CHECKING:
    from cache_tiers.shared import SharedTier

# A flight starts while fewer than this many are under way. They also bound the memory that downloads take.
_LANES = {Why.DEMAND: 20, Why.READAHEAD: 5, Why.PROFILE: 5, Why.GUESS: 4, Why.WARM: 8, Why.FILL: 3}
# While a container waits, background work takes only what one connection cannot use of the link.
_LANES_BESIDE_DEMAND = 3
_MAX_HEDGES = 4
_SHARED_STALL = 2.0
SPECULATIVE = (Why.READAHEAD, Why.PROFILE, Why.GUESS)

log = structlog.get_logger()


class Fetcher:
    def __init__(
        self, nursery: trio.Nursery, memory: Memory, disk: Disk, shared: "SharedTier | None", counters: Counters
    ) -> None:
        self.shared = shared
        self.flights: dict[Digest, Flight] = {}
        """For every chunk that is queued or under way."""
        self.nursery = nursery
        self._memory = memory
        self._disk = disk
        self._counters = counters
        self._token = trio.lowlevel.current_trio_token()
        self._threads = trio.CapacityLimiter(math.inf)
        self._queue: list[tuple[Why, int, Flight]] = []
        self._serial = itertools.count()
        self._active: set[Flight] = set()
        self._hedges = 0
        self._paces: deque[float] = deque([0.1], maxlen=31)
        self._complained = 0.0

    def fetch(self, origin: Origin, spans: Iterable[Span], why: Why, direct: bool = False) -> list[Flight]:
        flights = [Flight(origin, span, why, direct) for span in spans]
        for flight in flights:
            self.flights.update((part.digest, flight) for part in flight.span.parts)
            heapq.heappush(self._queue, (why, next(self._serial), flight))
        self._dispatch()
        return flights

    async def wait(self, flight: Flight, digest: Digest) -> bytes:
        """Return one chunk of a flight as it is stored, and put the flight first if it has not started."""
        if not flight.started and not flight.urgent:
            flight.urgent = True
            heapq.heappush(self._queue, (Why.DEMAND, next(self._serial), flight))
            self._dispatch()
        # In this order: the download's thread stores a chunk, and then looks for a waiter.
        arrival = flight.waiters.setdefault(digest, trio.Event())
        if digest not in flight.arrived and not flight.over:
            await arrival.wait()
        if digest not in flight.arrived:
            error = flight.error or Unavailable("the request was called off")
            raise type(error)(str(error))
        return flight.arrived[digest]

    async def landed(self, digest: Digest) -> None:
        """Wait until the flight that has this chunk, if any, has been kept or has failed."""
        if flight := self.flights.get(digest):
            await flight.done.wait()

    @property
    def is_pressed(self) -> bool:
        """Whether a container waits for a request, or soon will."""
        return any(flight.urgent or flight.why is Why.PROFILE for flight in self._active)

    def stream(self, origin: Origin, span: Span, tally: Tally | None = None) -> Generator[bytes, None, None]:
        """Yield a span's bytes, through the shared cache if there is one. Blocks."""
        key = pack_key(span.pack)
        if self.shared is None:
            yield from origin.store.stream(key, span.start, span.size)
            return
        tally, size = tally or Tally(), origin.known_size(span.pack)
        try:
            yield from self.shared.stream(origin.store, key, span.start, span.size, known_size=size, tally=tally)
        finally:
            self._counters.shared.bytes += tally.shared_bytes

    def forget_shared(self, span: Span) -> None:
        """Drop the shared cache's copy of a span that had wrong bytes. Blocks."""
        if self.shared:
            self.shared.forget(pack_key(span.pack), span.start, span.size)

    def report(self, error: Exception, why: Why) -> Error:
        """Count and log a failed request, and return the failure as readers should see it."""
        self._counters.errors["store" if isinstance(error, Error) else "internal"] += 1
        failure = error if isinstance(error, Error) else Error(f"cannot read from the store: {error!r}")
        if time.monotonic() > self._complained + 5:
            self._complained = time.monotonic()
            log.warning("a request failed", why=why.name.lower(), error=str(failure))
        return failure

    def call_off(self, origin: Origin) -> None:
        """Forget the guesses and prefetches for an origin that have not started."""
        for _, _, flight in self._queue:
            if flight.origin is origin and not (flight.started or flight.urgent or flight.why is Why.WARM):
                flight.started = flight.over = True
                self._close(flight)

    def _dispatch(self) -> None:
        while self._queue:
            why, _, flight = self._queue[0]
            if not flight.started:
                lanes = _LANES[why]
                if why > Why.READAHEAD and any(other.urgent for other in self._active):
                    lanes = min(lanes, _LANES_BESIDE_DEMAND)
                if len(self._active) >= lanes:
                    return
                flight.started = True
                self._active.add(flight)
                self.nursery.start_soon(self._fly, flight)
            heapq.heappop(self._queue)

    async def _fly(self, flight: Flight) -> None:
        start = time.monotonic()
        # A request costs a round trip, which is worth about 2 MiB, and then its bytes.
        weight = 1 + flight.span.size / (2 << 20)
        async with trio.open_nursery() as attempts:
            attempts.start_soon(self._attempt, flight, attempts.cancel_scope)
            await self._hedge(flight, attempts.cancel_scope, weight)
        flight.over = True
        for arrival in flight.waiters.values():
            arrival.set()
        if not flight.error:
            self._paces.append((time.monotonic() - start) / weight)
        chunks = dict(flight.arrived)
        self._account(flight, chunks, start)
        if chunks:
            await trio.to_thread.run_sync(self._keep, chunks, limiter=self._threads)
        self._active.remove(flight)
        self._close(flight)
        self._dispatch()

    async def _hedge(self, flight: Flight, attempts: trio.CancelScope, weight: float) -> None:
        await trio.sleep(max(0.4, 4 * weight * statistics.median(self._paces)))
        while not flight.waiters or self._hedges >= _MAX_HEDGES:
            await trio.sleep(0.1)
        # With a shared cache only the node that is at the store asks again, and only when nothing is coming.
        arrived = -1
        while self.shared and not (flight.tally.store_requests and arrived == len(flight.arrived)):
            arrived = len(flight.arrived)
            await trio.sleep(_SHARED_STALL)
        self._counters.hedges += 1
        self._hedges += 1
        try:
            await self._attempt(flight, attempts, second=True)
        finally:
            self._hedges -= 1

    async def _attempt(self, flight: Flight, attempts: trio.CancelScope, second: bool = False) -> None:
        flight.attempts += 1
        try:
            await trio.to_thread.run_sync(self._download, flight, second, abandon_on_cancel=True, limiter=self._threads)
        except Exception as error:
            flight.error = self.report(error, flight.why)
        flight.attempts -= 1
        if not flight.rest():
            flight.error = None
        if not flight.attempts or not flight.error:
            attempts.cancel()

    def _download(self, flight: Flight, second: bool) -> None:
        if not (rest := flight.rest()):
            return
        with contextlib.closing(self._stream(flight, Span(rest), second)) as pieces:
            for digest, stored in split(Span(rest), pieces):
                if flight.over:
                    return
                flight.arrived[digest] = stored
                if (arrival := flight.waiters.get(digest)) is not None:
                    self._token.run_sync_soon(arrival.set)

    def _stream(self, flight: Flight, span: Span, second: bool) -> Generator[bytes, None, None]:
        if flight.direct:
            self.forget_shared(span)
        if flight.direct or second:
            return flight.origin.store.stream(pack_key(span.pack), span.start, span.size)
        return self.stream(flight.origin, span, flight.tally)

    def _account(self, flight: Flight, chunks: dict[Digest, bytes], start: float) -> None:
        size = sum(map(len, chunks.values()))
        flight.origin.fetched += size
        flight.origin.note(start, flight.why.name.lower(), size)
        if flight.why in SPECULATIVE:
            unread = {digest: len(stored) for digest, stored in chunks.items() if digest not in flight.waiters}
            flight.origin.unused.update(unread)
            self._counters.prefetched += size
            self._counters.prefetch_used += size - sum(unread.values())

    def _keep(self, chunks: dict[Digest, bytes]) -> None:
        if not self._disk.write_segment(chunks):
            for digest, stored in chunks.items():
                self._memory.put_stored(digest, stored)

    def _close(self, flight: Flight) -> None:
        for part in flight.span.parts:
            if self.flights.get(part.digest) is flight:
                del self.flights[part.digest]
        # Waiters that have been woken still find their chunks; the rest must not live as long as the flight does.
        flight.arrived = {digest: flight.arrived[digest] for digest in flight.waiters if digest in flight.arrived}
        flight.done.set()
