"""Compresses new chunks on every core, lays them into packs in the order given, and uploads those in the background."""

import os
from collections import deque
from collections.abc import Container, Iterable
from concurrent.futures import Executor, Future

import zstandard

from cache_tiers.digest import Buffer, Digest
from cache_tiers.packs import PACK_SIZE, Location, PackBuilder, encode_chunk, pack_key
from cache_tiers.stores.base import Store

# With the batch size and the look-ahead, these bound the indexer's memory.
_COMPRESSING = min(len(os.sched_getaffinity(0)), 6) + 1
_UPLOADING = 3

Encoded = list[tuple[Digest, bytes]]


def encode_batch(chunks: dict[Digest, Buffer]) -> Encoded:
    """As `encode_chunk` on each, in one call: taking the GIL back after every small chunk would idle the core."""
    if "multi_compress_to_buffer" not in zstandard.backend_features:  # Absent when built on the system's libzstd.
        return [(digest, encode_chunk(data)) for digest, data in chunks.items()]
    frames = zstandard.ZstdCompressor(level=3).multi_compress_to_buffer(list(chunks.values()))  # type: ignore[arg-type]
    return [
        (digest, frames[place].tobytes() if len(frames[place]) < len(data) else bytes(data))
        for place, (digest, data) in enumerate(chunks.items())
    ]


class PackWriter:
    """For one thread. `places` learns a chunk's location when its pack closes, which is before that is uploaded."""

    def __init__(self, store: Store, pool: Executor, places: dict[Digest, Location], marked: Container[Digest]) -> None:
        self._store = store
        self._pool = pool
        self._places = places
        self._marked = marked
        self._pack = PackBuilder()
        self._compressing: deque[Future[Encoded]] = deque()
        self._uploading: deque[Future[None]] = deque()
        self.written: dict[Digest, int] = {}
        """The size of each pack closed so far."""

    def add(self, chunks: dict[Digest, Buffer]) -> None:
        self._compressing.append(self._pool.submit(encode_batch, chunks))
        while self._compressing and (len(self._compressing) > _COMPRESSING or self._compressing[0].done()):
            self.add_encoded(self._compressing.popleft().result())

    def add_encoded(self, chunks: Iterable[tuple[Digest, bytes]]) -> None:
        for digest, stored in chunks:
            # Closing before the limit, not after, leaves no sliver in a window of its own.
            if self._pack.size + len(stored) > PACK_SIZE:
                self._close_pack()
            self._pack.add(digest, stored)

    def flush(self) -> None:
        """Give every chunk added so far its location."""
        while self._compressing:
            self.add_encoded(self._compressing.popleft().result())
        if len(self._pack):
            self._close_pack()

    def wait(self, leave: int = 0) -> None:
        """Return once no more than `leave` closed packs are still on their way to the store."""
        while self._uploading and (len(self._uploading) > leave or self._uploading[0].done()):
            self._uploading.popleft().result()

    def _close_pack(self) -> None:
        self.wait(leave=_UPLOADING - 1)
        pack, data, places = self._pack.finish()
        padding = b""
        while pack in self._marked:
            # The same chunks make the same pack, and gc may be deleting that name right now. Padding gives another.
            padding += b"\0"
            self._pack.add(b"", padding)
            pack, data, places = self._pack.finish()
            del places[b""]
        self._pack = PackBuilder()
        self._places.update(places)
        self.written[pack] = len(data)
        self._uploading.append(self._pool.submit(self._store.put, pack_key(pack), data))
