"""The read-through path: memory, disk, then the network. No chunk leaves here unchecked.

It runs on the thread that answers FUSE, so whatever might wait for the disk is done in another.
"""

import functools
import math
import time
from collections.abc import Iterable, Sequence

import trio

from cache_tiers.counters import Counters
from cache_tiers.disk.tier import Disk
from cache_tiers.download_reader import DownloadReader, Found
from cache_tiers.errors import Damaged, Denied, Error, NotFound, Unavailable
from cache_tiers.fetch.downloader import DOWNLOAD_FROM, Downloader
from cache_tiers.fetch.fetcher import Fetcher, SpanRequest
from cache_tiers.fetch.network import Network
from cache_tiers.fetch.origin import Origin
from cache_tiers.fetch.readahead import Advice
from cache_tiers.fetch.requests import Priority
from cache_tiers.fetch.spans import Part, chunks_in_window, gather
from cache_tiers.local import InFile, LocalChunks
from cache_tiers.locations import FileContent
from cache_tiers.memory import Memory
from cache_tiers.packs import decode_chunk, pack_key
from cache_tiers.retry import RetryPolicy
from cache_tiers.stores.base import NoStore
from cache_tiers.tasks import blocking

Fetched = tuple[bytes, bool]
"""A chunk, and whether the shared cache had it."""

# A pack that is missing or wrong this many times running, with fresh locations, will not get better by waiting.
_MOST_BAD_ANSWERS = 8
_BACKOFF = RetryPolicy(failing=math.inf, unreachable=math.inf, first_wait=0.02, longest_wait=2)
_BACKGROUND_SECONDS = 20
_LONG_WAY = 1 << 20
_READAHEAD_REQUEST = 7 << 20


