"""Sorts a stream of chunks into those that the store holds and those to be packed.

Chunks wait in batches while their hooks are looked up. So round trips overlap with reading, and a hook that is found
serves the batches before it as well as those after.
"""

import itertools
from collections import deque
from concurrent.futures import Future
from typing import NamedTuple

from cache_tiers.digest import Buffer, Digest
from cache_tiers.packs import Location
from indexer.format.hooks import choose_hooks
from indexer.ingest.chunk_finder import Finder
from indexer.ingest.packing import PackWriter

BATCH_BYTES = 16 << 20
_BATCH_CHUNKS = 8192
_WAITING = 3
_LOOK_AHEAD = 3
"""How many batches' look-ups must have ended before the first of them is judged."""
_FIRST_HOOKS = 4
"""For a layer's first batch, which in a small layer is the only one. Later batches have one each."""


class _Batch(NamedTuple):
    chunks: dict[Digest, Buffer]
    lookups: list[Future[None]]


class Intake:
    def __init__(self, finder: Finder, writer: PackWriter, places: dict[Digest, Location]) -> None:
        self._finder = finder
        self._writer = writer
        self._places = places
        self._taken: set[Digest] = set()
        self._waiting: deque[_Batch] = deque()
        self._open = _Batch({}, [])
        self._open_bytes = 0
        self._hook_count = _FIRST_HOOKS
        self.hooks: list[Digest] = []
        self.bytes_new = 0

    def consider(self, image: Digest) -> None:
        """Look in this image too, from the next chunk on."""
        self._open.lookups.append(self._finder.consider(image))

    def add(self, digest: Digest, data: Buffer) -> None:
        if digest not in self._taken and digest not in self._places:
            self._taken.add(digest)
            self._open.chunks[digest] = data
        # Repeats count too: a chunk that is kept pins the whole block that it was cut from.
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
            self._judge_batch()
        self._taken.clear()
        self._finder.forget()
        self._writer.flush()

    def _close_batch(self) -> None:
        self._open_bytes = 0
        if not self._open.chunks:
            return
        hooks = choose_hooks(self._open.chunks, self._hook_count)
        self.hooks += hooks
        self._open.lookups.extend(map(self._finder.follow, hooks))
        self._waiting.append(self._open)
        self._open, self._hook_count = _Batch({}, []), 1
        if len(self._waiting) > _WAITING:
            self._judge_batch()

    def _judge_batch(self) -> None:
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
