"""The read-through path: memory, disk, then the network. No chunk leaves here unchecked.

Fetched chunks rest on the disk as they came, and are checked each time that they are taken from there. Most of a window
is never read, so checking it on arrival would spend the start's CPU on bytes that nobody wants. A large file that is
read at length is downloaded instead: checked on arrival, and written straight into its place.
"""

import contextlib
import math
import time
from collections import deque
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence

import structlog
import tenacity
import trio

from cache_tiers.counters import Counters, TierCounters
from cache_tiers.digest import Digest, digest_of
from cache_tiers.disk.partial import Slice
from cache_tiers.disk.tier import Disk
from cache_tiers.errors import Damaged, Denied, Error, NotFound, Unavailable
from cache_tiers.fetch.downloader import Downloader
from cache_tiers.fetch.fetcher import Fetcher
from cache_tiers.fetch.ranges import Download
from cache_tiers.fetch.requests import Origin, Priority, Request
from cache_tiers.fetch.spans import Part, gather, window_rows
from cache_tiers.locations import FileContent
from cache_tiers.memory import Memory
from cache_tiers.packs import decode_chunk, pack_key
from cache_tiers.stores.base import NoStore

InFile = tuple[Digest, int]
"""A whole file that has the chunk, if it is on the disk, and the chunk's offset in it."""
Fetched = tuple[bytes, bool]
"""A chunk, and whether the shared cache had it."""

# A pack that is missing or wrong this many times running, with fresh locations, will not mend by waiting.
_LASTING = 8
_LONG_WAY = 1 << 20
_REQUEST = 7 << 20
_BACKGROUND_PATIENCE = 20

log = structlog.get_logger()


def _is_near(download: Download, positions: range) -> bool:
    """Whether none of these chunks lies far down a range, where a request of its own would bring it sooner."""
    behind = download.content.span(max(download.content.start(positions.start) - 2 * _LONG_WAY, 0), 1).start
    ranges = {download.ranges.get(position) for position in positions}
    return bool(download.file.present[behind]) or download.ranges.get(behind, download) not in ranges


