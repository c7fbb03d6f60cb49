"""Brings large files to the disk tier in long ranges on many connections, most urgent first.

A range is tried once. Whoever still lacks a chunk after that gets it through the fetcher, which has the retries.
All state lives on the trio thread; each range blocks in a worker thread.
"""

import contextlib
import functools
import heapq
import itertools
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Callable

import trio

from cache_tiers.counters import Counters
from cache_tiers.digest import Digest
from cache_tiers.disk.segments import chunk_list
from cache_tiers.disk.tier import Disk
from cache_tiers.fetch.connections import ConnectionLimit
from cache_tiers.fetch.fetcher import SPECULATIVE, Fetcher
from cache_tiers.fetch.ranges import Download, Job, Range
from cache_tiers.fetch.requests import Origin, Priority
from cache_tiers.fetch.spans import Span
from cache_tiers.local import LocalChunks
from cache_tiers.locations import FileContent
from cache_tiers.packs import PACK_SIZE
from cache_tiers.tasks import blocking

DOWNLOAD_FROM = 4 << 20
"""Smaller files travel better in windows, with their neighbours."""
_SHORTEST, _LONGEST = 3 << 20, PACK_SIZE // 2 + (1 << 20)
_DEMAND_CONNECTIONS = 32
"""Beyond the limit, for reads that wait."""
_FAILURES = 8
"""After so many failed ranges running, the store is taken to be down and the file's queued jobs are dropped."""
_IDLE_SECONDS = 30


class _Link:
    """The work for one store, so that a store that hangs holds up no other."""

    def __init__(self) -> None:
        self.queue: list[tuple[Priority, int, Job]] = []
        self.active: set[Range] = set()
        self.limit = ConnectionLimit()
        self.received = 0
        self.piece_seconds = 0.5
        """A running mean of the time between two pieces of a range."""

    @property
    def stall_seconds(self) -> float:
        return max(1, 4 * self.piece_seconds)


