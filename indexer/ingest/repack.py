"""Keeps an image from being scattered thinly over old packs, as rebuild after rebuild would leave it.

A node pays one round trip for each window that it touches, however little of the image lies there. So an image may have
only a few *thin* windows; past that, the chunks of the thinnest are copied together into a new pack.
"""

import itertools
from collections.abc import Iterator
from concurrent.futures import Executor

from cache_tiers.digest import Digest
from cache_tiers.errors import Damaged, NotFound
from cache_tiers.fetch.spans import WINDOW
from cache_tiers.locations import ChunkTable, Locations
from cache_tiers.packs import pack_key
from cache_tiers.stores.base import Store
from indexer.format.metadata import load_chunks

THIN = WINDOW // 2
_ALLOWED = 3
_ALLOWED_SHARE = 20
"""One more thin window is allowed for this many well-used ones."""
_READS = 8


def windows_to_copy(locations: Locations) -> list[list[int]]:
    """Return the chunk IDs of each thin window whose chunks should move. All are in the image's own order."""
    runs = itertools.groupby(
        locations.order, lambda chunk_id: (locations.pack[chunk_id], locations.offset[chunk_id] // WINDOW)
    )
    windows = [list(chunk_ids) for _, chunk_ids in runs]
    used = [(sum(locations.length[chunk_id] for chunk_id in chunk_ids), chunk_ids) for chunk_ids in windows]
    thin = [chunk_ids for size, chunk_ids in sorted(used) if size < THIN]
    allowed = _ALLOWED + (len(windows) - len(thin)) // _ALLOWED_SHARE
    if len(thin) <= allowed:
        return []
    # Going well under the limit spares the next few builds a copy.
    return sorted(sorted(chunk_ids) for chunk_ids in thin[: len(thin) - allowed // 2])


def read_windows(
    store: Store, pool: Executor, chunks: ChunkTable, locations: Locations, windows: list[list[int]]
) -> Iterator[tuple[Digest, bytes]]:
    """Yield the windows' chunks as they are stored, each checked against its digest."""

    def read(chunk_ids: list[int]) -> dict[int, bytes]:
        try:
            return load_chunks(store, chunks, {chunk_id: locations[chunk_id] for chunk_id in chunk_ids})
        except (Damaged, NotFound) as error:
            key = pack_key(locations[chunk_ids[0]].pack)
            raise Damaged(f"{key} cannot be reused ({error}): run `casfs index` again with --repair") from error

    for first in range(0, len(windows), _READS):
        for window in pool.map(read, windows[first : first + _READS]):
            yield from zip(map(chunks.digest, window), window.values(), strict=True)
