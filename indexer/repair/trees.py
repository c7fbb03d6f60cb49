"""Compares the files of two images, whatever their configs."""

import contextlib
import stat

from msgspec.structs import replace

from cache_tiers.digest import Digest
from cache_tiers.errors import Damaged, NotFound
from cache_tiers.stores.base import Store
from indexer.build.image import build_prefix
from indexer.format import chains
from indexer.format.index import Index
from indexer.format.metadata import load_index


def same_tree(one: Index, other: Index) -> bool:
    return replace(one.tables, config=b"", platform="") == replace(other.tables, config=b"", platform="")


def differing_paths(one: Index, other: Index) -> list[bytes]:
    first, second = _by_path(one), _by_path(other)
    return sorted(path for path in first.keys() | second.keys() if first.get(path) != second.get(path))


def _by_path(index: Index) -> dict[bytes, object]:
    def describe(number: int) -> object:
        inode = index.inode(number)
        data: object = None
        if (file_id := index.content_of(inode)) is not None:
            content = index.content(file_id)
            data = content.digest, content.head, [index.chunks.digest(chunk_id) for chunk_id in content.chunk_ids]
        elif stat.S_ISLNK(inode.mode):
            data = index.target(inode)
        elif not stat.S_ISDIR(inode.mode):
            data = inode.first, inode.second
        return inode.mode, inode.uid, inode.gid, inode.mtime, inode.size, index.xattrs(inode), data

    return {path: describe(number) for path, number in index.walk()}


def sound_image(store: Store, diff_ids: list[str]) -> tuple[Digest | None, int]:
    """Return the image that the store gives for these layers, and its reader, if the layers' records make that tree."""
    with contextlib.suppress(NotFound, Damaged):
        if (chain := chains.lookup(store, chains.chain_ids(diff_ids)[-1])) and chain.image:
            built = build_prefix(store, chain)
            if same_tree(load_index(store, chain.image), Index.decode(built.index_data, built.digest)):
                return chain.image, chain.reader
    return None, 1
