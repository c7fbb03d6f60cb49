"""Fetches a pinned image's data again after the cache has lost it to a wipe, to damage or to a change of volume."""

import contextlib
import time
from collections.abc import Collection, Iterator

import structlog
import trio

from cache_tiers.errors import Error, NotFound
from cache_tiers.fetch.requests import Priority
from cache_tiers.tasks import blocking
from casfs.node.image import OpenImage
from casfs.node.node import Node
from casfs.node.pins import Pin
from casfs.prefetch import warming
from casfs.prefetch.profile import Plan
from indexer.format.names import parse_image

_EVERY = 2
_RETRY_SECONDS = 60
_REOPEN_SECONDS = 10
"""The pause between attempts to open a pinned image whose index the cache has lost."""

log = structlog.get_logger()


def lacking_files(image: OpenImage, chunk_ids: Collection[int] | None) -> list[int]:
    """Return the files that lack one of these chunks on the disk. None stands for all chunks. This is slow."""
    disk, index, on_disk = image.tiers.disk, image.index, image.tiers.local.is_on_disk
    wanted, lacking = range(len(index.chunks)) if chunk_ids is None else set(chunk_ids), []
    for file_id in range(index.content_count):
        if not disk.has(digest := index.content_digest(file_id)):
            content = index.content(file_id)
            absent = (
                chunk_id in wanted and not on_disk(index.chunks.digest(chunk_id)) for chunk_id in content.chunk_ids
            )
            if disk.partials.size(digest) < content.size and any(absent):
                lacking.append(file_id)
    return lacking


async def keep_pins_filled(node: Node, erofs: bool) -> None:
    """`erofs` says that this node's mounts can use an EROFS image."""
    seen: object = None
    retry, reopen = float("inf"), 0.0
    while True:
        await trio.sleep(_EVERY)
        if time.monotonic() > reopen:
            await node.pins.restore(from_disk=False)
            reopen = time.monotonic() + _REOPEN_SECONDS
        if (now := (node.disk.losses, set(map(id, node.retention.pinned)))) == seen and time.monotonic() < retry:
            continue
        seen, retry = now, float("inf")
        await node.mender.mend_all()
        for pin, image in list(_pinned(node)):
            try:
                await _refill(node, pin, image, erofs)
            except (Error, OSError) as error:
                log.warning("cannot fetch what a pinned image has lost", image=image.name, error=str(error))
                retry = time.monotonic() + _RETRY_SECONDS


def _pinned(node: Node) -> Iterator[tuple[Pin, OpenImage]]:
    for pin in node.pins.pins.values():
        # Of a checkpoint's volumes, a pin without --all brings only a part, which it does not record.
        for digest in pin.digests if pin.chunk_ids is None else pin.digests[:1]:
            if image := node.open_images.images.get((pin.store, digest)):
                yield pin, image


async def _refill_name(node: Node, pin: Pin) -> None:
    """Save again what the pin's tag last meant, without which the tag cannot be mounted in an outage."""
    if alias := node.aliases.last_seen(pin.store, pin.name):
        await node.aliases.save_if_lost(alias)
    elif parse_image(pin.name).digest is None:
        with contextlib.suppress(NotFound):
            (await node.resolver.by_name(pin.store, pin.name)).handle.release()


async def _refill(node: Node, pin: Pin, image: OpenImage, erofs: bool) -> None:
    if image not in node.retention.pinned:
        return
    with node.open_images.acquire(image):
        if lacking := await blocking(lacking_files, image, chunk_ids := pin.chunk_ids):
            log.info("fetching what a pinned image has lost", image=image.name, files=len(lacking))
            if chunk_ids is None:
                await warming.warm_all(image, Priority.WARM, _no_progress)
            else:
                await warming.warm_plan(image, Plan(chunk_ids, lacking), _no_progress)
        if erofs:
            await blocking(image.metadata.erofs_path, image.index)
    await _refill_name(node, pin)


async def _no_progress(done: int, total: int) -> None:
    await trio.lowlevel.checkpoint()
