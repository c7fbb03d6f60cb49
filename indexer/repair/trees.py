"""Compares the files of two images, whatever their configs."""

import contextlib

from msgspec.structs import replace

from cache_tiers.digest import Digest
from cache_tiers.errors import Damaged, NotFound
from cache_tiers.stores.base import Store
from indexer.build.image import build_prefix
from indexer.diff import changes
from indexer.format import chains
from indexer.format.index import Index
from indexer.format.metadata import load_index


def same_tree(one: Index, other: Index) -> bool:
    return replace(one.tables, config=b"", platform="") == replace(other.tables, config=b"", platform="")


def differing_paths(one: Index, other: Index) -> list[bytes]:
    return sorted(change.path for change in changes(one, other))


def sound_image(store: Store, diff_ids: list[str]) -> tuple[Digest | None, int]:
    """Return the image that the store gives for these layers, and its reader, if the layers' records make that tree."""
    with contextlib.suppress(NotFound, Damaged):
        if (chain := chains.lookup(store, chains.chain_ids(diff_ids)[-1])) and chain.image:
            built = build_prefix(store, chain)
            if same_tree(load_index(store, chain.image), Index.decode(built.index_data, built.digest)):
                return chain.image, chain.reader
    return None, 1
