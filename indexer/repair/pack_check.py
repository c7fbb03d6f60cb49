"""Decides which stored packs an indexer may rely on."""

import contextlib
import itertools
import threading
from collections.abc import Container, Iterable
from concurrent.futures import Executor, Future, ThreadPoolExecutor

from blake3 import blake3

from cache_tiers.digest import Digest
from cache_tiers.errors import Damaged, NotFound
from cache_tiers.locations import ChunkTable, Locations
from cache_tiers.packs import Location, decode_chunk, pack_key
from cache_tiers.stores.base import Store


def check_pack(store: Store, pack: Digest, *, thorough: bool) -> tuple[int, str | None]:
    """Return a pack's size, and what is wrong with it, if anything. Only a `thorough` check reads its bytes."""
    hasher, size = blake3(), 0
    try:
        if not thorough:
            return store.stat(pack_key(pack)).size, None
        for piece in store.stream(pack_key(pack)):
            hasher.update(piece)
            size += len(piece)
    except (NotFound, Damaged) as error:
        return 0, "the pack is missing" if isinstance(error, NotFound) else str(error)
    return size, None if hasher.digest() == pack else "the pack does not match its digest"


class PackChecker:
    """A pack is usable when it exists and gc has not marked it; if `thorough`, its bytes must also match its name.

    Each pack is checked once. Any thread may call `check_soon`, but the executor's own must not wait for an answer.
    """

    def __init__(self, store: Store, pool: Executor, marked: Container[Digest], *, thorough: bool = False) -> None:
        self._store = store
        self._pool = pool
        self._read: set[tuple[Digest, Location]] = set()
        """Chunks that a thorough check has found in their places."""
        self._lock = threading.Lock()
        self._sizes: dict[Digest, Future[int]] = {}
        self.marked = marked
        self.thorough = thorough

    def check_soon(self, packs: Iterable[Digest]) -> None:
        with self._lock:
            for pack in packs:
                if pack not in self._sizes:
                    self._sizes[pack] = self._pool.submit(self._measure, pack)

    def holds(self, location: Location) -> bool:
        if location.pack not in self._sizes:
            self.check_soon([location.pack])
        return location.offset + location.length <= self._sizes[location.pack].result()

    def holds_all(self, locations: Locations) -> bool:
        self.check_soon(locations.packs)
        return all(self.holds(Location(pack, 0, locations.extent(pack))) for pack in locations.packs)

    def sound_chunks(self, chunks: ChunkTable, locations: Locations) -> Iterable[int]:
        """Return the chunks whose locations can be believed. No digest covers those, so a thorough check reads them."""
        if not self.thorough:
            return range(len(locations))

        def read(pack: Digest, chunk_ids: list[int]) -> list[int]:
            placed = {chunk_id: (chunks.digest(chunk_id), locations[chunk_id]) for chunk_id in chunk_ids}
            if unread := [chunk_id for chunk_id in chunk_ids if placed[chunk_id] not in self._read]:
                with contextlib.suppress(NotFound, Damaged):
                    data = self._store.get(pack_key(pack))
                    for chunk_id in unread:
                        digest, at = placed[chunk_id]
                        with contextlib.suppress(Damaged):
                            decode_chunk(data[at.offset : at.offset + at.length], digest, chunks.sizes[chunk_id])
                            self._read.add(placed[chunk_id])
            return [chunk_id for chunk_id in chunk_ids if placed[chunk_id] in self._read]

        by_pack: dict[Digest, list[int]] = {}
        for chunk_id in range(len(locations)):
            by_pack.setdefault(locations[chunk_id].pack, []).append(chunk_id)
        # A pool of its own, as the executor's threads call this too.
        with ThreadPoolExecutor(4) as pool:
            return list(itertools.chain.from_iterable(pool.map(read, by_pack, by_pack.values())))

    def _measure(self, pack: Digest) -> int:
        """Return the pack's size, or 0 if it is not usable."""
        if pack in self.marked:
            return 0
        size, fault = check_pack(self._store, pack, thorough=self.thorough)
        return 0 if fault else size
