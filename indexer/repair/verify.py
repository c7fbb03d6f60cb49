"""Checks that images are whole, and traces each damaged or missing object to the images and paths that need it."""

import collections
import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Executor
from typing import Literal, NamedTuple

import msgspec

from cache_tiers.digest import Digest
from cache_tiers.errors import Damaged, NotFound, Unsupported
from cache_tiers.locations import Locations, view_u32
from cache_tiers.packs import decode_chunk, pack_key
from cache_tiers.stores.base import NoStore, Store
from indexer.format import chains, checkpoints, names
from indexer.format.index import Index
from indexer.format.layers import LayerRecord, layer_key, load_layer
from indexer.format.metadata import image_key, load_erofs, load_index, load_locations
from indexer.format.profiles import PROFILE
from indexer.repair.pack_check import check_pack

Part = Literal["files", "layer", "profile", "metadata"]


class Impact(msgspec.Struct):
    image: str
    digest: Digest | None
    part: Part
    paths: list[bytes]


class Problem(msgspec.Struct):
    key: str
    message: str
    affects: list[Impact]


class _Use(NamedTuple):
    """Chunks that an image needs. `locations` is parallel to `rows`, which are rows of `owner.chunks`."""

    part: Part
    owner: Index | LayerRecord
    rows: range | list[int]
    locations: Locations


