"""Brings spans from the store to the disk tier, most urgent first, each chunk once however many want it.

A request is one try, with a second beside it when the first is unusually slow. Trying again after a failure is
up to whoever still wants the bytes. All state lives on the trio thread; downloads block in worker threads.
"""

import contextlib
import heapq
import itertools
import statistics
import time
from collections import defaultdict, deque
from collections.abc import Generator, Iterable, Mapping
from typing import TYPE_CHECKING

import structlog
import trio

from cache_tiers.counters import Counters, Tally
from cache_tiers.digest import Digest
from cache_tiers.disk.tier import Disk
from cache_tiers.errors import Error, Unavailable
from cache_tiers.fetch.requests import Origin, Priority, Request, split
from cache_tiers.fetch.spans import Span
from cache_tiers.memory import Memory
from cache_tiers.packs import pack_key
from cache_tiers.tasks import blocking

if TYPE_CHECKING:
    from cache_tiers.shared.tier import SharedTier

# A request starts while fewer than this many are under way. They also bound the memory that downloads take.
_LANES = {
    Priority.DEMAND: 20,
    Priority.READAHEAD: 5,
    Priority.PROFILE: 5,
    Priority.GUESS: 4,
    Priority.WARM: 8,
    Priority.FILL: 3,
}
# While a container waits, background work takes only what one connection cannot use of the link.
_LANES_BESIDE_DEMAND = 3
_MAX_HEDGES = 4
_SHARED_STALL = 2.0
SPECULATIVE = (Priority.READAHEAD, Priority.PROFILE, Priority.GUESS)

log = structlog.get_logger()


class _Link:
    """The requests to one store, so that a store that hangs holds up no other."""

    def __init__(self) -> None:
        self.queue: list[tuple[Priority, int, Request]] = []
        self.active: set[Request] = set()
        self.requests: dict[Digest, Request] = {}
        """For every chunk that is queued or under way."""
        self.hedges = trio.Semaphore(_MAX_HEDGES)
        self.paces: deque[float] = deque([0.1], maxlen=31)


