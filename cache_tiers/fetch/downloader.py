"""Owns the downloads of single files: opens and closes them, asks for their ranges, and waits for them.

A range that fails is not asked for again. Whoever still lacks a chunk then gets it through the fetcher, with retries.
"""

import contextlib
import time
from collections.abc import AsyncIterator, Iterable

import trio

from cache_tiers.counters import Counters
from cache_tiers.digest import Digest
from cache_tiers.disk.segments import chunk_list
from cache_tiers.disk.tier import Disk
from cache_tiers.fetch.download import Download
from cache_tiers.fetch.fetcher import Fetcher
from cache_tiers.fetch.network import Network
from cache_tiers.fetch.origin import Origin
from cache_tiers.fetch.ranges import Job, Range
from cache_tiers.fetch.requests import Priority, Request, Work
from cache_tiers.fetch.spans import Span
from cache_tiers.local import LocalChunks
from cache_tiers.locations import FileContent
from cache_tiers.memory import Memory
from cache_tiers.tasks import blocking

DOWNLOAD_FROM = 4 << 20
"""A file of this size or more can be fetched as a download of its own. Smaller ones travel with their neighbours."""
_FAILURES = 8
"""After so many failed ranges running, the store is taken to be down and the file's queued work is dropped."""
_IDLE_SECONDS = 30
_TAKE_OVER_AFTER = 1.0
_GIVE_UP_AFTER = 3.0
_MOMENT = 0.03


class Downloader:
    def __init__(
        self, network: Network, fetcher: Fetcher, memory: Memory, disk: Disk, local: LocalChunks, counters: Counters
    ) -> None:
        self.nursery = network.nursery
        self.local = local
        self._network = network
        self._fetcher = fetcher
        self._memory = memory
        self._disk = disk
        self._counters = counters
        self._opening = trio.Lock()
        self._downloads: dict[Digest, Download] = {}

    def has_begun(self, digest: Digest) -> bool:
        return digest in self._downloads or digest in self._disk.partials

    def has_no_room(self, digest: Digest) -> bool:
        return digest not in self._downloads or self._downloads[digest].no_room

    @contextlib.asynccontextmanager
    async def opened(self, origin: Origin, content: FileContent) -> AsyncIterator[Download | None]:
        """Give None if the file is whole already, is not for downloading, or the cache cannot take it."""
        download = self._downloads.get(content.digest)
        if download is None or download.file.closed or download not in origin.downloads:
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

    def brought_soon(self, origin: Origin) -> int:
        """Return how many bytes the link brings in a moment too short for a reader to notice."""
        return min(int(self._network.link(origin).bandwidth.rate * _MOMENT), 16 << 20)

    def want(self, download: Download, origin: Origin, positions: range, priority: Priority) -> Job:
        self._network.link(origin).submit(job := Job(self, download, origin, positions, priority))
        return job

    async def wait(self, download: Download, origin: Origin, positions: range) -> None:
        """Put these chunks first, and return once they are here, or their ranges have failed or fallen silent."""
        began, job = time.monotonic(), None
        with download.awaiting(positions):
            while not download.has(positions):
                ranges = {download.ranges.get(position) for position in positions if not download.holds(position)}
                if job is None and None in ranges:
                    job = self.want(download, origin, positions, Priority.DEMAND)
                    continue
                pending = [each for each in ranges if each]
                silent = time.monotonic() - max([began, *(each.progressed for each in pending)])
                if not (pending or (job and job.queued)) or silent > _GIVE_UP_AFTER:
                    break
                changed = download.changed
                for each in pending:
                    self._network.link(each.origin).hurry(each)
                if await self.take_over(pending, origin):
                    job = None
                with trio.move_on_after(_TAKE_OVER_AFTER):
                    await changed.wait()

    async def take_over(self, ranges: Iterable[Request], origin: Origin) -> bool:
        """End those of the ranges that come from another store than this origin's, and have stopped bringing bytes."""
        since = time.monotonic() - _TAKE_OVER_AFTER
        stalled = {each for each in ranges if each.origin.store.url != origin.store.url and each.progressed < since}
        for each in stalled:
            await self._network.link(each.origin).cancel(each)
        return bool(stalled)

    def close_soon(self, origin: Origin) -> None:
        for download in list(origin.downloads):
            download.idle.deadline = trio.current_time()

    def is_here_soon(self, origin: Origin, digest: Digest) -> bool:
        """A file's first reads are fetched chunk by chunk, and may still be under way when its download begins."""
        request = self._fetcher.requests(origin).get(digest)
        return self.local.holds(digest) or (request is not None and request.started)

    async def await_chunk(self, origin: Origin, digest: Digest) -> None:
        if request := self._fetcher.requests(origin).get(digest):
            self._network.link(origin).hurry(request)
            await request.done.wait()

    def had_wrong_bytes(self, each: Range) -> None:
        """Blocks."""
        self._network.forget_shared(Span(each.parts))

    def ended(self, each: Range) -> None:
        download, url = each.download, each.origin.store.url
        for position in each.each_position():
            del download.ranges[position]
        download.users -= 1
        download.idle.deadline = trio.current_time() + _IDLE_SECONDS
        download.wake()
        if not each.started:
            return
        self._counters.errors["damaged"] += each.damaged
        download.failures = download.failures + 1 if each.error or each.damaged else 0

        def is_hopeless(work: Work) -> bool:
            ours = isinstance(work, Job | Range) and work.download is download
            return ours and (download.no_room or work.origin.store.url == url)

        if download.no_room or download.failures >= _FAILURES:
            self._network.call_off(is_hopeless)

    async def _open(self, origin: Origin, content: FileContent) -> Download | None:
        if content.size < DOWNLOAD_FROM or content.head:
            return None
        chunks = await blocking(chunk_list, origin.chunks, content)
        download = self._downloads.get(content.digest)
        if download is None or download.file.closed:
            if await blocking(self._would_displace_chunks, origin, content):
                return None
            if not (file := await blocking(self._disk.partials.open, content)):
                return None
            download = self._downloads[content.digest] = Download(file, chunks, self._disk, self._memory)
            self.nursery.start_soon(self._close_when_idle, download)
        # Two indexes that list different chunks for one digest cannot both be right, so they share nothing.
        if download.chunk_list != chunks:
            return None
        origin.downloads[download] = content.chunk_ids
        return download

    def _would_displace_chunks(self, origin: Origin, content: FileContent) -> bool:
        is_copy = all(self.local.is_on_disk(origin.chunks.digest(chunk_id)) for chunk_id in content.chunk_ids)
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
