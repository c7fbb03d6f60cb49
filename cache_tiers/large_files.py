"""Reading a large file from its download, and seeing downloads through to the end."""

import contextlib
import math
import time
from collections.abc import Awaitable, Callable, Sequence

import trio

from cache_tiers.counters import Counters
from cache_tiers.disk.partial import Slice
from cache_tiers.disk.tier import Disk
from cache_tiers.fetch.downloader import Downloader
from cache_tiers.fetch.ranges import Download
from cache_tiers.fetch.readahead import Advice
from cache_tiers.fetch.requests import Origin, Priority
from cache_tiers.locations import FileContent

_FAR = 2 << 20
_TAKEOVERS = 3
"""Few, or two slow stores could take a file's ranges from each other for ever."""


def _is_near(download: Download, positions: range) -> bool:
    """Whether none of these chunks lies far down a range, where a request of its own would bring it sooner."""
    behind = download.content.span(max(download.content.start(positions.start) - _FAR, 0), 1).start
    earlier = download.ranges.get(behind)
    return bool(download.file.present[behind]) or not earlier or earlier not in map(download.ranges.get, positions)


class LargeFiles:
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
    ) -> Slice | None:
        """Have the download bring these bytes and those ahead. None says to read chunk by chunk instead."""
        start, positions, ahead = time.monotonic(), content.span(offset, length), advice.ahead
        async with self._downloader.opened(origin, content) as download:
            if download is None or not positions:
                return None
            if ahead:
                self._downloader.want(download, origin, content.span(ahead.start, len(ahead)), Priority.READAHEAD)
            file, missed = download.file, False
            if not file.has(positions):
                if download.failures or download.no_room or not (advice.sequential or _is_near(download, positions)):
                    return None
                missed = not all(file.present[each] or file.unchecked[each] for each in positions)
                with origin.timeline.waiting(self._counters):
                    await self._downloader.wait(download, origin, positions)
            if not file.has(positions):
                return None
            length = min(length, content.size - offset)
            self._count(missed, len(positions), length, time.monotonic() - start)
            if used := min(origin.unused.get(content.digest, 0), length):
                origin.unused[content.digest] -= used
                self._counters.prefetch_used += used
            download.read_early += length - used if download.ranges else 0
            self._disk.partials.touch(content.digest, offset)
            return Slice(file, offset, length)

    async def download(
        self,
        origin: Origin,
        contents: Sequence[FileContent],
        priority: Priority,
        advanced: Callable[[int], Awaitable[None]] = lambda fetched: trio.lowlevel.checkpoint(),
    ) -> None:
        """Bring all of these files, in this order, as far as they fit. `advanced` is told the bytes fetched."""
        before, want = origin.timeline.fetched, self._downloader.want
        async with contextlib.AsyncExitStack() as stack:
            jobs = []
            for content in contents:
                if download := await stack.enter_async_context(self._downloader.opened(origin, content)):
                    jobs.append(want(download, origin, range(len(content.rows)), priority))
            for job in jobs:
                download, file = job.download, job.download.file
                evictions, missing, takeovers = file.evictions, math.inf, _TAKEOVERS
                while True:
                    while job.left or download.ranges:
                        with trio.move_on_after(1):
                            await download.changed.wait()
                        if not job.left and takeovers:
                            takeovers -= self._downloader.take_over_stalled(job)
                        await advanced(origin.timeline.fetched - before)
                    if not 0 < file.missing < missing or download.no_room or file.evictions != evictions:
                        break
                    # A range failed. Getting one of its chunks rides out the fault, or says why that cannot be done.
                    missing = file.missing
                    await self._ensure(origin, download.rows(origin)[file.present.find(0)])
                    download.failures = 0
                    job = want(download, origin, range(len(file.present)), priority)

    def _count(self, missed: bool, chunks: int, size: int, seconds: float) -> None:
        counters = self._counters
        counters.memory.misses += chunks
        if missed:
            counters.disk.misses += chunks
            counters.shared.misses += chunks
            counters.store.hit(seconds, count=chunks)
        else:
            counters.disk.hit(seconds, size, chunks)