class Verifier:
    """Reads each pack once, and a faulty one again to find its faulty chunks. If `quick`, it goes by sizes alone."""

    def __init__(self, store: Store, pool: Executor, *, quick: bool = False) -> None:
        self.problems: dict[str, Problem] = {}
        self.images: set[Digest] = set()
        self.pack_sizes: dict[Digest, int] = {}
        self._store = store
        self._pool = pool
        self._quick = quick
        self._pack_faults: dict[Digest, str] = {}
        self._layer = functools.lru_cache(16)(functools.partial(load_layer, store))
        self._pack = functools.lru_cache(2)(lambda pack: store.get(pack_key(pack)))

    def names(self) -> dict[Digest, list[str]]:
        """Return every named image in the store."""
        named = collections.defaultdict(list)
        for ref in names.list_names(self._store):
            with self._reading(names.name_key(ref), Impact(str(ref), None, "metadata", [])):
                for digest in names.load_name(self._store, ref).platforms.values():
                    named[digest].append(str(ref))
        return named

    def check(self, images: Mapping[Digest, list[str]], advance: Callable[[str], None]) -> None:
        for digest, labels in images.items():
            advance(labels[0])
            keys = self._checkpoint_keys(digest)
            self._check(digest, labels, [key for key in keys if key.endswith(checkpoints.PROFILE_SUFFIX)])
            of_checkpoints = [f"a checkpoint of {label}" for label in labels]
            saved = set[Digest]()
            for key in keys:
                with self._reading(key, *(Impact(label, None, "metadata", []) for label in of_checkpoints)):
                    saved.update(checkpoints.images_named_by(self._store, key))
            for image in sorted(saved):
                self._check(image, of_checkpoints, [])

    def _checkpoint_keys(self, digest: Digest) -> list[str]:
        try:
            return [info.key for info in self._store.list(f"{checkpoints.PREFIX}{digest.hex()}/")]
        except Unsupported:
            # An HTTP store cannot be listed, so go by the catalog, as nodes do.
            catalog = checkpoints.catalog_key(digest)
            try:
                saved = checkpoints.decode_catalog(self._store.get(catalog), digest)
            except NotFound:
                return []
            except (Damaged, Unsupported):
                saved = []  # `check` reads the catalog again, and reports it.
            return [catalog, *(checkpoints.profile_key(digest, each.id) for each in saved)]

    def _check(self, digest: Digest, labels: list[str], more_profiles: list[str]) -> None:
        self.images.add(digest)
        for use in self._uses(digest, labels, more_profiles):
            packs = [pack for pack in use.locations.packs if pack not in self.pack_sizes]
            self.pack_sizes.update(zip(packs, self._pool.map(self._measure, packs), strict=True))
            for pack, lost in self._lost_rows(use).items():
                paths = _paths(use.owner, lost)
                message = self._pack_faults.get(pack, "the pack is cut short")
                self._note(pack_key(pack), message, *(Impact(label, digest, use.part, paths) for label in labels))

    def _uses(self, digest: Digest, labels: list[str], more_profiles: list[str]) -> Iterator[_Use]:
        def reading(key: str, part: Part = "metadata") -> contextlib.AbstractContextManager[None]:
            return self._reading(key, *(Impact(label, digest, part, []) for label in labels))

        store, index = self._store, None
        with reading(image_key(digest, "index")):
            index = load_index(store, digest)
        if index is None:
            return
        with reading(image_key(digest, "erofs")):
            load_erofs(store, index)
        with reading(image_key(digest, "locations")):
            yield _Use("files", index, range(len(index.chunks)), load_locations(store, index))
        for key in [image_key(digest, "profile"), *more_profiles]:
            with reading(key, "profile"), contextlib.suppress(NotFound):
                profile = PROFILE.decode(store.get(key), key)
                yield _Use("profile", index, list(view_u32(profile.rows)), Locations(profile.locations))
        for diff_id in dict.fromkeys(index.tables.diff_ids):
            with reading(layer_key(diff_id), "layer"):
                record = self._layer(diff_id)
                yield _Use("layer", record, range(len(record.chunks)), Locations(record.locations))
        for chain_id in chains.chain_ids(index.tables.diff_ids):
            with reading(chains.chain_key(chain_id), "layer"):
                if not chains.lookup(store, chain_id):
                    raise NotFound

    def _measure(self, pack: Digest) -> int:
        size, fault = check_pack(self._store, pack, thorough=not self._quick)
        if fault:
            self._pack_faults[pack] = fault
        return size

    def _lost_rows(self, use: _Use) -> dict[Digest, set[int]]:
        """Return each faulty pack, with the rows that it cannot give."""
        lost = {pack: set[int]() for pack in use.locations.packs if pack in self._pack_faults}
        chunks = use.owner.chunks
        for place in use.locations.order:
            row, (pack, offset, length, _) = use.rows[place], use.locations[place]
            if offset + length > self.pack_sizes[pack]:
                lost.setdefault(pack, set()).add(row)
            elif pack in self._pack_faults:
                try:
                    decode_chunk(self._pack(pack)[offset : offset + length], chunks.digest(row), chunks.sizes[row])
                except Damaged:
                    lost[pack].add(row)
        return lost

    @contextlib.contextmanager
    def _reading(self, key: str, *impacts: Impact) -> Iterator[None]:
        try:
            yield
        except NoStore:
            raise
        except NotFound:
            self._note(key, "the object is missing", *impacts)
        except (Damaged, Unsupported) as error:
            self._note(key, str(error), *impacts)

    def _note(self, key: str, message: str, *impacts: Impact) -> None:
        affects = self.problems.setdefault(key, Problem(key, message, [])).affects
        for impact in impacts:
            # A path is listed once for each image, although both its tree and one of its layers may have it.
            reported = [each for each in affects if (each.image, each.digest) == (impact.image, impact.digest)]
            listed = {path for each in reported for path in each.paths}
            paths = [path for path in impact.paths if path not in listed]
            if paths or not reported:
                affects.append(msgspec.structs.replace(impact, paths=paths))


def _paths(owner: Index | LayerRecord, rows: set[int]) -> list[bytes]:
    if isinstance(owner, Index):
        contents = {row for row in range(owner.content_count) if not rows.isdisjoint(owner.content(row).rows)}
        return [path for path, number in owner.walk() if owner.content_of(owner.inode(number)) in contents]
    digests = set(map(owner.chunks.digest, rows))
    return [
        b"/" + entry.path
        for entry in owner.decode_entries()
        if entry.content and any(digest in digests for digest, _ in entry.content.chunks())
    ]
