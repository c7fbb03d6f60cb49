"""What the fetcher works with: an origin, whose chunks lie in a store, and a request, which brings one span of them."""

import enum
import time
import weakref
from collections.abc import Awaitable, Callable, Iterable, Iterator
from typing import Any

import trio

from cache_tiers.counters import Tally
from cache_tiers.digest import Digest
from cache_tiers.errors import Error
from cache_tiers.fetch.spans import Part, Span
from cache_tiers.locations import ChunkTable, Locations
from cache_tiers.stores.base import Store

_TIMELINE_SECONDS = 120
_TIMELINE_LENGTH = 500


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

    def __init__(self, store: Store, chunks: ChunkTable, locations: Locations) -> None:
        self.store = store
        self.chunks = chunks
        self.locations = locations
        self.hot: Locations | None = None
        """Of the copies in hot packs."""
        self.detach()
        self.unused: dict[Digest, int] = {}
        """The stored size of what was prefetched and has not been read, by the digest of its chunk or large file."""
        self.downloads: weakref.WeakSet[Any] = weakref.WeakSet()
        """The open downloads of its large files."""
        self.fetched = 0
        self.waited = 0.0
        self.epoch = time.monotonic()
        self.timeline: list[tuple[float, float, str, int]] = []

    def detach(self) -> None:
        """Drop the owner's callbacks, so that a large index is freed at once and not by the next garbage collection."""
        self.relocate: Callable[[], Awaitable[None]] = trio.lowlevel.checkpoint
        """Asked to replace `locations` when a pack is missing or damaged."""
        self.missed: Callable[[int], None] = lambda row: None
        """Told of each miss that starts a request for a window."""

    def part(self, row: int) -> Part:
        return Part(self.chunks.digest(row), self.locations[row])

    def known_size(self, pack: Digest) -> int:
        """Return how long a pack is at least."""
        return max(self.locations.extent(pack), self.hot.extent(pack) if self.hot else 0)

    def note(self, start: float, what: str, size: int = 0) -> None:
        if len(self.timeline) < _TIMELINE_LENGTH and start - self.epoch < _TIMELINE_SECONDS:
            self.timeline.append((start - self.epoch, time.monotonic() - self.epoch, what, size))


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
        self.error: Error | None = None
        self.done = trio.Event()

    def rest(self) -> list[Part]:
        return [part for part in self.span.parts if part.digest not in self.arrived]


def split(span: Span, pieces: Iterable[bytes]) -> Iterator[tuple[Digest, bytes]]:
    """Yield each chunk of a span as soon as the pieces of its range have brought it."""
    return ((digest, bytes(stored)) for chunks in split_pieces(span, pieces) for digest, stored in chunks)


def split_pieces(span: Span, pieces: Iterable[bytes]) -> Iterator[list[tuple[Digest, memoryview]]]:
    """For each piece, yield the chunks that end in it. Only one that began in an earlier piece is copied."""
    parts = iter(span.parts)
    part = next(parts, None)
    position = span.start
    begun: list[memoryview] = []
    for piece in pieces:
        end = position + len(piece)
        chunks = []
        while part and part.location.offset < end:
            _, offset, length = part.location
            begun.append(memoryview(piece)[max(offset - position, 0) : offset + length - position])
            if offset + length > end:
                break
            chunks.append((part.digest, begun[0] if len(begun) == 1 else memoryview(b"".join(begun))))
            begun.clear()
            part = next(parts, None)
        position = end
        yield chunks
