"""Compresses new chunks in parallel, lays them into packs in the order given, and uploads those in the background."""

from collections import deque
from collections.abc import Container, Iterable
from concurrent.futures import Executor, Future

from cache_tiers.digest import Buffer, Digest
from cache_tiers.packs import PACK_SIZE, Location, PackBuilder, pack_key
from cache_tiers.stores.base import Store
from indexer.ingest.encoding import Encoded, encode_batch

# With the deduplicator's look-ahead, these bound the indexer's memory.
_JOB_BYTES = 4 << 20
_COMPRESSING = 6  # This is enough to keep up with one layer's gunzip and SHA-256, however many cores there are.
_UPLOADING = 3


class PackWriter:
    """Use it from one thread. `places` gets a chunk's location when its pack is closed, before the upload ends."""

    def __init__(self, store: Store, pool: Executor, places: dict[Digest, Location], marked: Container[Digest]) -> None:
        self._store = store
        self._pool = pool
        self._places = places
        self._marked = marked
        self._pack = PackBuilder()
        self._job: list[tuple[Digest, Buffer]] = []
        self._job_bytes = 0
        self._compressing: deque[Future[Encoded]] = deque()
        self._uploading: deque[Future[None]] = deque()
        self.bytes_written = 0

    def add(self, digest: Digest, data: Buffer) -> None:
        self._job.append((digest, data))
        self._job_bytes += len(data)
        if self._job_bytes >= _JOB_BYTES:
            self.start_job()

    def start_job(self) -> None:
        """Start compressing what has been added. Until then, the blocks that it was cut from stay in memory."""
        if self._job:
            self._compressing.append(self._pool.submit(encode_batch, self._job))
            self._job, self._job_bytes = [], 0
        while self._compressing and (len(self._compressing) > _COMPRESSING or self._compressing[0].done()):
            self.add_encoded(self._compressing.popleft().result())

    def add_encoded(self, chunks: Iterable[tuple[Digest, bytes]]) -> None:
        for digest, stored in chunks:
            # Close before the limit, not after: the last few bytes would lie in one more window, and cost a request.
            if self._pack.size + len(stored) > PACK_SIZE:
                self._close_pack()
            self._pack.add(digest, stored)

    def flush(self) -> None:
        """Give every chunk added so far its location."""
        self.start_job()
        while self._compressing:
            self.add_encoded(self._compressing.popleft().result())
        if len(self._pack):
            self._close_pack()

    def wait(self, leave: int = 0) -> None:
        """Return once no more than `leave` closed packs are still on their way to the store."""
        while self._uploading and (len(self._uploading) > leave or self._uploading[0].done()):
            self._uploading.popleft().result()

    def _close_pack(self) -> None:
        self.wait(leave=_UPLOADING - 1)
        pack, data, places = self._pack.finish()
        padding = b""
        while pack in self._marked:
            # The same chunks make the same pack, which gc may be deleting right now. Padding changes its name.
            padding += b"\0"
            self._pack.add(b"", padding)
            pack, data, places = self._pack.finish()
            del places[b""]
        self._pack = PackBuilder()
        self._places.update(places)
        self.bytes_written += len(data)
        self._uploading.append(self._pool.submit(self._store.put, pack_key(pack), data))