class Downloader:
    def __init__(self, fetcher: Fetcher, disk: Disk, local: LocalChunks, counters: Counters) -> None:
        self._nursery = fetcher.nursery
        self._disk = disk
        self._fetcher = fetcher
        self._counters = counters
        self._local = local
        self._token = trio.lowlevel.current_trio_token()
        self._opening = trio.Lock()
        self._serial = itertools.count()
        self._links: defaultdict[str, _Link] = defaultdict(_Link)
        self._downloads: dict[Digest, Download] = {}

    @property
    def busy(self) -> bool:
        return any(link.queue or link.active for link in self._links.values())

    def has_begun(self, digest: Digest) -> bool:
        return digest in self._downloads or digest in self._disk.partials

    def has_no_room(self, digest: Digest) -> bool:
        return digest not in self._downloads or self._downloads[digest].no_room

    @contextlib.asynccontextmanager
    async def opened(self, origin: Origin, content: FileContent) -> AsyncIterator[Download | None]:
        """Give None if the file is whole already, is not for downloading, or the cache cannot take it."""
        download = self._downloads.get(content.digest)
        if download is None or download.file.discarded or download not in origin.downloads:
            with trio.CancelScope(shield=True):
                async with self._opening:
                    download = await self._open(origin, content)
        if download is None:
            yield None
            return
        download.users += 1
        try:
            yield download
        finally:
            download.users -= 1

    def want(self, download: Download, origin: Origin, positions: range, priority: Priority) -> Job:
        job, link = Job(download, origin, priority, positions.start, positions.stop), self._links[origin.store.url]
        download.users += 1
        heapq.heappush(link.queue, (priority, next(self._serial), job))
        self._dispatch(link)
        return job

    async def wait(self, download: Download, origin: Origin, positions: range) -> None:
        """Put these chunks first, and return once they are present or their ranges have failed."""
        link, awaited = self._links[origin.store.url], download.awaited
        for position in positions:
            awaited[position] = awaited.get(position, 0) + 1
        try:
            for _ in range(2):
                job = self.want(download, origin, positions, Priority.DEMAND)
                if await self._await_ranges(link, job, positions):
                    return
                self._counters.hedges += 1
        finally:
            for position in positions:
                if others := awaited.pop(position) - 1:
                    awaited[position] = others

    def take_over_stalled(self, job: Job) -> bool:
        """Ask the job's store for what ranges from other stores have stopped bringing. Return whether any had."""
        url, ranges = job.origin.store.url, set(job.download.ranges.values())
        since = time.monotonic() - self._links[url].stall_seconds
        stalled = [each for each in ranges if each.origin.store.url != url and each.progressed < since]
        for each in stalled:
            self._replace(each, job.origin, job.priority)
        return bool(stalled)

    def call_off(self, origin: Origin) -> None:
        """Forget the guesses and prefetches for an origin that have not started."""
        self._drop_jobs(lambda job: job.origin is origin and job.priority not in (Priority.DEMAND, Priority.WARM))
        for download in list(origin.downloads):
            download.idle.deadline = trio.current_time()

    async def _open(self, origin: Origin, content: FileContent) -> Download | None:
        if content.size < DOWNLOAD_FROM or content.head:
            return None
        chunks = await blocking(chunk_list, origin.chunks, content)
        download = self._downloads.get(content.digest)
        if download is None or download.file.discarded:
            if await blocking(self._would_displace_chunks, origin, content):
                return None
            if not (file := await blocking(self._disk.partials.open, content)):
                return None
            download = self._downloads[content.digest] = Download(file, chunks)
            self._nursery.start_soon(self._close_when_idle, download)
        # Two indexes that list different chunks for one digest cannot both be right, so they share nothing.
        if download.chunk_list != chunks:
            return None
        origin.downloads[download] = content.rows
        return download

    def _would_displace_chunks(self, origin: Origin, content: FileContent) -> bool:
        is_copy = all(self._local.is_on_disk(origin.chunks.digest(row)) for row in content.rows)
        return is_copy and not self._disk.partials.has_room_for_copy(content)

    async def _close_when_idle(self, download: Download) -> None:
        """An open download is read with no second check. So close it once nothing arrives, even if it is being read."""
        while True:
            with trio.CancelScope(deadline=trio.current_time() + _IDLE_SECONDS) as download.idle:
                await trio.sleep_forever()
            async with self._opening:
                if not download.users:
                    if self._downloads.get(download.content.digest) is download:
                        del self._downloads[download.content.digest]
                    return await blocking(self._disk.partials.close, download.file)

    async def _await_ranges(self, link: _Link, job: Job, positions: range) -> bool:
        """Return False if a range stalled, and was abandoned so that another can take its place."""
        download, began = job.download, time.monotonic()
        while not download.file.has(positions):
            lacking = (position for position in positions if not download.file.present[position])
            pending = {each for position in lacking if (each := download.ranges.get(position))}
            if not pending and not job.left:
                break
            slowest = min(pending, key=lambda each: each.progressed, default=None)
            deadline = (slowest.progressed if slowest else began) + link.stall_seconds
            if time.monotonic() >= deadline:
                if slowest:
                    self._replace(slowest, job.origin, slowest.priority)
                return False
            with trio.move_on_after(deadline - time.monotonic()):
                await download.changed.wait()
        return True

    def _replace(self, stalled: Range, origin: Origin, priority: Priority) -> None:
        stalled.abandoned = True
        self._end(self._links[stalled.origin.store.url], stalled)
        self.want(stalled.download, origin, _stretch(stalled), priority)

    def _drop_jobs(self, unwanted: Callable[[Job], bool]) -> None:
        for link in self._links.values():
            for _, _, job in link.queue:
                if unwanted(job):
                    job.next = job.stop
                    job.download.wake()
            self._dispatch(link)

    def _dispatch(self, link: _Link) -> None:
        while link.queue:
            job = link.queue[0][2]
            if job.left:
                if not self._has_connection(link, job.priority, job.origin.store.url):
                    break
                # Ranges shrink as the work runs out, so that every connection is busy to the end.
                work = sum(each.left for _, _, each in link.queue[:64]) + sum(each.size for each in link.active)
                size = min(max(work // link.limit.value, _SHORTEST), _LONGEST)
                for each in job.cut(size, functools.partial(self._is_here_soon, job.origin)):
                    link.active.add(each)
                    job.download.users += 1
                    self._nursery.start_soon(self._run, link, each)
            if not job.left:
                heapq.heappop(link.queue)
                job.download.users -= 1
                job.download.wake()
        link.limit.observe(time.monotonic(), link.received, backlog=bool(link.queue))

    def _is_here_soon(self, origin: Origin, digest: Digest) -> bool:
        """A file's first reads are fetched chunk by chunk, and may still be under way when its download begins."""
        request = self._fetcher.requests(origin).get(digest)
        return self._local.holds(digest) or (request is not None and request.started)

    def _has_connection(self, link: _Link, priority: Priority, url: str) -> bool:
        limit = link.limit.value
        if priority <= Priority.READAHEAD:
            # Background ranges do not count against a reader: none starts until there is room again.
            extra = _DEMAND_CONNECTIONS if priority is Priority.DEMAND else 0
            return sum(each.priority <= Priority.READAHEAD for each in link.active) < limit + extra
        return len(link.active) < (
            limit // 2 if priority is Priority.FILL or self._fetcher.has_urgent_requests(url) else limit
        )

    async def _run(self, link: _Link, each: Range) -> None:
        download, start = each.download, time.monotonic()
        try:
            for digest in () if each.parts else each.positions:
                await self._fetcher.landed(each.origin, digest)
            await blocking(self._bring, link, each)
        except Exception as error:
            self._fetcher.report(error, each.priority)
            download.failures += 1
        else:
            download.failures = download.failures + 1 if each.damaged else 0
        download.users -= 1
        self._counters.errors["damaged"] += each.damaged
        self._account(each, start)
        if download.no_room:
            self._drop_jobs(lambda job: job.download is download)
        elif download.failures >= _FAILURES:
            self._drop_jobs(lambda job: job.download is download and job.origin.store.url == each.origin.store.url)
        self._end(link, each)

    def _bring(self, link: _Link, each: Range) -> None:
        download, span = each.download, Span(each.parts)
        batches = each.receive(self._fetcher.stream(each.origin, span)) if each.parts else each.copy(self._local.get)
        counted = 0
        with contextlib.closing(batches):
            for batch in batches:
                now = time.monotonic()
                link.piece_seconds += (now - each.progressed - link.piece_seconds) / 8 if each.parts else 0
                link.received += each.received - counted
                each.progressed, counted = now, each.received
                download.no_room = not self._disk.partials.write(download.file, batch, download.chunk_list)
                if download.no_room or each.abandoned:
                    break
                if any(download.file.present[position] for position in list(download.awaited)):
                    self._token.run_sync_soon(download.wake, idempotent=True)
        if each.damaged:
            self._fetcher.forget_shared(span)

    def _end(self, link: _Link, each: Range) -> None:
        if each in link.active:
            link.active.remove(each)
            for position in each.each_position():
                del each.download.ranges[position]
            each.download.idle.deadline = trio.current_time() + _IDLE_SECONDS
            each.download.wake()
            self._dispatch(link)

    def _account(self, each: Range, start: float) -> None:
        origin, download = each.origin, each.download
        if not each.received:
            return
        origin.timeline.note(start, each.priority.name.lower(), each.received, [download.content.digest])
        if each.priority in SPECULATIVE:
            used = min(download.read_early, each.received)
            download.read_early -= used
            self._counters.prefetched += each.received
            self._counters.prefetch_used += used
            digest = download.content.digest
            origin.unused[digest] = origin.unused.get(digest, 0) + each.received - used


def _stretch(each: Range) -> range:
    return range(min(each.each_position()), max(each.each_position()) + 1)
