"""An origin: the chunks of one image, and where they lie in one store."""

import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import trio

from cache_tiers.digest import Buffer, Digest
from cache_tiers.fetch.spans import Part
from cache_tiers.locations import ChunkTable, Locations
from cache_tiers.stores.base import Store
from cache_tiers.tasks import blocking
from cache_tiers.timeline import Timeline


class Origin:
    """A table of chunks and where to get them, with the account of what was fetched for it."""

    def __init__(
        self,
        store: Store,
        chunks: ChunkTable,
        locations: Locations,
        reload: Callable[[], Locations | None] = lambda: None,
    ) -> None:
        """`reload` asks the store for the locations again, which repair and repacking replace. It blocks."""
        self.store = store
        self.chunks = chunks
        self.locations = locations
        self.hot: Locations | None = None
        """Of the copies in hot packs."""
        self.decrypt: Callable[[Digest, Buffer], Buffer] = lambda digest, stored: stored
        """Applied to each chunk as it arrives. Only a checkpoint's are encrypted."""
        self.timeline = Timeline()
        self._reload = reload
        self._reloading = trio.Lock()
        self._reloaded = 0.0
        self.unused: dict[Digest, int] = {}
        """The stored size of what was prefetched and has not been read, by the digest of its chunk or download."""
        self.downloads: weakref.WeakKeyDictionary[Any, Sequence[int]] = weakref.WeakKeyDictionary()
        """The open downloads of its files, each with the IDs that the file's chunks have in `chunks`."""

    async def relocate(self) -> None:
        """Reload the locations, once for all the readers that are failing."""
        async with self._reloading:
            if time.monotonic() > self._reloaded + 0.2:
                if (locations := await blocking(self._reload)) and len(locations) == len(self.chunks):
                    self.locations = locations
                self._reloaded = time.monotonic()

    def part(self, chunk_id: int) -> Part:
        return Part(self.chunks.digest(chunk_id), self.locations[chunk_id])

    def known_size(self, pack: Digest) -> int:
        """Return how long a pack is at least."""
        return max(self.locations.extent(pack), self.hot.extent(pack) if self.hot else 0)
