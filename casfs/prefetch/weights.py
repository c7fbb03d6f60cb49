"""Starts large data files before they are read, so that they arrive while the program is still starting."""

import contextlib
from collections.abc import Sequence

import structlog
import trio

from cache_tiers.disk.tier import KEPT_SHARE
from cache_tiers.errors import Error
from cache_tiers.fetch.requests import Priority
from cache_tiers.locations import FileContent
from cache_tiers.tasks import blocking
from casfs.node.image import OpenImage

# A file that is opened before it is whole stays on FUSE, which takes seconds of CPU for each GB. So an open waits for
# a download that is at least this fast, in bytes a second, though never for long. On a slower link the CPU is free.
_WORTH_WAITING = 300e6
_LONGEST_WAIT = 10.0
_CHECK_EVERY = 0.3

log = structlog.get_logger()


def _fitting(image: OpenImage, file_ids: Sequence[int]) -> list[FileContent]:
    disk, contents = image.tiers.disk, []
    room = disk.limit * KEPT_SHARE - disk.order.kept
    for content in map(image.index.content, file_ids):
        if not disk.has(content.digest):
            if (room := room - content.size) < 0:
                break
            contents.append(content)
    return contents


async def fetch_whole(image: OpenImage, file_ids: Sequence[int], priority: Priority) -> None:
    """Download these files in order, up to the first that would push the others out of the cache."""
    disk, contents = image.tiers.disk, _fitting(image, file_ids)
    try:
        await image.tiers.downloads.download(image.origin, contents, priority)
    except Error as error:
        log.warning("large files will be fetched as they are read", image=image.name, error=str(error))
    if contents and all(disk.has(content.digest) for content in contents):
        image.timeline.mark("large files ready")


async def await_whole(image: OpenImage, file_id: int) -> bool:
    """Put a file's download first, and wait for as long as it looks like ending in time. Return whether it did."""
    disk, content = image.tiers.disk, image.index.content(file_id)
    seconds = min(content.size / _WORTH_WAITING, _LONGEST_WAIT)

    async def download() -> None:
        with contextlib.suppress(Error):
            await image.tiers.downloads.download(image.origin, _fitting(image, [file_id]), Priority.READAHEAD)
        nursery.cancel_scope.cancel()

    with trio.move_on_after(seconds):
        async with trio.open_nursery() as nursery:
            began, before = trio.current_time(), disk.partials.size(content.digest)
            nursery.start_soon(download)
            while True:
                await trio.sleep(_CHECK_EVERY)
                share = (trio.current_time() - began) / seconds
                if disk.partials.size(content.digest) - before < share * (content.size - before):
                    nursery.cancel_scope.cancel()
    return disk.has(content.digest)


async def fetch_other_shards(image: OpenImage, file_id: int) -> None:
    """A program that opens one shard of a numbered set is about to load them all, from that one on."""
    for shards in await blocking(lambda: image.shard_sets):
        if file_id in shards and file_id not in image.prefetch.downloading:
            image.prefetch.add_downloads(shards)
            first = shards.index(file_id)
            await fetch_whole(image, shards[first:] + shards[:first], Priority.GUESS)
