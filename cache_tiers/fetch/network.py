"""The node's way to its stores: through the shared cache if it has one, and on a link of its own to each store.

So a store that hangs holds up no other.
"""

from collections.abc import Callable, Generator
from typing import TYPE_CHECKING

import trio

from cache_tiers.counters import Counters, Tally
from cache_tiers.digest import Buffer
from cache_tiers.fetch.link import Link
from cache_tiers.fetch.origin import Origin
from cache_tiers.fetch.requests import Priority, Request, Work
from cache_tiers.fetch.spans import Span
from cache_tiers.packs import pack_key

if TYPE_CHECKING:
    from cache_tiers.shared.tier import SharedTier


class Network:
    def __init__(self, nursery: trio.Nursery, shared: "SharedTier | None", counters: Counters) -> None:
        self.nursery = nursery
        self.shared = shared
        self._counters = counters
        self._links: dict[str, Link] = {}

    @property
    def busy(self) -> bool:
        return any(link.busy for link in self._links.values())

    def link(self, origin: Origin) -> Link:
        if (url := origin.store.url) not in self._links:
            self._links[url] = Link(self.nursery, self._stream, self._counters, shared=self.shared is not None)
        return self._links[url]

    def call_off(self, unwanted: Callable[[Work], bool]) -> None:
        for link in self._links.values():
            link.call_off(unwanted)

    def call_off_prefetch(self, origin: Origin) -> None:
        """Forget the guesses and prefetches for an origin that have not started."""
        self.call_off(lambda work: work.origin is origin and not work.urgent and work.priority is not Priority.WARM)

    def forget_shared(self, span: Span) -> None:
        """Drop the shared cache's copy of a span that had wrong bytes. Blocks."""
        if self.shared:
            self.shared.forget(pack_key(span.pack), span.start, span.size)

    def _stream(self, request: Request, span: Span, from_store: bool) -> Generator[Buffer, None, None]:
        origin, key = request.origin, pack_key(span.pack)
        if request.direct:
            self.forget_shared(span)
        if self.shared is None or request.direct or from_store:
            yield from origin.store.stream(key, span.start, span.size)
            return
        tally = request.tally = Tally()
        try:
            size = origin.known_size(span.pack)
            yield from self.shared.stream(origin.store, key, span.start, span.size, known_size=size, tally=tally)
        finally:
            self._counters.shared.bytes += tally.shared_bytes
