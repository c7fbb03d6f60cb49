"""Brings an image, or its profile, to this node and checks it: `casfs warm` and `casfs mount --fill`."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from cache_tiers.disk import recovery
from cache_tiers.disk.space import footprint
from cache_tiers.disk.tier import KEPT_SHARE
from cache_tiers.errors import Error, Unavailable
from cache_tiers.fetch.downloader import DOWNLOAD_FROM
from cache_tiers.fetch.fetcher import SpanRequest
from cache_tiers.fetch.requests import Priority
from cache_tiers.locations import FileContent
from cache_tiers.tasks import Progress, blocking
from casfs.node.image import OpenImage
from casfs.prefetch import profile as prefetch
from casfs.prefetch.whole_files import Fetchable, make_whole

_BATCH = 48 << 20


class _Batch(NamedTuple):
    chunk_ids: list[int]
    ends: list[FileContent]
    """The files whose last chunk is in this batch or an earlier one."""


def stored_size(image: OpenImage) -> int:
    return sum(image.origin.locations.length)


def whole_size(image: OpenImage) -> int:
    return sum(footprint(image.index.content(file_id).size) for file_id in range(image.index.content_count))


def warmed_size(image: OpenImage) -> int:
    """Return the disk that a full image takes. Files that are not downloaded whole leave their chunks there too."""
    lengths = image.origin.locations.length
    contents = [image.index.content(file_id) for file_id in range(image.index.content_count)]
    chunk_ids = {chunk_id for content in contents if not is_downloaded(content) for chunk_id in content.chunk_ids}
    return sum(footprint(content.size) for content in contents) + sum(lengths[chunk_id] for chunk_id in chunk_ids)


def is_downloaded(content: FileContent) -> bool:
    return content.size >= DOWNLOAD_FROM and not content.head


def _stored(image: Fetchable, contents: Iterable[FileContent]) -> int:
    return sum(image.origin.locations.length[chunk_id] for content in contents for chunk_id in content.chunk_ids)


async def warm_plan(image: OpenImage, plan: prefetch.Plan, progress: Progress) -> None:
    file_ids = prefetch.large_files(image, plan)
    contents = [image.index.content(file_id) for file_id in plan.contents if file_id not in file_ids]
    downloads = [content for content in map(image.index.content, file_ids) if not image.tiers.disk.has(content.digest)]
    _check_room(image, sum(content.size for content in downloads))
    requests = prefetch.request_plan(image, plan, Priority.WARM, file_ids)
    done = _stored(image, downloads)
    total = done + sum(request.span.size for request in requests)
    await image.tiers.downloads.download(
        image.origin, downloads, Priority.WARM, lambda fetched: progress(min(fetched, done), total)
    )
    for request in requests:
        await progress(done, total)
        await request.done.wait()
        done += request.span.size
    chunk_ids = set(plan.chunk_ids)
    entire = [content for content in contents if chunk_ids.issuperset(content.chunk_ids)]
    await _settle(image, entire)
    partial = [content for content in contents if not image.tiers.disk.has(content.digest)]
    await _secure(image, [chunk_id for content in partial for chunk_id in content.chunk_ids if chunk_id in chunk_ids])
    await progress(total, total)


async def warm_all(image: OpenImage, priority: Priority, progress: Progress) -> list[str]:
    """Return warnings."""
    disk, losses = image.tiers.disk, image.tiers.disk.losses
    _check_room(image, stored_size(image))
    expanded, space = await blocking(lambda: (whole_size(image), warmed_size(image)))
    whole = expanded <= disk.limit * KEPT_SHARE and space <= disk.limit * 0.95
    await bring(image, await blocking(_lacking, image), priority, progress, whole)
    if await blocking(image.resident) < image.index.tables.size:
        if not await blocking(recovery.looks_whole, disk) or disk.losses != losses:
            raise Unavailable(f"the cache lost files while {image.name} was being fetched: try again")
        raise Error(f"{image.name} does not fit in the cache beside what is in use: {disk.how_to_grow}")
    return [] if whole else [f"{image.name} is kept compressed, as the cache is small: reads are slower than native"]


async def bring(
    image: Fetchable, contents: Sequence[FileContent], priority: Priority, progress: Progress, whole: bool = True
) -> None:
    """Fetch and check these files, given in the order of their chunks. Unless `whole`, they are kept as chunks."""
    downloads = [content for content in contents if whole and is_downloaded(content)]
    batches = await blocking(lambda: list(_batches(image, (c for c in contents if not (whole and is_downloaded(c))))))
    lengths = image.origin.locations.length
    done, total = await blocking(lambda: (_stored(image, downloads), _stored(image, contents)))
    await progress(0, total)
    await image.tiers.downloads.download(
        image.origin, downloads, priority, lambda fetched: progress(min(fetched, done), total)
    )
    requests: list[list[SpanRequest]] = []
    for position, batch in enumerate(batches):
        await progress(done, total)
        # The link works two batches ahead of the disk.
        requests += [
            image.tiers.fetch(image.origin, ahead.chunk_ids, priority)
            for ahead in batches[len(requests) : position + 3]
        ]
        for request in requests[position]:
            await request.done.wait()
        if failed := [part for request in requests[position] if request.error for part in request.span.parts]:
            digests = {part.digest for part in failed}
            await _secure(
                image, [chunk_id for chunk_id in batch.chunk_ids if image.index.chunks.digest(chunk_id) in digests]
            )
        requests[position].clear()
        await (_settle(image, batch.ends) if whole else _secure(image, batch.chunk_ids))
        done += sum(lengths[chunk_id] for chunk_id in batch.chunk_ids)
    await progress(total, total)


def _check_room(image: OpenImage, size: int) -> None:
    if size > (disk := image.tiers.disk).limit * KEPT_SHARE:
        raise Error(f"{image.name} needs {size / KEPT_SHARE / 1e6:,.0f} MB of cache: {disk.how_to_grow}")


def _lacking(image: OpenImage) -> list[FileContent]:
    contents = (image.index.content(file_id) for file_id in range(image.index.content_count))
    lacking = [content for content in contents if not image.tiers.disk.has(content.digest)]
    # Chunks are numbered in path order, which is how they lie in packs.
    return sorted(lacking, key=lambda content: max(content.chunk_ids, default=0))


def _batches(image: Fetchable, contents: Iterable[FileContent]) -> Iterator[_Batch]:
    batch, size = _Batch([], []), 0
    for content in contents:
        for chunk_id in content.chunk_ids:
            if size >= _BATCH:
                yield batch
                batch, size = _Batch([], []), 0
            batch.chunk_ids.append(chunk_id)
            size += image.origin.locations.length[chunk_id]
        batch.ends.append(content)
    yield batch


async def _settle(image: Fetchable, contents: list[FileContent]) -> None:
    failed = await blocking(lambda: [content for content in contents if not make_whole(image, content)])
    for content in failed:
        await _secure(image, content.chunk_ids)
        await blocking(make_whole, image, content)


async def _secure(image: Fetchable, chunk_ids: Sequence[int]) -> None:
    """See that the chunks are here and sound."""
    tiers, chunks = image.tiers, image.index.chunks
    bad = await blocking(
        lambda: [
            chunk_id for chunk_id in chunk_ids if not tiers.local.get(chunks.digest(chunk_id), chunks.sizes[chunk_id])
        ]
    )
    for chunk_id in bad:
        await tiers.ensure(image.origin, chunk_id, window=True)
