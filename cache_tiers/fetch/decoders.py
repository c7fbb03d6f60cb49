"""Decodes and checks the chunks of downloads, on one thread for each core.

A download has many more connections than the node has cores. If each decoded its own chunks, they would spend more on
passing the GIL around than on decoding, and each would need buffers of its own.
"""

import functools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from cache_tiers.digest import Buffer, Digest
from cache_tiers.packs import MAX_CHUNK, decode_chunks
from cache_tiers.tasks import work_in_batches

_THREADS = min(len(os.sched_getaffinity(0)), 16)
_BATCH = 3 * MAX_CHUNK


@functools.cache
def _pool(writes: bool) -> ThreadPoolExecutor:
    """There are two. Threads that write may be held up by the disk, which is when the others are needed."""
    return ThreadPoolExecutor(_THREADS, "decoder", work_in_batches)


os.register_at_fork(after_in_child=_pool.cache_clear)  # A child has none of the threads.


class Stored(NamedTuple):
    data: memoryview
    digest: Digest
    size: int
    positions: Sequence[int]
    """Where in its file the chunk belongs."""


Sink = Callable[[dict[int, Buffer]], None]
"""Takes checked chunks by their position."""


def decode(chunks: Iterable[Stored], sink: Sink, writes: bool) -> int:
    """Give the sound chunks to `sink`, which uses the disk if it `writes`. Return how many were damaged. Blocks."""
    return _pool(writes).submit(_decode, chunks, sink).result()


def _decode(chunks: Iterable[Stored], sink: Sink) -> int:
    damaged = 0
    for batch in _batches(chunks):
        found = decode_chunks([chunk[:3] for chunk in batch])
        sound = [(chunk, data) for chunk, data in zip(batch, found, strict=True) if data is not None]
        damaged += len(batch) - len(sound)
        sink({position: data for chunk, data in sound for position in chunk.positions})
    return damaged


def _batches(chunks: Iterable[Stored]) -> Iterator[list[Stored]]:
    """What arrives in one piece can be a thousand times as large once it is decoded."""
    batch: list[Stored] = []
    size = 0
    for chunk in chunks:
        if batch and size + chunk.size > _BATCH:
            yield batch
            batch, size = [], 0
        batch.append(chunk)
        size += chunk.size
    yield batch
