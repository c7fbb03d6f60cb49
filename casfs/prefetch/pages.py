"""Puts the parts of a file that a start will read into the kernel's page cache, before the container faults on them.

A file that is only partly here is read through FUSE, at a round trip to this process for every 128 KiB. In a start that
maps large libraries, those trips are most of what is left of the cost.
"""

import itertools
import mmap
import time
from collections.abc import Callable, Iterator, Sequence

from cache_tiers.locations import FileContent
from casfs.node.image import Image
from casfs.tasks import blocking

Push = Callable[[int, memoryview], None]
"""Takes an offset and bytes. It waits for pages that are being read, so the trio thread must never call it."""

_BATCH = 16


def runs(places: Sequence[int]) -> list[list[int]]:
    """Group places, given most urgent first, into runs of neighbours, most urgent first."""
    urgency = {place: rank for rank, place in enumerate(places)}
    groups = itertools.groupby(enumerate(sorted(urgency)), lambda pair: pair[1] - pair[0])
    found = [[place for _, place in group] for _, group in groups]
    return sorted(found, key=lambda run: min(map(urgency.__getitem__, run)))


async def push_pages(image: Image, row: int, places: Sequence[int], push: Push) -> None:
    overtaken = image.pushing.setdefault(row, set())
    try:
        await _push(image, image.index.content(row), places, overtaken, push)
    finally:
        image.pushing.pop(row, None)


async def _push(image: Image, content: FileContent, places: Sequence[int], overtaken: set[int], push: Push) -> None:
    tiers, chunks = image.tiers, image.index.chunks
    pager = Pager(image, content, push)
    for batch in _batches([place for run in runs(places) for place in run]):
        for place in batch:
            digest = chunks.digest(content.rows[place])
            await tiers.fetcher.landed(digest)
            tiers.counters.prefetch_used += image.origin.unused.pop(digest, 0)
        # Where a reader keeps up with the link, pushing behind it would only do its work over again.
        if len(overtaken.intersection(batch)) > len(batch) // 2:
            batch = [place for place in batch if place not in overtaken]
        try:
            await blocking(pager.push, batch)
        except OSError:  # The kernel has forgotten the file.
            return
        image.last_read = time.monotonic()


def _batches(places: list[int]) -> Iterator[list[int]]:
    return (places[start : start + _BATCH] for start in range(0, len(places), _BATCH))


class Pager:
    """The kernel takes only whole pages, so the end of each chunk is carried over to its neighbour."""

    def __init__(self, image: Image, content: FileContent, push: Push) -> None:
        self._image = image
        self._content = content
        self._push = push
        self._carried = content.head
        self._carried_to = len(content.head)

    def push(self, places: list[int]) -> None:
        content, chunks = self._content, self._image.index.chunks
        for place in places:
            row, start, end = content.rows[place], content.start(place), content.ends[place]
            if (data := self._image.tiers.local(chunks.digest(row), chunks.sizes[row])) is None:
                continue
            if start == self._carried_to:
                data, start = self._carried + data, start - len(self._carried)
            first = -(-start // mmap.PAGESIZE) * mmap.PAGESIZE
            last = end if end == content.size else end // mmap.PAGESIZE * mmap.PAGESIZE
            if first < last:
                self._push(first, memoryview(data)[first - start : last - start])
            self._carried, self._carried_to = data[max(last - start, 0) :], end
