"""One start of an image: what its containers used, in order, how each part came to be here, and what they waited for.

Mounts of an image share their pages, so containers that begin while a start is under way belong to that start. Each
chunk counts once, at its first use. The counts go on after the start has ended; the lists do not.
"""

import time
from collections import defaultdict
from collections.abc import Iterable

import trio

from cache_tiers.counters import Counters, Used
from cache_tiers.fetch.origin import Origin
from cache_tiers.locations import FileContent
from cache_tiers.timeline import Stopwatch

_MAX_USES = 200_000


class Start:
    def __init__(self, origin: Origin, counters: Counters, began: float | None = None) -> None:
        """Without `began` it has ended already, and only counts: a mount may be older than this process."""
        self.began = began or time.monotonic()
        self.mounted = self.last_use = time.monotonic()
        self.ended = trio.Event()
        self.used = Used()
        self.uses: list[tuple[int, int]] = []
        """Each is a file id and the position of a chunk in that file."""
        self.fetched_chunks: set[int] = set()
        """The chunks of `uses` that the node did not have."""
        self.opened_whole: set[int] = set()
        """Files that the kernel read by itself, so that the daemon does not know which parts were read."""
        self.waits: defaultdict[int, Stopwatch] = defaultdict(Stopwatch)
        self.waiting = Stopwatch()
        self._origin = origin
        self._totals = (self.used, origin.timeline.used, counters.used)
        self._seen = bytearray(len(origin.chunks))
        if began is None:
            self.ended.set()

    def use(self, file_id: int, content: FileContent, positions: Iterable[int], waited: float = 0) -> None:
        """A container has got these chunks, after waiting so many seconds for the network."""
        chunks, brought, listing = self._origin.chunks, self._origin.timeline.brought, not self.ended.is_set()
        downloaded, had, came = content.digest in brought, 0, 0
        for position in positions:
            if self._seen[chunk_id := content.chunk_ids[position]]:
                continue
            self._seen[chunk_id] = 1
            fetched = bool(waited) or downloaded or (bool(brought) and chunks.digest(chunk_id) in brought)
            if fetched:
                came += chunks.sizes[chunk_id]
            else:
                had += chunks.sizes[chunk_id]
            if listing and len(self.uses) < _MAX_USES:
                self.uses.append((file_id, position))
                if fetched:
                    self.fetched_chunks.add(chunk_id)
        for total in self._totals:
            total.cached += had
            total.prefetched += 0 if waited else came
            total.waited += came if waited else 0
        if listing and (had or came or waited):
            self.last_use = now = time.monotonic()
            if waited:
                self.waiting.add(now - waited, now)
                self.waits[file_id].add(now - waited, now)

    def opened(self, file_id: int, content: FileContent) -> None:
        """A container has opened a whole file of the cache."""
        if not all(map(self._seen.__getitem__, content.chunk_ids)):
            if not self.ended.is_set():
                self.opened_whole.add(file_id)
            self.use(file_id, content, range(len(content.chunk_ids)))

    def has_used(self, chunk_id: int) -> bool:
        return bool(self._seen[chunk_id])
