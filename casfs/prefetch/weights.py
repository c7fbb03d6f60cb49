"""Starts large data files before they are read, so that they arrive while the program is still starting."""

from collections.abc import Sequence

import structlog

from cache_tiers.disk.tier import KEPT_SHARE
from cache_tiers.errors import Error
from cache_tiers.fetch.requests import Priority
from cache_tiers.tasks import blocking
from casfs.node.image import OpenImage

log = structlog.get_logger()


async def fetch_whole(image: OpenImage, file_ids: Sequence[int], priority: Priority) -> None:
    """Download these files in order, up to the first that would push the others out of the cache."""
    disk, contents = image.tiers.disk, []
    room = disk.limit * KEPT_SHARE - disk.order.kept
    for content in map(image.index.content, file_ids):
        if not disk.has(content.digest):
            if (room := room - content.size) < 0:
                break
            contents.append(content)
    try:
        await image.tiers.large.download(image.origin, contents, priority)
    except Error as error:
        log.warning("large files will be fetched as they are read", image=image.name, error=str(error))
    if contents and all(disk.has(content.digest) for content in contents):
        image.timeline.mark("large files ready")


async def fetch_other_shards(image: OpenImage, file_id: int) -> None:
    """A program that opens one shard of a numbered set is about to load them all, from that one on."""
    for shards in await blocking(lambda: image.shard_sets):
        if file_id in shards and file_id not in image.prefetch.downloading:
            image.prefetch.downloading.update(shards)
            first = shards.index(file_id)
            await fetch_whole(image, shards[first:] + shards[:first], Priority.GUESS)