class Tiers:
    def __init__(self, memory: Memory, disk: Disk, fetcher: Fetcher, counters: Counters, patience: float) -> None:
        self.memory = memory
        self.disk = disk
        self.fetcher = fetcher
        self.downloader = Downloader(fetcher.nursery, disk, fetcher, counters, self.holds, self.local)
        self.loaded = trio.Event()
        """Set once the disk tier knows what it holds."""
        self.counters = counters
        self.patience = patience
        """Seconds for which a read keeps trying."""
        self.disowned: deque[tuple[float, Digest]] = deque(maxlen=64)
        """The last chunks that were found damaged, and when."""

    def holds(self, digest: Digest) -> bool:
        disk = self.disk
        return digest in disk.chunks or digest in disk.file_chunks or disk.has(digest) or self.memory.has_stored(digest)

    def lacking(self, parts: Iterable[Part]) -> list[Part]:
        return [part for part in parts if part.digest not in self.fetcher.requests and not self.holds(part.digest)]

    def fetch(
        self, origin: Origin, rows: Iterable[int], priority: Priority, sizes: Iterable[int] = ()
    ) -> list[Request]:
        """Ask for those of the chunks that are neither here nor on their way."""
        return self.fetcher.fetch(origin, gather(self.lacking(map(origin.part, rows)), sizes), priority)

    def read_ahead(self, origin: Origin, rows: Sequence[int]) -> None:
        # Even requests, as few as will do: each costs both ends some milliseconds of CPU.
        size = sum(origin.locations.length[row] for row in rows)
        count = max(round(size / _REQUEST), 1)
        self.fetch(origin, rows, Priority.READAHEAD, [size // count + 1] * count)

    def local(self, digest: Digest, size: int) -> bytes | None:
        """Return a chunk that is on this node, counting nothing. Any thread may call this."""
        return self.memory.get(digest) or self._from_segment(digest, size) or self._from_any_file(digest, size)

    async def read_large(
        self, origin: Origin, content: FileContent, offset: int, length: int, ahead: range, sequential: bool
    ) -> Slice | None:
        """Read from a large file's download, and have that bring the bytes `ahead`. None says to read by chunks."""
        start, positions = time.monotonic(), content.span(offset, length)
        async with self.downloader.opened(origin, content) as download:
            if download is None or not positions:
                return None
            if ahead:
                self.downloader.want(download, origin, content.span(ahead.start, len(ahead)), Priority.READAHEAD)
            tier = self.counters.disk
            if not download.file.has(positions):
                if download.failures or download.no_room or not (sequential or _is_near(download, positions)):
                    return None
                if not all(download.file.present[each] or download.file.unchecked[each] for each in positions):
                    tier = self.counters.store
                with self._waiting(origin), trio.move_on_after(self.patience):
                    await self.downloader.wait(download, origin, positions)
            if not download.file.has(positions):
                return None
            length = min(length, content.size - offset)
            self._count_large(origin, download, tier, len(positions), length, time.monotonic() - start)
            self.disk.touch_partial(content.digest, offset)
            return Slice(download.file, offset, length)

    async def download(
        self,
        origin: Origin,
        contents: Sequence[FileContent],
        priority: Priority,
        advanced: Callable[[int], Awaitable[None]],
    ) -> None:
        """Bring all of these large files, in this order, as far as they fit. `advanced` is told the bytes fetched."""
        before = origin.fetched
        async with contextlib.AsyncExitStack() as stack:
            jobs = []
            for content in contents:
                if download := await stack.enter_async_context(self.downloader.opened(origin, content)):
                    jobs.append(self.downloader.want(download, origin, range(len(content.rows)), priority))
            for job in jobs:
                download, file = job.download, job.download.file
                evictions, missing = file.evictions, math.inf
                while True:
                    while job.left or download.ranges:
                        await download.changed.wait()
                        await advanced(origin.fetched - before)
                    if not 0 < file.missing < missing or download.no_room or file.evictions != evictions:
                        break
                    # A range failed. Getting one of its chunks rides out the fault, or says why that cannot be done.
                    missing = file.missing
                    await self.secure(origin, file.content.rows[file.present.find(0)])
                    download.failures = 0
                    job = self.downloader.want(download, origin, range(len(file.present)), priority)

    async def finish_download(self, origin: Origin, content: FileContent) -> None:
        """Make a partial file whole, if all that it lacks is on this node: a reader's first chunks lie in segments."""
        async with self.downloader.opened(origin, content) as download:
            if download is None:
                return
            file, chunks = download.file, origin.chunks
            lacking = (n for n, present in enumerate(file.present) if not (present or file.unchecked[n]))
            if await trio.to_thread.run_sync(all, (self.holds(chunks.digest(content.rows[n])) for n in lacking)):
                self.downloader.want(download, origin, range(len(content.rows)), Priority.WARM)

    async def secure(self, origin: Origin, row: int, window: bool = False) -> None:
        """See that a chunk is on this node, for background work, which gives up sooner than a read does."""
        with trio.move_on_after(_BACKGROUND_PATIENCE):
            await self.obtain(origin, row, window)
            return await self.fetcher.landed(origin.chunks.digest(row))
        raise Unavailable(f"the store {origin.store.url} has failed for {_BACKGROUND_PATIENCE} s: see the daemon's log")

    def _count_large(
        self, origin: Origin, download: Download, tier: TierCounters, chunks: int, size: int, seconds: float
    ) -> None:
        counters, digest = self.counters, download.content.digest
        counters.memory.misses += chunks
        if tier is counters.disk:
            tier.bytes += size
        else:
            counters.disk.misses += chunks
            counters.shared.misses += chunks
        tier.hit(seconds, count=chunks)
        if used := min(origin.unused.get(digest, 0), size):
            origin.unused[digest] -= used
            counters.prefetch_used += used
        download.read_early += size - used if download.ranges else 0

    @contextlib.contextmanager
    def _waiting(self, origin: Origin) -> Iterator[None]:
        start = time.monotonic()
        self.counters.waiting += 1
        try:
            yield
        finally:
            waited = time.monotonic() - start
            self.counters.waiting -= 1
            self.counters.waited_seconds += waited
            origin.waited += waited
            origin.note(start, "wait")

    def cached(self, origin: Origin, row: int, in_file: InFile, passing: bool = False) -> bytes | None:
        """Return a chunk that a container asks for, if that needs no waiting."""
        start = time.monotonic()
        digest, size = origin.chunks.digest(row), origin.chunks.sizes[row]
        counters = self.counters
        counters.prefetch_used += origin.unused.pop(digest, 0)
        if data := self.memory.get(digest):
            counters.memory.hit(time.monotonic() - start, size)
            return data
        counters.memory.misses += 1
        if data := self._from_file(digest, size, in_file) or self.local(digest, size):
            self.memory.put(digest, data, passing)
            counters.disk.hit(time.monotonic() - start, size)
            return data
        counters.disk.misses += 1
        return None

    async def demand(self, origin: Origin, row: int, window: bool, passing: bool = False) -> bytes:
        """Wait for a chunk that `cached` did not have. With `window`, its neighbours come in the same request."""
        start = time.monotonic()
        counters = self.counters
        try:
            with self._waiting(origin):
                data, from_shared = await self.obtain(origin, row, window)
        except Error:
            counters.shared.misses += 1
            counters.store.misses += 1
            raise
        (counters.shared if from_shared else counters.store).hit(time.monotonic() - start)
        counters.shared.misses += not from_shared
        self.memory.put(origin.chunks.digest(row), data, passing)
        return data

    async def obtain(self, origin: Origin, row: int, window: bool = False) -> Fetched:
        """Keep trying for a chunk, with back-off, until the patience is spent or its pack is clearly lost."""
        failures: list[Error] = []
        with trio.move_on_after(self.patience):
            return await self._persist(origin, row, window, failures)
        reason = failures[-1] if failures else "it did not answer"
        raise Unavailable(f"gave up on the store {origin.store.url} after {self.patience:g} s: {reason}")

    async def _persist(self, origin: Origin, row: int, window: bool, failures: list[Error]) -> Fetched:
        lasting = 0

        def spent(state: tenacity.RetryCallState) -> bool:
            return lasting >= _LASTING and self.patience < math.inf

        def passing(error: BaseException) -> bool:
            return isinstance(error, Error)

        async def attempt(again: bool) -> Fetched:
            nonlocal lasting
            try:
                return await self._attempt(origin, row, window, direct=lasting > 0)
            except Error as error:
                failures[:] = [error]
                # Credentials get renewed, and a network file system comes back, so those failures are not lasting.
                lasting += isinstance(error, Damaged | NotFound) and not isinstance(error, NoStore)
                if again and isinstance(error, Damaged | NotFound | Denied):
                    await origin.relocate()
                raise

        try:
            return await attempt(False)
        except Error:
            self.counters.retries += 1
        retrying = tenacity.AsyncRetrying(
            sleep=trio.sleep,
            retry=tenacity.retry_if_exception(passing),
            wait=tenacity.wait_random_exponential(multiplier=0.02, max=2),
            stop=spent,
            before_sleep=self._count_retry,
            reraise=True,
        )
        return await retrying(attempt, True)

    def _count_retry(self, state: tenacity.RetryCallState) -> None:
        self.counters.retries += 1

    async def _attempt(self, origin: Origin, row: int, window: bool, direct: bool) -> Fetched:
        digest, size = origin.chunks.digest(row), origin.chunks.sizes[row]
        if digest not in self.fetcher.requests:
            if data := self.local(digest, size):
                return data, False
            self._request(origin, row, window, direct)
        request = self.fetcher.requests[digest]
        try:
            stored = await self.fetcher.wait(request, digest)
        except Error as error:
            # A hot pack, or another image's store, is no reason to give up on this chunk's own pack.
            raise error if request.span.pack == origin.locations[row].pack else Unavailable(str(error)) from None
        self.counters.prefetch_used += origin.unused.pop(digest, 0)
        try:
            data = self.memory.get(digest) or decode_chunk(stored, digest, size)
        except Damaged as error:
            request.wrong = True
            await request.done.wait()
            self._disown(digest)
            raise Damaged(f"{error} in {pack_key(request.span.pack)}: run `casfs verify`") from error
        return data, request.tally.shared_bytes > 0 and not request.tally.store_requests

    def _request(self, origin: Origin, row: int, window: bool, direct: bool) -> None:
        wanted = origin.part(row)
        parts = self.lacking(map(origin.part, window_rows(origin.locations, row))) if window else []
        # A reader waits for whatever lies before its chunk in the request, so a long way there is asked for separately.
        before = [part for part in parts if part.location.offset < wanted.location.offset]
        if sum(part.location.length for part in before) < _LONG_WAY:
            before = []
        # The first span is the one with the chunk. Others lie beyond a stretch that is here already.
        self.fetcher.fetch(origin, gather([wanted, *parts[len(before) :]])[:1], Priority.DEMAND, direct)
        self.fetcher.fetch(origin, gather(before)[-1:], Priority.GUESS, direct)
        if window:
            origin.missed(row)

    def _from_file(self, digest: Digest, size: int, in_file: InFile) -> bytes | None:
        if self.disk.loaded and not self.disk.has(in_file[0]):
            return None
        data = self.disk.read(*in_file, size)
        if data is None or digest_of(data) == digest:
            return data
        log.warning("removed a damaged file from the cache", file=in_file[0].hex())
        self.counters.errors["damaged"] += 1
        self.disk.drop(in_file[0])
        return None

    def _from_any_file(self, digest: Digest, size: int) -> bytes | None:
        if place := self.disk.file_chunks.find(digest):
            return self._from_file(digest, size, place[:2])
        return self._from_file(digest, size, (digest, 0)) if self.disk.has(digest) else None

    def _from_segment(self, digest: Digest, size: int) -> bytes | None:
        stored = self.disk.read_chunk(digest)
        if stored is None and (stored := self.memory.get_stored(digest)) is None:
            return None
        try:
            return decode_chunk(stored, digest, size)
        except Damaged:
            self._disown(digest)
            return None

    def _disown(self, digest: Digest) -> None:
        self.counters.errors["damaged"] += 1
        self.disowned.append((time.monotonic(), digest))
        self.disk.chunks.drop_chunk(digest)
        self.memory.drop_stored(digest)
