"""Checks that images are whole, and traces each damaged or missing object to the images and paths that need it."""

import collections
import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Executor
from typing import Literal, NamedTuple

import msgspec

from cache_tiers.digest import Digest, digest_of
from cache_tiers.errors import Damaged, NotFound, Unsupported
from cache_tiers.locations import Locations, view_u32
from cache_tiers.packs import Location, pack_key
from cache_tiers.stores.base import NoStore, Store
from indexer.format import chains, checkpoints, names
from indexer.format.index import Index
from indexer.format.layers import LayerRecord, layer_key, load_layer
from indexer.format.metadata import image_key, load_erofs, load_index, load_locations
from indexer.format.profiles import PROFILE
from indexer.repair.pack_check import ChunkChecker, check_pack
from indexer.repair.trees import same_tree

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
    """Chunks that an image needs. `locations` is parallel to `chunk_ids`, which are IDs in `owner.chunks`."""

    key: str
    """The key of the document that has the locations."""
    part: Part
    owner: Index | LayerRecord
    chunk_ids: range | list[int]
    locations: Locations


class Verifier:
    """Reads a pack again only for chunks that no earlier image has led it to. If `quick`, it goes by sizes alone."""

    def __init__(self, store: Store, pool: Executor, *, quick: bool = False) -> None:
        self.problems: dict[str, Problem] = {}
        self.images: set[Digest] = set()
        self.pack_sizes: dict[Digest, int] = {}
        self._store = store
        self._pool = pool
        self._quick = quick
        self._pack_faults: dict[Digest, str] = {}
        self._layer = functools.lru_cache(16)(functools.partial(load_layer, store))
        self._chunks = ChunkChecker()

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
            by_pack = collections.defaultdict[Digest, dict[int, Location]](dict)
            for place, chunk_id in enumerate(use.chunk_ids):
                location = use.locations[place]
                by_pack[location.pack][chunk_id] = location
            found = self._pool.map(functools.partial(self._lost_chunks, use), by_pack, by_pack.values())
            for pack, lost in zip(by_pack, found, strict=True):
                if pack in self._pack_faults or (lost and self._quick):
                    key, message = pack_key(pack), self._pack_faults.get(pack, "the pack is cut short")
                elif lost:
                    key, message = use.key, "some chunks are not where it says"
                else:
                    continue
                paths = _paths(use.owner, lost)
                self._note(key, message, *(Impact(label, digest, use.part, paths) for label in labels))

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
        with reading(key := image_key(digest, "locations")):
            yield _Use(key, "files", index, range(len(index.chunks)), load_locations(store, index))
        for key in [image_key(digest, "profile"), *more_profiles]:
            with reading(key, "profile"), contextlib.suppress(NotFound):
                profile = PROFILE.decode(store.get(key), key)
                if not profile.fits(index):
                    raise Damaged("it is the profile of another image")
                yield _Use(key, "profile", index, list(view_u32(profile.chunk_ids)), Locations(profile.locations))
        for diff_id in dict.fromkeys(index.tables.diff_ids):
            with reading(layer_key(diff_id), "layer"):
                record = self._layer(diff_id)
                yield _Use(layer_key(diff_id), "layer", record, range(len(record.chunks)), Locations(record.locations))
        for chain_id in chains.chain_ids(index.tables.diff_ids):
            with reading(chains.chain_key(chain_id), "layer"):
                if not (chain := chains.lookup(store, chain_id)):
                    raise NotFound
                if chain.diff_ids == index.tables.diff_ids and chain.image not in (None, digest):
                    self._check_chain(chain, index)

    def _check_chain(self, chain: chains.Chain, index: Index) -> None:
        """Two images with the same layers have the same files, unless tar readers of two revisions made them."""
        with contextlib.suppress(NotFound):  # Nodes then build the tree from the layers.
            if chain.image and not same_tree(load_index(self._store, chain.image), index):
                raise Damaged("pods get other files than the image has")

    def _lost_chunks(self, use: _Use, pack: Digest, placed: dict[int, Location]) -> set[int]:
        """Return the chunks that the pack cannot give."""
        if self._quick:
            if pack not in self.pack_sizes:
                self._measured(pack, *check_pack(self._store, pack, thorough=False))
            return {chunk_id for chunk_id, at in placed.items() if at.offset + at.length > self.pack_sizes[pack]}
        return self._chunks.lost(use.owner.chunks, placed, self._read)

    def _read(self, pack: Digest) -> bytes:
        try:
            data = self._store.get(pack_key(pack))
        except (NotFound, Damaged) as error:
            self._measured(pack, 0, "the pack is missing" if isinstance(error, NotFound) else str(error))
            return b""
        if pack not in self.pack_sizes:
            self._measured(pack, len(data), None if digest_of(data) == pack else "the pack does not match its digest")
        return data

    def _measured(self, pack: Digest, size: int, fault: str | None) -> None:
        self.pack_sizes[pack] = size
        if fault:
            self._pack_faults[pack] = fault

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


def _paths(owner: Index | LayerRecord, chunk_ids: set[int]) -> list[bytes]:
    if isinstance(owner, Index):
        contents = {
            file_id
            for file_id in range(owner.content_count)
            if not chunk_ids.isdisjoint(owner.content(file_id).chunk_ids)
        }
        return [path for path, number in owner.walk() if owner.content_of(owner.inode(number)) in contents]
    digests = set(map(owner.chunks.digest, chunk_ids))
    return [
        b"/" + entry.path
        for entry in owner.decode_entries()
        if entry.content and any(digest in digests for digest, _ in entry.content.chunks())
    ]
