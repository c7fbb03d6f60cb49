"""Turns chunks that are on the node into whole files, which the kernel reads without us. All of it blocks."""

from collections.abc import Iterator

from blake3 import blake3

from cache_tiers.disk.segments import chunk_list
from cache_tiers.errors import Damaged, NotFound
from cache_tiers.locations import FileContent
from casfs.node.image import Image


def make_whole(image: Image, content: FileContent) -> bool:
    """Return False if a chunk is missing or damaged, or there is no room."""
    disk = image.tiers.disk
    if disk.has(content.digest):
        return True
    listed = chunk_list(image.index.chunks, content) if len(content.rows) > 1 else b""
    try:
        return disk.write_file(content.digest, content.size, _checked(image, content), listed)
    except NotFound:
        return False


def _checked(image: Image, content: FileContent) -> Iterator[bytes]:
    chunks = image.index.chunks
    hasher = blake3()
    head = content.head
    for row in content.rows:
        digest = chunks.digest(row)
        if (data := image.tiers.local(digest, chunks.sizes[row])) is None:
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
