"""Decides which stored packs an indexer may rely on."""

import contextlib
import threading
from collections.abc import Callable, Container, Iterable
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


class ChunkChecker:
    """No digest covers a chunk's location, so this decodes each chunk where it is said to lie. It does so only once."""

    def __init__(self) -> None:
        self._sound: set[int] = set()
        """A hash of each chunk and location that has been checked, which takes less memory than the pair."""

    def lost(self, chunks: ChunkTable, placed: dict[int, Location], read: Callable[[Digest], bytes]) -> set[int]:
        """Return those of one pack's chunks that are not in their places. `read` gives the pack, if it is needed."""
        lost, data = set[int](), None
        for chunk_id, at in placed.items():
            if (key := hash((digest := chunks.digest(chunk_id), at))) not in self._sound:
                data = memoryview(read(at.pack)) if data is None else data
                try:
                    decode_chunk(data[at.offset : at.offset + at.length], digest, chunks.sizes[chunk_id])
                    self._sound.add(key)
                except Damaged:
                    lost.add(chunk_id)
        return lost


class PackChecker:
    """A pack is usable when it exists and gc has not marked it; if `thorough`, its bytes must also match its name.

    Each pack is checked once. Any thread may call `check_soon`, but the executor's own must not wait for an answer.
    """

    def __init__(self, store: Store, pool: Executor, marked: Container[Digest], *, thorough: bool = False) -> None:
        self._store = store
        self._pool = pool
        self._chunks = ChunkChecker()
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

        def read(pack: Digest) -> bytes:
            with contextlib.suppress(NotFound, Damaged):
                return self._store.get(pack_key(pack))
            return b""

        by_pack: dict[Digest, dict[int, Location]] = {}
        for chunk_id in range(len(locations)):
            by_pack.setdefault(locations[chunk_id].pack, {})[chunk_id] = locations[chunk_id]
        # This needs a pool of its own, as the executor's threads call it too.
        with ThreadPoolExecutor(4) as pool:
            lost = set[int]().union(*pool.map(lambda placed: self._chunks.lost(chunks, placed, read), by_pack.values()))
        return [chunk_id for chunk_id in range(len(locations)) if chunk_id not in lost]

    def _measure(self, pack: Digest) -> int:
        """Return the pack's size, or 0 if it is not usable."""
        if pack in self.marked:
            return 0
        size, fault = check_pack(self._store, pack, thorough=self.thorough)
        return 0 if fault else size