class Tiers:
    def __init__(self, memory: Memory, disk: Disk, network: Network, counters: Counters, read_timeout: float) -> None:
        self.memory = memory
        self.disk = disk
        self.network = network
        self.fetcher = Fetcher(network, memory, disk)
        self.counters = counters
        self.read_timeout = read_timeout
        """Seconds for which a read keeps trying."""
        self.loaded = trio.Event()
        """Set once the disk tier knows what it holds."""
        self.local = LocalChunks(memory, disk, counters)
        self.downloader = Downloader(network, self.fetcher, memory, disk, self.local, counters)
        self.downloads = DownloadReader(self.downloader, disk, counters, self.ensure)

    async def read(self, origin: Origin, content: FileContent, offset: int, length: int, advice: Advice) -> Found:
        """Return a file's bytes or, if it is being downloaded, where they lie."""
        ahead = advice.ahead
        if content.size >= DOWNLOAD_FROM and not self.disk.loaded:
            await self.loaded.wait()  # Part of it may be here, from before a restart.
        # With every chunk here, a download would be a second copy that could push the first out of a small cache.
        if self.downloader.has_begun(content.digest) or (advice.download and not self.holds_all(origin, content)):
            with trio.move_on_after(self.read_timeout):
                if found := await self.downloads.read(origin, content, offset, length, advice):
                    return found
            # Only when the disk has no room for the download does the memory tier carry the read-ahead.
            ahead = ahead[: self.memory.limit // 8] if self.downloader.has_no_room(content.digest) else range(0)
        positions, coming = content.span(offset, length), content.span(ahead.start, len(ahead))
        read_ahead = functools.cache(lambda: self._read_ahead(origin, content.chunk_ids[coming.start : coming.stop]))
        pieces: list[bytes | memoryview] = [content.head[offset : offset + length]]
        for position in positions:
            chunk_id, start = content.chunk_ids[position], content.start(position)
            if (data := await self.cached(origin, chunk_id, (content.digest, start), advice.streaming)) is None:
                if not advice.window:
                    self.fetch(origin, content.chunk_ids[position : positions.stop], Priority.DEMAND)
                read_ahead()
                data = await self.demand(origin, chunk_id, advice.window, advice.streaming)
            pieces.append(memoryview(data)[max(offset - start, 0) : offset + length - start])
        if coming:
            read_ahead()
        return b"".join(pieces)

    async def cached(self, origin: Origin, chunk_id: int, in_file: InFile, streaming: bool = False) -> bytes | None:
        """Return a chunk that a container asks for, if it is on this node."""
        start, counters = time.monotonic(), self.counters
        digest, size = origin.chunks.digest(chunk_id), origin.chunks.sizes[chunk_id]
        counters.prefetch_used += origin.unused.pop(digest, 0)
        if data := self.memory.get(digest):
            counters.memory.hit(time.monotonic() - start, size)
            return data
        counters.memory.misses += 1
        if self.local.may_hold(digest, in_file):
            data = self.local.peek(digest, size, in_file) or await blocking(self.local.get, digest, size, in_file)
        if data:
            self.memory.put(digest, data, streaming)
            counters.disk.hit(time.monotonic() - start, size)
        else:
            counters.disk.misses += 1
        return data

    async def demand(self, origin: Origin, chunk_id: int, window: bool, streaming: bool = False) -> bytes:
        """Wait for a chunk that `cached` did not have. With `window`, its neighbours come in the same request."""
        start, counters = time.monotonic(), self.counters
        try:
            with origin.timeline.waiting(counters):
                data, from_shared = await self._obtain(origin, chunk_id, window, self.read_timeout)
        except Error:
            counters.shared.misses += 1
            counters.store.misses += 1
            raise
        (counters.shared if from_shared else counters.store).hit(time.monotonic() - start)
        counters.shared.misses += not from_shared
        self.memory.put(origin.chunks.digest(chunk_id), data, streaming)
        return data

    async def ensure(self, origin: Origin, chunk_id: int, window: bool = False) -> None:
        """See that a chunk is on this node, for background work, which gives up sooner than a read does."""
        await self._obtain(origin, chunk_id, window, min(self.read_timeout, _BACKGROUND_SECONDS))
        await self.fetcher.landed(origin, origin.chunks.digest(chunk_id))

    async def peek(self, origin: Origin, chunk_id: int) -> bytes:
        """Return a chunk for background work, which is no container's read."""
        return (await self._obtain(origin, chunk_id, False, min(self.read_timeout, _BACKGROUND_SECONDS)))[0]

    def call_off(self, origin: Origin) -> None:
        """An image is no longer mounted: forget its prefetches that have not started, and close its downloads."""
        self.network.call_off_prefetch(origin)
        self.downloader.close_soon(origin)

    def holds_all(self, origin: Origin, content: FileContent) -> bool:
        return all(map(self.local.holds, map(origin.chunks.digest, content.chunk_ids)))

    def lacking(self, origin: Origin, parts: Iterable[Part]) -> list[Part]:
        coming = self.fetcher.requests(origin)
        return [part for part in parts if not (part.digest in coming or self.local.holds(part.digest))]

    def fetch(
        self, origin: Origin, chunk_ids: Iterable[int], priority: Priority, sizes: Iterable[int] = ()
    ) -> list[SpanRequest]:
        """Ask for those of the chunks that are neither here nor on their way."""
        return self.fetcher.fetch(origin, gather(self.lacking(origin, map(origin.part, chunk_ids)), sizes), priority)

    def _read_ahead(self, origin: Origin, chunk_ids: Sequence[int]) -> None:
        # Make as few requests as possible, of equal size: each costs both ends some milliseconds of CPU.
        size = sum(origin.locations.length[chunk_id] for chunk_id in chunk_ids)
        count = max(round(size / _READAHEAD_REQUEST), 1)
        self.fetch(origin, chunk_ids, Priority.READAHEAD, [size // count + 1] * count)

    async def _obtain(self, origin: Origin, chunk_id: int, window: bool, seconds: float) -> Fetched:
        """Keep trying for a chunk, with back-off, for this long or until its pack is clearly lost."""
        failure: Error | None = None
        bad_answers = 0
        pauses = _BACKOFF.pauses()
        with trio.move_on_after(seconds):
            while True:
                try:
                    return await self._attempt(origin, chunk_id, window, direct=bad_answers > 0)
                except Error as error:
                    # A denial or an absent store does not count: credentials get renewed, and shares come back.
                    bad_answers += isinstance(error, Damaged | NotFound) and not isinstance(error, NoStore)
                    if bad_answers >= _MOST_BAD_ANSWERS and seconds < math.inf:
                        raise
                    if failure and isinstance(error, Damaged | NotFound | Denied):
                        await origin.relocate()
                    self.counters.retries += 1
                    pause, failure = next(pauses) if failure else 0, error
                await trio.sleep(pause)
        raise Unavailable(
            f"gave up on the store {origin.store.url} after {seconds:g} s: {failure or 'it did not answer'}"
        )

    async def _attempt(self, origin: Origin, chunk_id: int, window: bool, direct: bool) -> Fetched:
        digest, size = origin.chunks.digest(chunk_id), origin.chunks.sizes[chunk_id]
        if self.local.holds(digest) and (data := await blocking(self.local.get, digest, size)):
            return data, False
        request = self.fetcher.requests(origin).get(digest) or self._request(origin, chunk_id, window, direct)
        try:
            stored = await self.fetcher.wait(request, digest)
        except Error as error:
            # A failure of a hot pack, or of another image's pack, is no reason to give up on this chunk's own pack.
            raise error if request.span.pack == origin.locations[chunk_id].pack else Unavailable(str(error)) from None
        self.counters.prefetch_used += origin.unused.pop(digest, 0)
        try:
            return self.memory.get(digest) or decode_chunk(stored, digest, size), request.from_shared
        except Damaged as error:
            request.wrong = True
            await request.done.wait()
            await blocking(self.local.drop, digest)
            raise Damaged(f"{error} in {pack_key(request.span.pack)}: run `casfs verify`") from error

    def _request(self, origin: Origin, chunk_id: int, window: bool, direct: bool) -> SpanRequest:
        wanted = origin.part(chunk_id)
        parts = self.lacking(origin, map(origin.part, chunks_in_window(origin.locations, chunk_id))) if window else []
        # A reader waits for all that precedes its chunk in a request, so a distant chunk gets a request of its own.
        before = [part for part in parts if part.location.offset < wanted.location.offset]
        if sum(part.location.length for part in before) < _LONG_WAY:
            before = []
        # The first span is the one with the chunk. Others lie beyond a stretch that is here already.
        [request] = self.fetcher.fetch(origin, gather([wanted, *parts[len(before) :]])[:1], Priority.DEMAND, direct)
        self.fetcher.fetch(origin, gather(before)[-1:], Priority.GUESS, direct)
        return request
