"""Decides which stored packs an indexer may rely on."""

import threading
from collections.abc import Container, Iterable
from concurrent.futures import Executor, Future

from blake3 import blake3

from cache_tiers.digest import Digest
from cache_tiers.errors import Damaged, NotFound
from cache_tiers.locations import Locations
from cache_tiers.packs import Location, pack_key
from cache_tiers.stores.base import Store


def read_pack(store: Store, pack: Digest) -> tuple[int, bool]:
    """Return a pack's size, and whether its bytes match its name."""
    hasher, size = blake3(), 0
    for piece in store.stream(pack_key(pack)):
        hasher.update(piece)
        size += len(piece)
    return size, hasher.digest() == pack


class Soundness:
    """A pack is sound when it exists and gc has not marked it; if `thorough`, its bytes must also match its name.

    Each pack is checked once. Any thread may call `check_soon`, but the executor's own must not wait for an answer.
    """

    def __init__(self, store: Store, pool: Executor, marked: Container[Digest], *, thorough: bool = False) -> None:
        self._store = store
        self._pool = pool
        self._thorough = thorough
        self._lock = threading.Lock()
        self._sizes: dict[Digest, Future[int]] = {}
        self.marked = marked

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

    def _measure(self, pack: Digest) -> int:
        """Return the pack's size, or 0 if it is not sound."""
        if pack in self.marked:
            return 0
        try:
            if not self._thorough:
                return self._store.stat(pack_key(pack)).size
            size, intact = read_pack(self._store, pack)
        except (NotFound, Damaged):
            return 0
        return size if intact else 0