class Fetcher:
    def __init__(
        self, nursery: trio.Nursery, memory: Memory, disk: Disk, shared: "SharedTier | None", counters: Counters
    ) -> None:
        self.shared = shared
        self.nursery = nursery
        self._memory = memory
        self._disk = disk
        self._counters = counters
        self._token = trio.lowlevel.current_trio_token()
        self._links: defaultdict[str, _Link] = defaultdict(_Link)
        self._serial = itertools.count()
        self._complained = 0.0

    @property
    def busy(self) -> bool:
        return any(link.requests for link in self._links.values())

    def requests(self, origin: Origin) -> Mapping[Digest, Request]:
        """Return the chunks that are on their way from this origin's store."""
        return self._links[origin.store.url].requests

    def fetch(self, origin: Origin, spans: Iterable[Span], priority: Priority, direct: bool = False) -> list[Request]:
        requests = [Request(origin, span, priority, direct) for span in spans]
        link = self._links[origin.store.url]
        for request in requests:
            link.requests.update((part.digest, request) for part in request.span.parts)
            heapq.heappush(link.queue, (priority, next(self._serial), request))
        self._dispatch(link)
        return requests

    async def wait(self, request: Request, digest: Digest) -> bytes:
        """Return one chunk of a request as it is stored, and put the request first if it has not started."""
        if not request.started and not request.urgent:
            request.urgent = True
            link = self._links[request.origin.store.url]
            heapq.heappush(link.queue, (Priority.DEMAND, next(self._serial), request))
            self._dispatch(link)
        request.awaited.set()
        # In this order: the download's thread stores a chunk, and then looks for a waiter.
        arrival = request.waiters.setdefault(digest, trio.Event())
        if digest not in request.arrived and not request.over:
            await arrival.wait()
        if digest not in request.arrived:
            error = request.error or Unavailable("the request was called off")
            raise type(error)(str(error))
        return request.arrived[digest]

    async def landed(self, origin: Origin, digest: Digest) -> None:
        """Wait until the request that has this chunk, if any, has been kept or has failed."""
        if request := self.requests(origin).get(digest):
            await request.done.wait()

    def has_urgent_requests(self, store_url: str) -> bool:
        """Whether a container waits for a request, or soon will."""
        return any(request.urgent or request.priority is Priority.PROFILE for request in self._links[store_url].active)

    def stream(
        self, origin: Origin, span: Span, tally: Tally | None = None
    ) -> Generator[bytes | memoryview, None, None]:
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

    def report(self, error: Exception, priority: Priority) -> Error:
        """Count and log a failed request, and return the failure as readers should see it."""
        self._counters.errors["store" if isinstance(error, Error) else "internal"] += 1
        failure = error if isinstance(error, Error) else Error(f"cannot read from the store: {error!r}")
        if time.monotonic() > self._complained + 5:
            self._complained = time.monotonic()
            log.warning("a request failed", why=priority.name.lower(), error=str(failure))
        return failure

    def call_off(self, origin: Origin) -> None:
        """Forget the guesses and prefetches for an origin that have not started."""
        for _, _, request in self._links[origin.store.url].queue:
            if request.origin is origin and not (
                request.started or request.urgent or request.priority is Priority.WARM
            ):
                request.started = request.over = True
                self._close(request)

    def _dispatch(self, link: _Link) -> None:
        while link.queue:
            priority, _, request = link.queue[0]
            if not request.started:
                lanes = _LANES[priority]
                if priority > Priority.READAHEAD and any(other.urgent for other in link.active):
                    lanes = min(lanes, _LANES_BESIDE_DEMAND)
                if len(link.active) >= lanes:
                    return
                request.started = True
                link.active.add(request)
                self.nursery.start_soon(self._run, link, request)
            heapq.heappop(link.queue)

    async def _run(self, link: _Link, request: Request) -> None:
        start = time.monotonic()
        # A request costs a round trip, which is worth about 2 MiB, and then its bytes.
        weight = 1 + request.span.size / (2 << 20)
        async with trio.open_nursery() as attempts:
            attempts.start_soon(self._attempt, request, attempts.cancel_scope)
            await self._hedge(link, request, attempts.cancel_scope, weight)
        request.over = True
        for arrival in request.waiters.values():
            arrival.set()
        if not request.error:
            link.paces.append((time.monotonic() - start) / weight)
        chunks = dict(request.arrived)
        self._account(request, chunks, start)
        if chunks:
            await blocking(self._keep, chunks)
        link.active.remove(request)
        self._close(request)
        self._dispatch(link)

    async def _hedge(self, link: _Link, request: Request, attempts: trio.CancelScope, weight: float) -> None:
        await trio.sleep(max(0.4, 4 * weight * statistics.median(link.paces)))
        await request.awaited.wait()
        # With a shared cache only the node that is at the store asks again, and only when nothing is coming.
        arrived = -1
        while self.shared and not (request.tally.store_requests and arrived == len(request.arrived)):
            arrived = len(request.arrived)
            await trio.sleep(_SHARED_STALL)
        async with link.hedges:
            self._counters.hedges += 1
            await self._attempt(request, attempts, second=True)

    async def _attempt(self, request: Request, attempts: trio.CancelScope, second: bool = False) -> None:
        request.attempts += 1
        try:
            await blocking(self._download, request, second)
        except Exception as error:
            request.error = self.report(error, request.priority)
        request.attempts -= 1
        if not request.rest():
            request.error = None
        if not request.attempts or not request.error:
            attempts.cancel()

    def _download(self, request: Request, second: bool) -> None:
        if not (rest := request.rest()):
            return
        with contextlib.closing(self._stream(request, Span(rest), second)) as pieces:
            for digest, stored in split(Span(rest), pieces):
                if request.over:
                    return
                request.arrived[digest] = stored
                if (arrival := request.waiters.get(digest)) is not None:
                    self._token.run_sync_soon(arrival.set)

    def _stream(self, request: Request, span: Span, second: bool) -> Generator[bytes | memoryview, None, None]:
        if request.direct:
            self.forget_shared(span)
        if request.direct or second:
            return request.origin.store.stream(pack_key(span.pack), span.start, span.size)
        return self.stream(request.origin, span, request.tally)

    def _account(self, request: Request, chunks: dict[Digest, bytes], start: float) -> None:
        size = sum(map(len, chunks.values()))
        request.origin.timeline.note(start, request.priority.name.lower(), size, chunks)
        if request.priority in SPECULATIVE:
            unread = {digest: len(stored) for digest, stored in chunks.items() if digest not in request.waiters}
            request.origin.unused.update(unread)
            self._counters.prefetched += size
            self._counters.prefetch_used += size - sum(unread.values())

    def _keep(self, chunks: dict[Digest, bytes]) -> None:
        if not self._disk.write_segment(chunks):
            for digest, stored in chunks.items():
                self._memory.put_stored(digest, stored)

    def _close(self, request: Request) -> None:
        requests = self._links[request.origin.store.url].requests
        for part in request.span.parts:
            if requests.get(part.digest) is request:
                del requests[part.digest]
        # Waiters that have been woken still find their chunks; the rest must not live as long as the request does.
        request.arrived = {digest: request.arrived[digest] for digest in request.waiters if digest in request.arrived}
        request.done.set()
