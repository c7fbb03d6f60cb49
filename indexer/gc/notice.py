"""gc as a node sees it: which of the node's images gc has marked or deleted, and a request to spare some.

gc cannot see nodes. So every mark stands for `NOTICE` before gc deletes, and nodes read the marks meanwhile.
"""

import enum
import os
from collections.abc import Iterable

from cache_tiers.digest import Digest
from cache_tiers.errors import NotFound
from cache_tiers.stores.base import ObjectInfo, Store
from indexer.format.chains import chain_ids, chain_key
from indexer.format.index import Index
from indexer.format.layers import layer_key
from indexer.format.metadata import image_key
from indexer.gc import marks

NOTICE = 12 * 3600
"""Seconds from marking to deleting. It is well under a day, so that a daily gc deletes on its next run."""


class Fate(enum.Enum):
    KEPT = enum.auto()
    MARKED = enum.auto()
    DELETED = enum.auto()


class Notices:
    """Follows one store's marks. Every method asks the store, so call it from a worker thread."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._lease_key = marks.WRITERS + os.urandom(16).hex()
        self._version: ObjectInfo | None = None
        self._passes = 0
        self._marked: set[str] = set()
        self._fates: dict[Digest, Fate] = {}

    def fates(self, indexes: Iterable[Index]) -> dict[Digest, Fate]:
        """While neither the marks nor the images change, this costs one request."""
        self._refresh()
        self._fates = {index.digest: self._fates.get(index.digest) or self._fate(index) for index in indexes}
        return self._fates

    def claim(self, indexes: list[Index]) -> None:
        """Keep gc from these images as a writer would, until the lease expires. Most nodes may not write one."""
        diff_ids = [index.tables.diff_ids for index in indexes]
        keys = {key for each in diff_ids for key in [*map(layer_key, each), *map(chain_key, chain_ids(each))]}
        claims = marks.Claims(self._passes, [index.digest for index in indexes], sorted(keys))
        self._store.put(self._lease_key, marks.WRITER.encode(claims))

    def _refresh(self) -> None:
        try:
            version = self._store.stat(marks.MARKS_KEY)
        except NotFound:
            # gc never deletes its marks, so if they were there before, this answer may not be the store's.
            if self._version:
                raise
            return
        # A web server need not say when an object was modified.
        if version != self._version or not version.modified:
            found = marks.load_marks(self._store)
            # Marks with a higher number are on live documents that gc is rewriting.
            garbage = (key for key, number in found.keys.items() if number <= found.passes)
            self._marked = {key for key in garbage if key.startswith(("images/", "chains/"))}
            self._version, self._passes, self._fates = version, found.passes, {}

    def _fate(self, index: Index) -> Fate:
        if self._version is None:
            return Fate.KEPT
        # The index is no sign, as gc keeps it for as long as another image's delta needs it.
        keys = [image_key(index.digest, "locations")]
        # The snapshotter builds an image with an empty config from layers. The store then has only its chain.
        if index.tables.config == b"{}" and index.tables.diff_ids:
            keys.append(chain_key(chain_ids(index.tables.diff_ids)[-1]))
        for key in keys:
            if key in self._marked:
                return Fate.MARKED
            if self._store.exists(key):
                return Fate.KEPT
        return Fate.DELETED
