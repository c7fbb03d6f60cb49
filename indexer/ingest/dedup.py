"""Sorts a stream of chunks into those that the store holds and those to be packed.

Chunks wait in batches while their hooks are looked up. So round trips overlap with reading, and a hook that is found
serves the batches before it as well as those after.
"""

import heapq
import itertools
import threading
from collections import Counter, deque
from collections.abc import Mapping, Sized
from concurrent.futures import Executor, Future
from typing import Generic, NamedTuple, Protocol, TypeVar

from cache_tiers.digest import Digest
from cache_tiers.errors import Damaged, NotFound, Unsupported
from cache_tiers.locations import Locations
from cache_tiers.packs import Location
from cache_tiers.stores.base import Store
from indexer.format.hooks import HOOK, hook_key
from indexer.format.metadata import load_index, load_locations
from indexer.repair.pack_check import PackChecker

BATCH_BYTES = 16 << 20
_BATCH_CHUNKS = 8192
_MAX_WAITING = 3
_BASE_WEIGHT = 4096
_LOOK_AHEAD = 3
"""How many batches' look-ups must have ended before the first of them is sorted."""
_FIRST_HOOKS = 4
"""How many hooks a layer's first batch gets, since a small layer has no other. Later batches get one each."""
# Bounds on memory, at about 150 bytes a chunk, and on the work of a miss. The oldest candidate makes room.
_MAX_CHUNKS = 1_000_000
_MAX_CANDIDATES = 12

_UNUSABLE = (NotFound, Damaged, Unsupported)

Data = TypeVar("Data", bound=Sized)
"""A chunk's bytes, or something of the same length that stands for them."""
Given = TypeVar("Given", bound=Sized, contravariant=True)


class Packer(Protocol[Given]):
    """Takes the chunks that the store lacks."""

    def add(self, digest: Digest, data: Given) -> None: ...
    def start_job(self) -> None: ...
    def flush(self) -> None: ...


class ChunkFinder:
    """Finds stored chunks in the few images that a name or a hook suggests.

    Any thread may call `load` and `follow`; `find` belongs to one thread.
    """

    def __init__(self, store: Store, checker: PackChecker) -> None:
        self._store = store
        self._checker = checker
        self._loading = threading.Lock()
        self._tried: set[Digest] = set()
        self._candidates: list[tuple[Digest, dict[Digest, int], Locations]] = []
        self.found: Counter[Digest] = Counter()
        """Stored bytes that each image has supplied."""

    def find(self, chunk: Digest) -> Location | None:
        for image, ids_by_digest, locations in self._candidates:
            if (chunk_id := ids_by_digest.get(chunk)) is not None and self._checker.holds(
                location := locations[chunk_id]
            ):
                self.found[image] += location.length
                return location
        return None

    def forget(self) -> None:
        self._candidates = []

    def _has(self, chunk: Digest) -> bool:
        marked = self._checker.marked
        return any(
            chunk in ids_by_digest and at[ids_by_digest[chunk]].pack not in marked
            for _, ids_by_digest, at in self._candidates
        )

    def follow(self, hook: Digest) -> None:
        if self._has(hook):
            return
        try:
            images = HOOK.decode(self._store.get(hook_key(hook)), "a hook").images
        except _UNUSABLE:
            return
        for image in images:
            self.load(image)
            if self._has(hook):
                return

    def load(self, image: Digest) -> None:
        with self._loading:
            if image in self._tried:
                return
            self._tried.add(image)
            try:
                index = load_index(self._store, image)
                locations = load_locations(self._store, index)
            except _UNUSABLE:
                return
            self._checker.check_soon(locations.packs)
            ids_by_digest = {
                index.chunks.digest(chunk_id): chunk_id
                for chunk_id in self._checker.sound_chunks(index.chunks, locations)
            }
            kept = [*self._candidates, (image, ids_by_digest, locations)][-_MAX_CANDIDATES:]
            while len(kept) > 1 and sum(len(ids_by_digest) for _, ids_by_digest, _ in kept) > _MAX_CHUNKS:
                del kept[0]
            # Replace the whole object, so that readers need no lock.
            self._candidates = kept


class _Batch(NamedTuple, Generic[Data]):
    chunks: dict[Digest, Data]
    lookups: list[Future[None]]


class Deduplicator(Generic[Data]):
    def __init__(
        self, pool: Executor, finder: ChunkFinder, writer: Packer[Data], places: dict[Digest, Location]
    ) -> None:
        self._pool = pool
        self._finder = finder
        self._writer = writer
        self._places = places
        self._taken: set[Digest] = set()
        self._waiting: deque[_Batch[Data]] = deque()
        self._open: _Batch[Data] = _Batch({}, [])
        self._open_bytes = 0
        self._hook_count = _FIRST_HOOKS
        self.hooks: list[Digest] = []
        self.bytes_new = 0

    def consider(self, image: Digest) -> None:
        """Look in this image too, from the next chunk on."""
        self._open.lookups.append(self._pool.submit(self._finder.load, image))

    def add(self, digest: Digest, data: Data) -> None:
        if digest not in self._taken and digest not in self._places:
            self._taken.add(digest)
            self._open.chunks[digest] = data
        # Repeats count too, since a chunk that waits keeps the whole block that it was cut from in memory.
        self._open_bytes += len(data)
        if self._open_bytes >= BATCH_BYTES or len(self._open.chunks) >= _BATCH_CHUNKS:
            self._close_batch()

    def end_layer(self) -> None:
        """Start the next layer on a batch of its own, so that its hooks do not depend on what lies below it."""
        self._close_batch()
        self._hook_count = _FIRST_HOOKS

    def finish(self) -> None:
        """Give every chunk its location."""
        while self._waiting:
            self._sort_batch()
        self._taken.clear()
        self._finder.forget()
        self._writer.flush()

    def _close_batch(self) -> None:
        self._open_bytes = 0
        if not self._open.chunks:
            return
        hooks = _choose_hooks(self._open.chunks, self._hook_count)
        self.hooks += hooks
        self._open.lookups.extend(self._pool.submit(self._finder.follow, hook) for hook in hooks)
        self._waiting.append(self._open)
        self._open, self._hook_count = _Batch({}, []), 1
        if len(self._waiting) > _MAX_WAITING:
            self._sort_batch()

    def _sort_batch(self) -> None:
        for batch in itertools.islice(self._waiting, _LOOK_AHEAD):
            for lookup in batch.lookups:
                lookup.result()
        for digest, data in self._waiting.popleft().chunks.items():
            if location := self._finder.find(digest):
                self._places[digest] = location
            else:
                self._writer.add(digest, data)
                self.bytes_new += len(data)
        self._writer.start_job()


def _choose_hooks(chunks: Mapping[Digest, Sized], count: int) -> list[Digest]:
    """Sample by digest, weighted by size, so that two batches which share most bytes mostly pick the same chunks."""
    return heapq.nsmallest(
        count, chunks, key=lambda chunk: int.from_bytes(chunk[:6]) / (len(chunks[chunk]) + _BASE_WEIGHT)
    )
