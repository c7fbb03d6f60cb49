"""Brings spans of chunks from the store into segments of the disk tier, each chunk once however many want it."""

import contextlib
from collections import defaultdict
from collections.abc import Iterable, Mapping

import trio

from cache_tiers.digest import Buffer, Digest
from cache_tiers.disk.tier import Disk
from cache_tiers.errors import Unavailable
from cache_tiers.fetch.network import Network
from cache_tiers.fetch.origin import Origin
from cache_tiers.fetch.requests import Attempt, Priority, Request
from cache_tiers.fetch.spans import Part, Span
from cache_tiers.memory import Memory
from cache_tiers.tasks import blocking

_SHORT = 1 << 20


class SpanRequest(Request):
    bulk = False

    def __init__(self, fetcher: "Fetcher", origin: Origin, span: Span, priority: Priority, direct: bool) -> None:
        super().__init__(origin, priority, direct)
        self.span = span
        self.left = span.size
        self.short = span.size < _SHORT
        self.wrong = False
        """Whether a reader has found one of its chunks damaged."""
        self._fetcher = fetcher
        self._token = trio.lowlevel.current_trio_token()
        self._arrived: dict[Digest, Buffer] = {}
        """Unchecked, and filled by the attempts' threads, so that a reader need not wait for the rest of the span."""
        self._waiters: dict[Digest, trio.Event] = {}

    @property
    def from_shared(self) -> bool:
        return self.tally.shared_bytes > 0 and not self.tally.store_requests

    async def chunk(self, digest: Digest) -> bytes:
        """Wait for one chunk, and return it as it is stored."""
        # In this order: an attempt's thread stores a chunk, and then looks for a waiter.
        arrival = self._waiters.setdefault(digest, trio.Event())
        if digest not in self._arrived and not self.over:
            await arrival.wait()
        if digest not in self._arrived:
            error = self.error or Unavailable("the request was called off")
            raise type(error)(str(error))
        return bytes(self._arrived[digest])

    def rest(self) -> list[Part]:
        return [part for part in self.span.parts if part.digest not in self._arrived]

    def bring(self, attempt: Attempt) -> None:
        with contextlib.closing(attempt.receive()) as pieces:
            for chunks in pieces:
                for digest, stored in chunks:
                    self._arrived[digest] = stored
                    if (arrival := self._waiters.get(digest)) is not None:
                        self._token.run_sync_soon(arrival.set)

    def brought(self) -> dict[Digest, int]:
        return {digest: len(stored) for digest, stored in self._arrived.copy().items()}

    def already_used(self, digest: Digest, size: int) -> int:
        return size if digest in self._waiters else 0

    async def keep(self) -> None:
        self._wake_all()
        if chunks := self._arrived.copy():
            await blocking(self._fetcher.keep, chunks)

    def close(self) -> None:
        self._wake_all()
        self._fetcher.forget(self)
        # Waiters that have been woken still find their chunks; the rest must not live as long as the request does.
        self._arrived = {digest: bytes(self._arrived[digest]) for digest in self._waiters if digest in self._arrived}
        self.done.set()

    def _wake_all(self) -> None:
        for arrival in self._waiters.values():
            arrival.set()


class Fetcher:
    def __init__(self, network: Network, memory: Memory, disk: Disk) -> None:
        self._network = network
        self._memory = memory
        self._disk = disk
        self._coming: defaultdict[str, dict[Digest, SpanRequest]] = defaultdict(dict)

    def requests(self, origin: Origin) -> Mapping[Digest, SpanRequest]:
        """Return the chunks that are queued or on their way from this origin's store."""
        return self._coming[origin.store.url]

    def fetch(
        self, origin: Origin, spans: Iterable[Span], priority: Priority, direct: bool = False
    ) -> list[SpanRequest]:
        requests = [SpanRequest(self, origin, span, priority, direct) for span in spans]
        for request in requests:
            self._coming[origin.store.url].update((part.digest, request) for part in request.span.parts)
        if requests:
            self._network.link(origin).submit(*requests)
        return requests

    async def wait(self, request: SpanRequest, digest: Digest) -> bytes:
        """Put a request first, and return one of its chunks as it is stored."""
        self._network.link(request.origin).hurry(request)
        return await request.chunk(digest)

    async def landed(self, origin: Origin, digest: Digest) -> None:
        """Wait until the request that has this chunk, if any, has been kept or has failed."""
        if request := self.requests(origin).get(digest):
            await request.done.wait()

    def keep(self, chunks: dict[Digest, Buffer]) -> None:
        """Blocks."""
        if not self._disk.write_segment(chunks):
            for digest, stored in chunks.items():
                self._memory.put_stored(digest, bytes(stored))

    def forget(self, request: SpanRequest) -> None:
        coming = self._coming[request.origin.store.url]
        for part in request.span.parts:
            if coming.get(part.digest) is request:
                del coming[part.digest]
