"""The shared tier: blocks of packs in Valkey or Redis, so that a fleet reads each from the store once.

Nodes ask for different ranges of one pack, so the unit is an aligned block. A block's key holds its bytes or, while one
node fetches it, an empty value: the lease. Nothing here is verified; the caller checks every chunk, and calls `forget`.
"""

import itertools
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, field
from typing import TypeVar

from cache_tiers.counters import Tally
from cache_tiers.errors import Error, NotFound
from cache_tiers.shared.valkey import Command, Valkey, parse_url
from cache_tiers.stores.base import Pieces, Store

T = TypeVar("T")

KEY_VERSION = 1
BLOCK = 256 << 10
STRIPE = 16
"""Consecutive blocks that a cluster keeps on one server."""
LEASE = 5.0
"""Seconds until another node takes over a stalled block. If this is too short, all nodes ask a slow store."""
FILL_TIMEOUT = 15.0
"""Seconds that a read waits for other nodes without getting anything, before it goes to the store regardless."""

_BATCH = 2 * STRIPE
"""How many blocks are claimed and held in memory at once. It is more than any window touches."""


def block_key(key: str, block: int) -> str:
    return f"casfs:{KEY_VERSION}:{{{key}:{block // STRIPE}}}:{block}"


def _blocks(start: int, length: int) -> range:
    return range(start // BLOCK, -(-(start + length) // BLOCK) if length else 0)


class SharedTier:
    """Safe to call from many threads. Only a malformed URL and the store's own failures raise."""

    def __init__(self, url: str) -> None:
        address = parse_url(url)
        self.url = address.shown
        self._ttl = address.ttl
        self._server = Valkey(address)

    @property
    def available(self) -> bool:
        return self._server.available

    @property
    def outages(self) -> int:
        return self._server.outages

    def stream(self, store: Store, key: str, start: int, length: int, *, known_size: int, tally: Tally) -> Pieces:
        """Yield a range of an immutable object, as `Store.stream` does.

        The object has at least `known_size` bytes. The last block is filled only that far, as a store refuses a range
        that runs past the end; the nearer it is to the true size, the more of that block other nodes can use.
        """
        end = start + length
        read = _Read(self._server, self._ttl, store, key, range(start, end), max(known_size, end), tally)
        if not self.available:
            yield from read.direct(read.wanted)
            return
        blocks = _blocks(start, length)
        for first in blocks[::_BATCH]:
            yield from read.batch(range(first, min(first + _BATCH, blocks.stop)))

    def load(self, store: Store, key: str, decode: Callable[[bytes], T]) -> T:
        """Return a whole object that is named by its content. `decode` must raise `Error` if the bytes are wrong."""
        if self.available:
            # Only a GET tells a missing object from a missing bucket.
            with suppress(NotFound):
                size = store.stat(key).size
                data = b"".join(self.stream(store, key, 0, size, known_size=size, tally=Tally()))
                with suppress(Error):
                    return decode(data)
                self.forget(key, 0, size)
        return decode(store.get(key))

    def forget(self, key: str, start: int, length: int) -> None:
        """Drop the blocks of a range that turned out wrong."""
        self._server.run([("DEL", block_key(key, block)) for block in _blocks(start, length)])

    def close(self) -> None:
        self._server.close()


@dataclass
class _Read:
    server: Valkey
    ttl: float
    store: Store
    key: str
    wanted: range
    known_size: int
    tally: Tally
    renewed: float = field(default_factory=time.monotonic)

    def direct(self, offsets: range) -> Pieces:
        self.tally.store_requests += 1
        with closing(self.store.stream(self.key, offsets.start, len(offsets))) as pieces:
            for piece in pieces:
                self.tally.store_bytes += len(piece)
                yield piece

    def batch(self, blocks: range) -> Iterator[bytes]:
        """Fetch our own blocks before waiting for other nodes' blocks, so that nodes never deadlock."""
        ready: dict[int, bytes] = {}
        following = blocks.start
        deadline = time.monotonic() + FILL_TIMEOUT
        while following < blocks.stop:
            missing = [block for block in range(following, blocks.stop) if block not in ready]
            ours = self._claim(missing, ready) if time.monotonic() < deadline else missing
            with closing(self._fetch(ours, ready)) as arrivals:
                for _ in arrivals:
                    while following in ready:
                        following += 1
                        yield ready.pop(following - 1)
                        deadline = time.monotonic() + FILL_TIMEOUT
            if following < blocks.stop:
                self._wait_for(following, deadline)

    def _part(self, block: int) -> range:
        """Return the offsets in a block that the read wants."""
        return range(max(self.wanted.start - block * BLOCK, 0), min(self.wanted.stop - block * BLOCK, BLOCK))

    def _claim(self, blocks: list[int], ready: dict[int, bytes]) -> list[int]:
        """Put the cached blocks in `ready`, and return those that this node is to fetch."""
        commands: list[Command] = []
        for block in blocks:
            name = block_key(self.key, block)
            # GETRANGE, unlike GET, cannot be made to send a value of any size.
            commands += [("SET", name, b"", "NX", "PX", int(LEASE * 1000))]
            commands += [("GETRANGE", name, 0, self._part(block).stop - 1)]
        replies = self.server.run(commands, len(blocks) * BLOCK)
        if replies is None:
            return blocks
        ours = []
        for block, leased, value in zip(blocks, replies[::2], replies[1::2], strict=True):
            part = self._part(block)
            if isinstance(value, bytes) and len(value) == part.stop:
                ready[block] = value[part.start :]
                self.tally.shared_bytes += len(part)
            elif leased is not None or value != b"":
                # We got the lease, or the server refuses writes, or the value is too short or of another type.
                ours.append(block)
        return ours

    def _wait_for(self, block: int, deadline: float) -> None:
        """Wait while another node holds a block's lease."""
        name = block_key(self.key, block)
        pause = 0.005
        while time.monotonic() < deadline:
            time.sleep(pause)
            if self.server.run([("EXISTS", name), ("GETRANGE", name, 0, 0)]) != [1, b""]:
                return
            pause = min(2 * pause, 0.05)

    def _fetch(self, blocks: list[int], ready: dict[int, bytes]) -> Generator[None, None, None]:
        """Read blocks from the store into the cache and `ready`, pausing before the first and after each."""
        owed = set(blocks)
        try:
            yield
            for _, numbered in itertools.groupby(enumerate(blocks), lambda pair: pair[1] - pair[0]):
                run = [block for _, block in numbered]
                with closing(self._from_store(run)) as values:
                    for block, value in zip(run, values, strict=True):
                        owed.remove(block)
                        self._publish(block, value, owed)
                        part = self._part(block)
                        ready[block] = value[part.start : part.stop]
                        yield
        finally:
            if owed:
                self.server.run([("DEL", block_key(self.key, block)) for block in owed])

    def _publish(self, block: int, value: bytes, owed: set[int]) -> None:
        commands: list[Command] = [("SET", block_key(self.key, block), value, "PX", int(self.ttl * 1000))]
        if time.monotonic() > self.renewed + LEASE / 5:
            self.renewed = time.monotonic()
            commands += [("PEXPIRE", block_key(self.key, other), int(LEASE * 1000)) for other in owed]
        self.server.run(commands, BLOCK)

    def _from_store(self, run: list[int]) -> Generator[bytes, None, None]:
        position, end = run[0] * BLOCK, min((run[-1] + 1) * BLOCK, self.known_size)
        pending = bytearray()
        with closing(self.direct(range(position, end))) as pieces:
            for piece in pieces:
                pending += piece
                while 0 < (size := min(BLOCK, end - position)) <= len(pending):
                    yield bytes(memoryview(pending)[:size])
                    del pending[:size]
                    position += size
