"""Turns chunks that are on the node into whole files, which the kernel reads without us."""

from collections.abc import Iterable, Iterator
from typing import Protocol

from blake3 import blake3

from cache_tiers.disk.segments import chunk_list
from cache_tiers.errors import Damaged, NotFound
from cache_tiers.fetch.origin import Origin
from cache_tiers.fetch.requests import Priority
from cache_tiers.locations import FileContent
from cache_tiers.tasks import blocking
from cache_tiers.tiers import Tiers
from casfs.node.image import OpenImage
from indexer.format.index import Index


class Fetchable(Protocol):
    """The parts of an open image that it takes to fetch its files. `casfs download` has no others."""

    @property
    def name(self) -> str: ...
    @property
    def index(self) -> Index: ...
    @property
    def origin(self) -> Origin: ...
    @property
    def tiers(self) -> Tiers: ...


async def complete(image: OpenImage, file_ids: Iterable[int]) -> None:
    """Make whole those of these files whose chunks are all on the node."""
    tiers, origin = image.tiers, image.origin
    contents = [content for content in map(image.index.content, file_ids) if not tiers.disk.has(content.digest)]
    begun = [content for content in contents if tiers.downloader.has_begun(content.digest)]
    # A reader's first chunks came before the download began, and lie in segments.
    for content in begun:
        async with tiers.downloader.opened(origin, content) as download:
            local = await blocking(download.is_all_local, origin, tiers.local.holds) if download else False
            if local:
                await tiers.downloads.download(origin, [content], Priority.WARM)
    others = (content for content in contents if not tiers.downloader.has_begun(content.digest))
    await blocking(lambda: [make_whole(image, content) for content in others if tiers.holds_all(origin, content)])


def make_whole(image: Fetchable, content: FileContent) -> bool:
    """Return False if a chunk is missing or damaged, or there is no room. Blocks."""
    disk = image.tiers.disk
    if disk.has(content.digest):
        return True
    listed = chunk_list(image.index.chunks, content) if len(content.chunk_ids) > 1 else b""
    try:
        return disk.write_file(content.digest, content.size, _checked(image, content), listed)
    except NotFound:
        return False


def _checked(image: Fetchable, content: FileContent) -> Iterator[bytes]:
    chunks = image.index.chunks
    hasher = blake3()
    head = content.head
    for chunk_id in content.chunk_ids:
        digest = chunks.digest(chunk_id)
        if (data := image.tiers.local.get(digest, chunks.sizes[chunk_id])) is None:
            raise NotFound(f"chunk {digest.hex()} is not on this node")
        if digest == content.digest:
            yield data
            return
        data, head = head + data, b""
        hasher.update(data)
        yield data
    yield head
    if hasher.update(head).digest() != content.digest:
        raise Damaged(f"the chunks of file {content.digest.hex()} in {image.name} do not add up to it")
