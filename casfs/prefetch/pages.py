"""Puts the parts of a file that a start will read into the kernel's page cache, before the container faults on them.

A file that is only partly here is read through FUSE, at a round trip to this process for every 128 KiB. In a start that
maps large libraries, those trips are most of what is left of the cost.
"""

import itertools
import mmap
import time
from collections.abc import Callable, Iterator, Sequence, Set

from cache_tiers.locations import FileContent
from cache_tiers.tasks import blocking
from casfs.node.image import OpenImage

Push = Callable[[int, memoryview], None]
"""Takes an offset and bytes. It waits for pages that are being read, so the trio thread must never call it."""

_BATCH = 16


def runs(positions: Sequence[int]) -> list[list[int]]:
    """Group positions, given most urgent first, into runs of neighbours, most urgent first."""
    urgency = {position: rank for rank, position in enumerate(positions)}
    groups = itertools.groupby(enumerate(sorted(urgency)), lambda pair: pair[1] - pair[0])
    found = [[position for _, position in group] for _, group in groups]
    return sorted(found, key=lambda run: min(map(urgency.__getitem__, run)))


async def push_pages(image: OpenImage, file_id: int, positions: Sequence[int], push: Push) -> None:
    with image.prefetch.pages.pushing(file_id) as overtaken:
        await _push(image, file_id, positions, overtaken, push)


async def _push(image: OpenImage, file_id: int, positions: Sequence[int], overtaken: Set[int], push: Push) -> None:
    tiers, chunks, content = image.tiers, image.index.chunks, image.index.content(file_id)
    pager = Pager(image, content, push)
    for batch in _batches([position for run in runs(positions) for position in run]):
        for position in batch:
            digest = chunks.digest(content.chunk_ids[position])
            await tiers.fetcher.landed(image.origin, digest)
            tiers.counters.prefetch_used += image.origin.unused.pop(digest, 0)
        # Reads of these pages will not be seen, so they count as used now.
        image.files.start.use(file_id, content, (position for position in batch if position not in overtaken))
        # Where a reader keeps up with the link, pushing behind it would only do its work over again.
        if sum(position in overtaken for position in batch) > len(batch) // 2:
            batch = [position for position in batch if position not in overtaken]
        try:
            await blocking(pager.push, batch)
        except OSError:  # The kernel has forgotten the file.
            return
        image.files.last_read = time.monotonic()


def _batches(positions: list[int]) -> Iterator[list[int]]:
    return (positions[start : start + _BATCH] for start in range(0, len(positions), _BATCH))


class Pager:
    """The kernel takes only whole pages, so the end of each chunk is carried over to its neighbour."""

    def __init__(self, image: OpenImage, content: FileContent, push: Push) -> None:
        self._image = image
        self._content = content
        self._push = push
        self._carried = content.head
        self._carried_to = len(content.head)

    def push(self, positions: list[int]) -> None:
        content, chunks = self._content, self._image.index.chunks
        for position in positions:
            chunk_id, start, end = content.chunk_ids[position], content.start(position), content.ends[position]
            if (data := self._image.tiers.local.get(chunks.digest(chunk_id), chunks.sizes[chunk_id])) is None:
                continue
            if start == self._carried_to:
                data, start = self._carried + data, start - len(self._carried)
            first = -(-start // mmap.PAGESIZE) * mmap.PAGESIZE
            last = end if end == content.size else end // mmap.PAGESIZE * mmap.PAGESIZE
            if first < last:
                self._push(first, memoryview(data)[first - start : last - start])
            self._carried, self._carried_to = data[max(last - start, 0) :], end
