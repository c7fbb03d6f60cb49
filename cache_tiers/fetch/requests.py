"""What a link carries: requests, each for chunks that lie together in one pack, and the attempts to bring them."""

import contextlib
import enum
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence

import trio

from cache_tiers.counters import Tally
from cache_tiers.digest import Buffer, Digest
from cache_tiers.errors import Error
from cache_tiers.fetch.bandwidth import Bandwidth
from cache_tiers.fetch.origin import Origin
from cache_tiers.fetch.spans import Part, Span

Chunks = list[tuple[Digest, memoryview]]
"""As they are stored, and not yet checked."""


class Priority(enum.IntEnum):
    """Most urgent first."""

    DEMAND = 0
    READAHEAD = 1
    PROFILE = 2
    GUESS = 3
    WARM = 4
    FILL = 5


SPECULATIVE = (Priority.READAHEAD, Priority.PROFILE, Priority.GUESS)


class Work(ABC):
    """What waits in a link's queue: a request, or a job that is cut into requests as the link has room."""

    bulk: bool
    """Whether it is part of a file's download. Other chunks go first, as a start is more likely to need them."""
    origin: Origin
    priority: Priority
    urgent = False
    """Whether a reader has put it before all prefetch."""

    @property
    @abstractmethod
    def queued(self) -> int:
        """The bytes that have yet to be asked for."""

    @abstractmethod
    def take(self, size: int) -> Sequence["Request"]:
        """Return the next requests. A job cuts about `size` bytes."""

    @abstractmethod
    def call_off(self) -> None:
        """Give up what has not been asked for."""


class Request(Work):
    """The link changes its state, on the trio thread. Only `bring` runs in another."""

    uses_store = True
    """False if it only copies chunks that are on this node."""
    short = False
    """Whether it costs a round trip and little else."""

    def __init__(self, origin: Origin, priority: Priority, direct: bool = False) -> None:
        self.origin = origin
        self.priority = priority
        self.urgent = priority is Priority.DEMAND
        self.direct = direct
        """Past the shared cache, whose copy is dropped: an earlier request brought wrong bytes."""
        self.left = 0
        """The bytes that have yet to arrive."""
        self.started = False
        self.began = self.progressed = time.monotonic()
        self.awaited_since: float | None = None
        self.attempts: list[Attempt] = []
        self.hedges = 0
        self.tally = Tally()
        self.over = False
        """Nothing more will arrive. `done` follows once what did arrive has been kept."""
        self.error: Error | None = None
        self.done = trio.Event()

    @property
    def queued(self) -> int:
        return 0 if self.started or self.over else max(self.left, 1)

    def take(self, size: int) -> Sequence["Request"]:
        return [self]

    def call_off(self) -> None:
        self.over = True
        self.close()

    @abstractmethod
    def rest(self) -> list[Part]:
        """Return the chunks that have yet to come from the store."""

    async def prepare(self) -> None:
        """Wait for whatever must come before an attempt."""

    @abstractmethod
    def bring(self, attempt: "Attempt") -> None:
        """Fetch the rest. Two attempts may run at once. Blocks."""

    @abstractmethod
    def brought(self) -> dict[Digest, int]:
        """Return the stored size of what has arrived, by the digest of each chunk or of the downloaded file."""

    @abstractmethod
    def already_used(self, digest: Digest, size: int) -> int:
        """Return how much of one entry of `brought` a reader has had. Asked once."""

    async def keep(self) -> None:
        """Store what has arrived, if `bring` did not."""

    @abstractmethod
    def close(self) -> None:
        """Tell whoever waits that the request has ended. This sets `done`."""


Source = Callable[[Request, Span, bool], Generator[Buffer, None, None]]
"""Yields a span's bytes. The flag says to ask the store itself, and not the shared cache."""


class Attempt:
    """One try at the rest of a request, on one connection."""

    def __init__(self, request: Request, source: Source, bandwidth: Bandwidth) -> None:
        self.request = request
        self.began = self.progressed = time.monotonic()
        self.received = 0
        self.dropped = False
        """Set by the link. The attempt's thread then stops at its next piece."""
        self._source = source
        self._bandwidth = bandwidth
        self._is_hedge = bool(request.attempts)
        self._waited = 0.0
        self._waiting_since: float | None = self.began

    @property
    def speed(self) -> float:
        return self.received / max(self._waited, 1e-4)

    def waited(self, now: float) -> float:
        """Return the seconds spent waiting for the store. Those spent on checking and writing are not its fault."""
        since = self._waiting_since
        return self._waited + (now - since if since else 0)

    def receive(self) -> Generator[Chunks, None, None]:
        """Yield the chunks that each piece completes. Close this, or the connection stays taken. Blocks."""
        if rest := self.request.rest():
            span = Span(rest)
            with contextlib.closing(self._source(self.request, span, self._is_hedge)) as pieces:
                decrypt = self.request.origin.decrypt
                for chunks in filter(None, split_pieces(span, self._measured(pieces, span.size))):
                    yield [(digest, memoryview(decrypt(digest, stored))) for digest, stored in chunks]

    def _measured(self, pieces: Iterable[Buffer], size: int) -> Iterator[Buffer]:
        request, bandwidth = self.request, self._bandwidth
        before, first = bandwidth.received, None
        for piece in pieces:
            bandwidth.received += len(piece)
            if self.dropped:
                return
            self.received += len(piece)
            self.progressed = request.progressed = now = time.monotonic()
            bandwidth.waited += self.waited(now) - self._waited
            self._waited, self._waiting_since = self.waited(now), None
            request.left = min(request.left, size - self.received)
            if first is None:
                first = now
                bandwidth.answered(now - self.began)
            bandwidth.delivered(bandwidth.received - before, now - self.began, now - first)
            yield piece
            self._waiting_since = time.monotonic()
            bandwidth.worked += self._waiting_since - now
        bandwidth.completed(size, self._waited)


def split_pieces(span: Span, pieces: Iterable[Buffer]) -> Iterator[Chunks]:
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
