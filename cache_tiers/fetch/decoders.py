"""Decodes and checks the chunks of downloads, on one thread for each core.

A download has many more connections than the node has cores. If each decoded its own chunks, they would spend more on
passing the GIL around than on decoding, and each would need buffers of its own.
"""

import functools
import os
import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from cache_tiers.digest import Buffer, Digest
from cache_tiers.errors import Damaged
from cache_tiers.packs import MAX_CHUNK, decode_chunk, decode_chunk_into
from cache_tiers.tasks import work_in_batches

_THREADS = min(len(os.sched_getaffinity(0)), 16)
_SCRATCH = 4 * MAX_CHUNK


@functools.cache
def _pool(lasting: bool) -> ThreadPoolExecutor:
    """There are two. The threads that write may be held up by the disk, which is when the others are needed."""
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


class _Scratch(threading.local):
    """Reused, as fresh memory costs more than the decoding."""

    def __init__(self) -> None:
        self.memory = memoryview(bytearray(_SCRATCH))


_scratch = _Scratch()


def decode(chunks: Iterable[Stored], sink: Sink, lasting: bool) -> int:
    """Give the sound chunks to `sink`, and return how many were damaged. Blocks.

    Unless the chunks are to be `lasting`, their memory is used again as soon as `sink` returns.
    """
    return _pool(lasting).submit(_decode, chunks, sink, lasting).result()


def _decode(chunks: Iterable[Stored], sink: Sink, lasting: bool) -> int:
    checked: dict[int, Buffer] = {}
    damaged = used = 0
    for stored, digest, size, positions in chunks:
        try:
            if len(stored) == size or size > MAX_CHUNK:
                data: Buffer = decode_chunk(stored, digest, size)
            else:
                if used + size > _SCRATCH:
                    sink(checked)
                    checked, used = {}, 0
                data = memoryview(bytearray(size)) if lasting else _scratch.memory[used : used + size]
                used += size
                decode_chunk_into(stored, digest, size, data)
        except Damaged:
            damaged += 1
        else:
            checked |= dict.fromkeys(positions, data)
    sink(checked)
    return damaged
