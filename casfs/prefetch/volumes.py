"""Fetches a pod's volume that has no profile. A pod mounts a model in order to load it, so its files start at once."""

import stat

from cache_tiers.fetch.requests import Priority
from cache_tiers.tasks import blocking
from casfs.node.image import OpenImage
from casfs.prefetch.weights import fetch_whole
from indexer.format.index import Index
from indexer.format.large_files import LARGE, content_at

# A model's configuration and tokenizer fit in this. More small files than that are a data set, of which a pod may
# read any part.
_SMALL_FILES = 64 << 20


def likely_files(index: Index, data_files: frozenset[int]) -> tuple[list[int], list[int]]:
    """Return the small and the large files that a loader is likely to read, by file id."""
    paths = (path for path, number in index.walk() if not stat.S_ISDIR(index.inode(number).mode))
    files = [(path, file_id) for path in paths if (file_id := content_at(index, path)) is not None]
    small = {file_id: size for _, file_id in files if (size := index.content(file_id).size) < LARGE}
    large = [(path, file_id) for path, file_id in files if file_id in data_files]
    # A hub's repository often has the same weights in older formats too, which loaders pass over.
    preferred = [file_id for path, file_id in large if path.endswith(b".safetensors")]
    weights = dict.fromkeys(preferred or [file_id for _, file_id in large])
    return list(small) if sum(small.values()) <= _SMALL_FILES else [], list(weights)


async def fetch_volume(image: OpenImage) -> None:
    """All of it yields to the profile of the pod's own image, which the program needs first."""
    index, disk = image.index, image.tiers.disk
    small, weights = await blocking(likely_files, index, frozenset(image.prefetch.data_files))
    chunk_ids = [
        chunk_id
        for content in map(index.content, small)
        if not disk.has(content.digest)
        for chunk_id in content.chunk_ids
    ]
    image.tiers.fetch(image.origin, sorted(set(chunk_ids)), Priority.GUESS)
    image.prefetch.add_downloads(weights)
    await fetch_whole(image, weights, Priority.GUESS)
