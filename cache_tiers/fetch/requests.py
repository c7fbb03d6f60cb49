"""What the fetcher works with: an origin, whose chunks lie in a store, and a request, which brings one span of them."""

import enum
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import trio

from cache_tiers.counters import Tally
from cache_tiers.digest import Digest
from cache_tiers.errors import Error
from cache_tiers.fetch.spans import Part, Span
from cache_tiers.locations import ChunkTable, Locations
from cache_tiers.stores.base import Store
from cache_tiers.tasks import blocking
from cache_tiers.timeline import Timeline


class Priority(enum.IntEnum):
    """Most urgent first."""

    DEMAND = 0
    READAHEAD = 1
    PROFILE = 2
    GUESS = 3
    WARM = 4
    FILL = 5


class Origin:
    """A table of chunks and where to get them, with the account of what was fetched for it."""

    def __init__(
        self,
        store: Store,
        chunks: ChunkTable,
        locations: Locations,
        reload: Callable[[], Locations | None] = lambda: None,
    ) -> None:
        """`reload` asks the store for the locations again, which repair and repacking replace. It blocks."""
        self.store = store
        self.chunks = chunks
        self.locations = locations
        self.hot: Locations | None = None
        """Of the copies in hot packs."""
        self.timeline = Timeline()
        self._reload = reload
        self._reloading = trio.Lock()
        self._reloaded = 0.0
        self.unused: dict[Digest, int] = {}
        """The stored size of what was prefetched and has not been read, by the digest of its chunk or large file."""
        self.downloads: weakref.WeakKeyDictionary[Any, Sequence[int]] = weakref.WeakKeyDictionary()
        """The open downloads of its large files, each with the rows that the file's chunks have in `chunks`."""

    async def relocate(self) -> None:
        """Reload the locations, once for all the readers that are failing."""
        async with self._reloading:
            if time.monotonic() > self._reloaded + 0.2:
                if (locations := await blocking(self._reload)) and len(locations) == len(self.chunks):
                    self.locations = locations
                self._reloaded = time.monotonic()

    def part(self, row: int) -> Part:
        return Part(self.chunks.digest(row), self.locations[row])

    def known_size(self, pack: Digest) -> int:
        """Return how long a pack is at least."""
        return max(self.locations.extent(pack), self.hot.extent(pack) if self.hot else 0)


class Request:
    def __init__(self, origin: Origin, span: Span, priority: Priority, direct: bool = False) -> None:
        self.origin = origin
        self.span = span
        self.priority = priority
        self.direct = direct
        """Past the shared cache, whose copy is dropped: an earlier try brought wrong bytes."""
        self.urgent = priority is Priority.DEMAND
        self.started = False
        self.attempts = 0
        self.over = False
        self.tally = Tally()
        self.wrong = False
        """Whether a reader has found one of its chunks damaged."""
        self.arrived: dict[Digest, bytes] = {}
        """Unchecked, and filled by the download's thread, so that a reader need not wait for the rest of the span."""
        self.waiters: dict[Digest, trio.Event] = {}
        self.awaited = trio.Event()
        self.error: Error | None = None
        self.done = trio.Event()

    @property
    def from_shared(self) -> bool:
        return self.tally.shared_bytes > 0 and not self.tally.store_requests

    def rest(self) -> list[Part]:
        return [part for part in self.span.parts if part.digest not in self.arrived]


def split(span: Span, pieces: Iterable[bytes | memoryview]) -> Iterator[tuple[Digest, bytes]]:
    """Yield each chunk of a span as soon as the pieces of its range have brought it."""
    return ((digest, bytes(stored)) for chunks in split_pieces(span, pieces) for digest, stored in chunks)


def split_pieces(span: Span, pieces: Iterable[bytes | memoryview]) -> Iterator[list[tuple[Digest, memoryview]]]:
    """For each piece, yield the chunks that end in it. Only one that began in an earlier piece is copied."""
    parts = iter(span.parts)
    part = next(parts, None)
    position = span.start
    begun: list[memoryview] = []
    for piece in pieces:
        end = position + len(piece)
        chunks = []
        while part and part.location.offset < end:
            offset, length = part.location.offset, part.location.length
            begun.append(memoryview(piece)[max(offset - position, 0) : offset + length - position])
            if offset + length > end:
                break
            chunks.append((part.digest, begun[0] if len(begun) == 1 else memoryview(b"".join(begun))))
            begun.clear()
            part = next(parts, None)
        position = end
        yield chunks
