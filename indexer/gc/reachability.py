"""Finds what a store must keep. A document that cannot be read stops gc, because it may point to anything."""

import collections
import contextlib
import itertools
from collections.abc import Container, Iterable, Iterator, Mapping
from concurrent.futures import Executor

from cache_tiers.digest import Digest, format_digest
from cache_tiers.errors import Damaged, NotFound
from cache_tiers.locations import LOCATIONS, LocationTables
from cache_tiers.packs import pack_key
from cache_tiers.stores.base import Store
from indexer.format import chains, checkpoints, names
from indexer.format.hooks import HOOK
from indexer.format.layers import LAYER, layer_key
from indexer.format.metadata import base_keys, image_key, load_index
from indexer.format.profiles import LINEAGE, PROFILE, without_arguments
from indexer.gc.usage import Usage


def image_of_key(key: str) -> Digest:
    """Return the image that a key under `images/` or `checkpoints/` belongs to."""
    return bytes.fromhex(key.split("/")[1])


def named_images(store: Store, pool: Executor, without: Container[names.ImageRef] = ()) -> dict[Digest, list[str]]:
    """Return every image that a head points to, with its names."""

    def images(ref: names.ImageRef) -> Iterable[Digest]:
        try:
            return names.load_unchecked_name(store, ref).platforms.values()
        except NotFound:
            return []

    refs = [ref for ref in names.list_names(store) if ref not in without]
    named = collections.defaultdict(list)
    for ref, digests in zip(refs, pool.map(images, refs), strict=True):
        for digest in digests:
            named[digest].append(str(ref))
    return dict(named)


def read_history(
    store: Store, pool: Executor, cutoff: float, without: Container[names.ImageRef] = ()
) -> tuple[set[Digest], list[list[str]]]:
    """Return the images that names have had since `cutoff`, and for each name its expired events, oldest first."""
    wanted: list[tuple[str, bool]] = []
    expired = []
    listing = sorted(info for info in store.list("history/") if names.ref_of_key(info.key) not in without)
    for _, group in itertools.groupby(listing, lambda info: names.ref_of_key(info.key)):
        events = list(group)
        deciding = set(names.events_in_force(event.key for event in events).values())
        # Only the start of a history may go, or an older event could come back into force.
        old = {event.key for event in itertools.takewhile(lambda event: event.modified < cutoff, events)}
        expired.append(sorted(old - deciding))
        wanted += [(key, key not in old) for key, _, _ in events if key in deciding or key not in old]

    def images(key: str, recent: bool) -> list[Digest]:
        event = names.load_event(store, key)
        return [*filter(None, [event.digest]), *(event.previous if recent else [])]

    return {digest for found in pool.map(lambda each: images(*each), wanted) for digest in found}, expired


class Reachable:
    """What can be reached from the roots added so far. `objects` are all the keys in the store."""

    def __init__(self, store: Store, pool: Executor, objects: Iterable[str], named: Mapping[Digest, list[str]]) -> None:
        self.images: set[Digest] = set()
        self.keys: set[str] = set()
        self.usage = Usage()
        self.with_arguments: set[str] = set()
        """The profiles in which an earlier release left whole commands."""
        self._store = store
        self._pool = pool
        self._named = named
        self._checkpoints = collections.defaultdict(list)
        for key in objects:
            if key.startswith("checkpoints/"):
                self._checkpoints[image_of_key(key)].append(key)

    def add(self, images: Iterable[Digest], keys: Iterable[str]) -> None:
        """A named image must be whole. Any other may be half written or half deleted."""
        images, keys = set(images) - self.images, set(keys) - self.keys
        while images or keys:
            self.images |= images
            self.keys |= keys
            found = [
                *self._pool.map(lambda image: list(self._from_image(image)), images),
                *self._pool.map(self._from_key, [key for key in keys if not key.startswith("packs/")]),
            ]
            images = {each for some in found for each in some if isinstance(each, bytes)} - self.images
            keys = {each for some in found for each in some if isinstance(each, str)} - self.keys

    def keeps(self, key: str) -> bool:
        kind, name = key.split("/")[:2]
        if key in self.keys:
            return True
        if kind in ("images", "checkpoints"):
            return image_of_key(key) in self.images
        if kind == "blobs":
            return f"layers/{name}" in self.keys
        if kind in ("hooks", "lineage"):
            return not self.images.isdisjoint(self._images_in_hint(key))
        return False

    def _images_in_hint(self, key: str) -> list[Digest]:
        try:
            data = self._store.get(key)
        except NotFound:
            return []
        return HOOK.decode(data, key).images if key.startswith("hooks/") else [LINEAGE.decode(data, key).image]

    def _from_image(self, image: Digest) -> Iterator[Digest | str]:
        @contextlib.contextmanager
        def part() -> Iterator[None]:
            try:
                yield
            except NotFound as error:
                if its_names := self._named.get(image):
                    raise Damaged(f"{its_names[0]} names {format_digest(image)}, but {error}") from error

        with part():
            diff_ids = load_index(self._store, image).tables.diff_ids
            yield from map(layer_key, diff_ids)
            yield from map(chains.chain_key, chains.chain_ids(diff_ids))
        with part():
            key = image_key(image, "locations")
            yield from self._packs(key, LOCATIONS.decode(self._store.get(key), key))
        with contextlib.suppress(NotFound):
            yield from self._from_profile(image_key(image, "profile"))
        yield from self._checkpoints.get(image, [])
        yield from base_keys(self._store, image)

    def _from_profile(self, key: str) -> list[str]:
        profile = PROFILE.decode(self._store.get(key), key)
        if profile != without_arguments(profile):
            self.with_arguments.add(key)
        return self._packs(key, profile.locations)

    def _packs(self, key: str, tables: LocationTables) -> list[str]:
        self.usage.add(key, tables)
        return list(map(pack_key, tables.packs))

    def _from_key(self, key: str) -> list[Digest] | list[str]:
        with contextlib.suppress(NotFound):
            match key.partition("/")[0]:
                case "layers":
                    return self._packs(key, LAYER.decode(self._store.get(key), key).locations)
                case "chains":
                    # Nodes mount this image in place of the chain's layers, whether or not it still has a name.
                    image = chains.CHAIN.decode(self._store.get(key), key).image
                    return [image] if image else []
                case "images" if key.endswith(("/index", "/erofs")):
                    return base_keys(self._store, image_of_key(key))
                case "checkpoints" if key.endswith(checkpoints.PROFILE_SUFFIX):
                    return self._from_profile(key)
                case "checkpoints":
                    return checkpoints.images_named_by(self._store, key)
        return []
