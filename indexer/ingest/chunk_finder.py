"""Finds chunks that a store already holds, in the few images that a name or a hook suggests."""

import threading
from collections import Counter
from concurrent.futures import Executor, Future

from cache_tiers.digest import Digest
from cache_tiers.errors import Damaged, NotFound, Unsupported
from cache_tiers.locations import Locations
from cache_tiers.packs import Location
from cache_tiers.stores.base import Store
from indexer.format.hooks import HOOK, hook_key
from indexer.format.metadata import load_index, load_locations
from indexer.repair.pack_check import Soundness

# Bounds on memory, at about 150 bytes a chunk, and on the work of a miss. The oldest candidate makes room.
_MAX_CHUNKS = 1_000_000
_MAX_CANDIDATES = 12

_UNUSABLE = (NotFound, Damaged, Unsupported)


class Finder:
    """Candidates load in the executor's threads; `find` belongs to one other thread."""

    def __init__(self, store: Store, pool: Executor, soundness: Soundness) -> None:
        self._store = store
        self._pool = pool
        self._soundness = soundness
        self._loading = threading.Lock()
        self._tried: set[Digest] = set()
        self._candidates: list[tuple[Digest, dict[Digest, int], Locations]] = []
        self.found: Counter[Digest] = Counter()
        """Stored bytes that each image has supplied."""

    def consider(self, image: Digest) -> Future[None]:
        return self._pool.submit(self._load, image)

    def follow(self, hook: Digest) -> Future[None]:
        return self._pool.submit(self._follow, hook)

    def find(self, chunk: Digest) -> Location | None:
        for image, rows, locations in self._candidates:
            if (row := rows.get(chunk)) is not None and self._soundness.holds(location := locations[row]):
                self.found[image] += location.length
                return location
        return None

    def forget(self) -> None:
        self._candidates = []

    def _knows(self, chunk: Digest) -> bool:
        marked = self._soundness.marked
        return any(chunk in rows and at[rows[chunk]].pack not in marked for _, rows, at in self._candidates)

    def _follow(self, hook: Digest) -> None:
        if self._knows(hook):
            return
        try:
            images = HOOK.decode(self._store.get(hook_key(hook)), "a hook").images
        except _UNUSABLE:
            return
        for image in images:
            self._load(image)
            if self._knows(hook):
                return

    def _load(self, image: Digest) -> None:
        with self._loading:
            if image in self._tried:
                return
            self._tried.add(image)
            try:
                index = load_index(self._store, image)
                locations = load_locations(self._store, index)
            except _UNUSABLE:
                return
            self._soundness.check_soon(locations.packs)
            rows = {index.chunks.digest(row): row for row in range(len(locations))}
            kept = [*self._candidates, (image, rows, locations)][-_MAX_CANDIDATES:]
            while len(kept) > 1 and sum(len(rows) for _, rows, _ in kept) > _MAX_CHUNKS:
                del kept[0]
            # Replaced whole, so that readers need no lock.
            self._candidates = kept
