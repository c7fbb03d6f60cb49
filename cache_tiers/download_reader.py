"""Reads a file while it is being downloaded, and waits for whole downloads to finish."""

import contextlib
import functools
import math
import time
from collections.abc import Awaitable, Callable, Sequence

import trio

from cache_tiers.counters import Counters
from cache_tiers.disk.partial import Slice
from cache_tiers.disk.tier import Disk
from cache_tiers.fetch.download import Download
from cache_tiers.fetch.downloader import Downloader
from cache_tiers.fetch.origin import Origin
from cache_tiers.fetch.ranges import Job
from cache_tiers.fetch.readahead import Advice
from cache_tiers.fetch.requests import Priority
from cache_tiers.locations import FileContent
from cache_tiers.tasks import blocking

Found = bytes | bytearray | Slice | list[memoryview]
"""A file's bytes, or where they lie in its download, or the pieces of them that are in memory."""

_FAR = 2 << 20
_TAKEOVERS = 3
"""This is small, or two slow stores could take a file's ranges from each other for ever."""


def _is_near(download: Download, positions: range) -> bool:
    """Whether all these chunks are near the front of their ranges, so that a separate request would be no faster."""
    behind = download.content.span(max(download.content.start(positions.start) - _FAR, 0), 1).start
    earlier = download.ranges.get(behind)
    return download.holds(behind) or not earlier or earlier not in map(download.ranges.get, positions)


async def _gather(download: Download, positions: range, offset: int, length: int) -> list[memoryview] | None:
    """Return a read of which some chunks wait in memory, or None if one of the others has been evicted."""
    content, pieces = download.content, []
    for position in positions:
        if (piece := download.unwritten.read(position, offset, length)) is None:
            start, end = max(content.start(position), offset), min(content.ends[position], offset + length)
            if (data := await Slice(download.file, start, end - start).read()) is None:
                return None
            piece = memoryview(data)
        pieces.append(piece)
    return pieces


class DownloadReader:
    def __init__(
        self, downloader: Downloader, disk: Disk, counters: Counters, ensure: Callable[[Origin, int], Awaitable[None]]
    ) -> None:
        """`ensure` brings one chunk to this node, with retries."""
        self._downloader = downloader
        self._disk = disk
        self._counters = counters
        self._ensure = ensure

    async def read(
        self, origin: Origin, content: FileContent, offset: int, length: int, advice: Advice
    ) -> Found | None:
        """Have the download fetch these bytes and those ahead. Return None if the caller must read chunk by chunk."""
        start, positions, ahead = time.monotonic(), content.span(offset, length), advice.ahead
        async with self._downloader.opened(origin, content) as download:
            if download is None or not positions:
                return None
            if ahead:
                self._downloader.want(download, origin, content.span(ahead.start, len(ahead)), Priority.READAHEAD)
            if advice.streaming:
                download.note_stream(self._downloader.nursery)
            file, missed = download.file, False
            if any(file.unchecked[positions.start : positions.stop]):
                # This bypasses the queue of requests, which a store that is down may have filled.
                await blocking(download.confirm, origin, positions)
            if not download.has(positions):
                if download.failures or download.no_room or not (advice.sequential or _is_near(download, positions)):
                    return None
                missed = True
                # A reader that keeps up would otherwise be woken for every piece that arrives. Chunks that pass the
                # disk are dropped once read, so there no read may wait for those of the next.
                waits_ahead = advice.streaming and not download.passes_the_disk()
                more = self._downloader.brought_soon(origin) if waits_ahead else 0
                with origin.timeline.waiting(self._counters):
                    await self._downloader.wait(download, origin, content.span(offset, length + more))
            if not download.has(positions):
                return None
            length = min(length, content.size - offset)
            in_file = file.has(positions)
            found = Slice(file, offset, length) if in_file else await _gather(download, positions, offset, length)
            if found is None:
                return None
            self._count(missed, len(positions), length, time.monotonic() - start)
            if used := min(origin.unused.get(content.digest, 0), length):
                origin.unused[content.digest] -= used
                self._counters.prefetch_used += used
            download.read_early += length - used if download.ranges else 0
            self._disk.partials.touch(content.digest, offset)
            return found

    async def download(
        self,
        origin: Origin,
        contents: Sequence[FileContent],
        priority: Priority,
        advanced: Callable[[int], Awaitable[None]] = lambda fetched: trio.lowlevel.checkpoint(),
    ) -> None:
        """Bring all of these files, in this order, as far as they fit. `advanced` is told the bytes fetched."""
        before, keeps = origin.timeline.fetched, priority in (Priority.WARM, Priority.FILL)
        async with contextlib.AsyncExitStack() as stack:
            jobs = []
            for content in contents:
                if download := await stack.enter_async_context(self._downloader.opened(origin, content)):
                    if keeps:
                        stack.enter_context(download.kept_whole())
                    jobs.append(self._downloader.want(download, origin, range(len(content.chunk_ids)), priority))
            for job in jobs:
                await self._see_through(job, lambda: advanced(origin.timeline.fetched - before))

    async def _see_through(self, job: Job, advanced: Callable[[], Awaitable[None]]) -> None:
        download, origin, file = job.download, job.origin, job.download.file
        evictions, missing, takeovers = file.evictions, math.inf, _TAKEOVERS
        again = functools.partial(self._downloader.want, download, origin, range(len(file.present)), job.priority)
        while True:
            while job.queued or download.ranges or download.unwritten:
                with trio.move_on_after(1):
                    await download.changed.wait()
                if not job.queued and takeovers and await self._downloader.take_over(download.ranges.values(), origin):
                    takeovers, job = takeovers - 1, again()
                await advanced()
            given_up = download.no_room or file.evictions != evictions
            if not 0 < file.missing < missing or given_up or (any(download.unwritten.skipped) and not download.keepers):
                return
            # A range failed. Asking for one of its chunks retries until the store is back, or raises the cause.
            missing = file.missing
            await self._ensure(origin, download.chunk_ids(origin)[file.present.find(0)])
            download.failures, job = 0, again()

    def _count(self, missed: bool, chunks: int, size: int, seconds: float) -> None:
        counters = self._counters
        counters.memory.misses += chunks
        if missed:
            counters.disk.misses += chunks
            counters.shared.misses += chunks
            counters.store.hit(seconds, count=chunks)
        else:
            counters.disk.hit(seconds, size, chunks)
