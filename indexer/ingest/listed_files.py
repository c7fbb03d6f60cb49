"""Finds files in the store by their source's hash, so that a new commit of a model downloads only what changed.

A large file's hash has a hook, as a chunk has. The hook leads to images, and their layer records state the hashes.
"""

import contextlib
import heapq
from collections.abc import Iterable
from concurrent.futures import Executor

from cache_tiers.digest import Digest, digest_of
from cache_tiers.errors import Damaged, NotFound, Unsupported
from cache_tiers.packs import Location
from cache_tiers.stores.base import Store
from indexer.format.entries import Content
from indexer.format.hooks import HOOK, hook_key
from indexer.format.layers import LayerRecord, load_layer
from indexer.format.metadata import load_index
from indexer.repair.pack_check import PackChecker
from indexer.sources.base import HashedFile, ListedLayer

# A smaller file is found with a large neighbour, or is quicker to download than to look up.
_LEAST_BYTES = 1 << 20
_MOST_HOOKS = 1000
_UNUSABLE = (NotFound, Damaged, Unsupported)


def file_hooks(layer: ListedLayer) -> dict[HashedFile, Digest]:
    """Return the hooks of the layer's largest files, the largest first."""
    large = (file for file in layer.files.values() if file.size >= _LEAST_BYTES)
    chosen = heapq.nlargest(_MOST_HOOKS, large, key=lambda file: file.size)
    return {file: digest_of(f"casfs file-hash 1\n{file.hash}".encode()) for file in chosen}


class FileFinder:
    """Collects the files of one layer whose chunks all lie in usable packs."""

    def __init__(self, store: Store, pool: Executor, checker: PackChecker, layer: ListedLayer) -> None:
        self._store = store
        self._pool = pool
        self._checker = checker
        self._layer = layer
        self._wanted = set(layer.files.values())
        self._tried: set[Digest] = set()
        self.contents: dict[HashedFile, Content] = {}
        self.places: dict[Digest, Location] = {}

    def search(self, similar: Iterable[Digest]) -> None:
        """Look in the `similar` images, and then wherever the hooks of the remaining files lead."""
        for image in similar:
            self._search_image(image)
        hooks = {file: hook for file, hook in file_hooks(self._layer).items() if file in self._wanted}
        for file, images in zip(hooks, self._pool.map(self._images_of, hooks.values()), strict=True):
            for image in images:
                if file in self._wanted:
                    self._search_image(image)

    def _images_of(self, hook: Digest) -> list[Digest]:
        try:
            return HOOK.decode(self._store.get(hook_key(hook)), "a hook").images
        except _UNUSABLE:
            return []

    def _search_image(self, image: Digest) -> None:
        if image not in self._tried:
            self._tried.add(image)
            with contextlib.suppress(*_UNUSABLE):
                diff_ids = load_index(self._store, image).tables.diff_ids
                if diff_ids:  # A listed layer is always the first of its image.
                    self._search_record(load_layer(self._store, diff_ids[0]))

    def _search_record(self, record: LayerRecord) -> None:
        if not record.file_hashes:
            return
        self._checker.check_soon(record.locations.packs)
        recorded = dict(record.placements())
        for entry in record.decode_entries():
            file = HashedFile(record.file_hashes.get(entry.path, ""), entry.size)
            if entry.content and file in self._wanted:
                places = {chunk: recorded[chunk] for chunk, _ in entry.content.chunks()}
                if all(map(self._checker.holds, places.values())):
                    self._wanted.remove(file)
                    self.contents[file] = entry.content
                    self.places |= places
