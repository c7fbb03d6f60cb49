"""The objects that a store keeps for one image, under `images/<index digest>/`."""

import contextlib
import re
from typing import Any, Literal, NamedTuple

from cache_tiers.digest import Digest, digest_of, format_digest
from cache_tiers.errors import Damaged, NotFound
from cache_tiers.formats import Format
from cache_tiers.locations import LOCATIONS, ChunkTable, Locations
from cache_tiers.packs import Location, decode_chunk, pack_key
from cache_tiers.stores.base import Store
from indexer.format import deltas
from indexer.format.index import INDEX, Index

Part = Literal["index", "erofs", "locations", "profile"]

EROFS = Format("erofs", 1, bytes)
"""The EROFS image is compressed as it is, with no MessagePack around it."""

Tree = Literal["index", "erofs"]
KINDS: dict[Tree, Format[Any]] = {"index": INDEX, "erofs": EROFS}
"""The two parts that describe the tree. Each is stored whole or as a delta."""


class ImageDocuments(NamedTuple):
    """An image's objects as they are stored."""

    digest: Digest
    index_data: bytes
    erofs_data: bytes
    locations_data: bytes


def image_key(digest: Digest, part: Part) -> str:
    return f"images/{digest.hex()}/{part}"


def stored_images(store: Store) -> dict[Digest, float]:
    """Return when each image was stored. One that is kept only as a delta's base has no locations, and is left out."""
    written = {info.key: info.modified for info in store.list("images/")}
    found = (bytes.fromhex(match[1]) for key in written if (match := re.fullmatch("images/([0-9a-f]{64})/index", key)))
    return {image: written[image_key(image, "index")] for image in found if image_key(image, "locations") in written}


def load_body(store: Store, digest: Digest, part: Tree, deltas_to_follow: int = 2) -> bytes:
    """Follow deltas to the body, which the caller checks. A base is a delta itself only if two writers raced."""
    what = f"{'index' if part == 'index' else 'the EROFS image of'} {format_digest(digest)}"
    data = store.get(image_key(digest, part))
    if not (base := deltas.base_of(KINDS[part], data)):
        return KINDS[part].unseal(data, what)
    if not deltas_to_follow:
        raise Damaged(f"{what} is a delta, and cannot be a base: run `casfs index --repair` on its source")
    return deltas.apply(data, load_body(store, base, part, deltas_to_follow - 1), what)


def bases_of(store: Store, digest: Digest) -> dict[Tree, Digest]:
    """Return the base of each part that is stored as a delta."""
    found = {}
    for part, kind in KINDS.items():
        with contextlib.suppress(NotFound, Damaged):  # It is too short to be a delta.
            if base := deltas.base_of(kind, store.get(image_key(digest, part), 0, deltas.START)):
                found[part] = base
    return found


def base_keys(store: Store, digest: Digest) -> list[str]:
    return [image_key(base, part) for part, base in bases_of(store, digest).items()]


def decode_erofs(data: bytes, index: Index) -> bytes:
    return _checked_erofs(EROFS.unseal(data, f"the EROFS image of {format_digest(index.digest)}"), index)


def load_erofs(store: Store, index: Index) -> bytes:
    return _checked_erofs(load_body(store, index.digest, "erofs"), index)


def _checked_erofs(image: bytes, index: Index) -> bytes:
    if digest_of(image) != index.tables.erofs:
        what = f"the EROFS image of {format_digest(index.digest)}"
        raise Damaged(f"{what} does not match its digest: run `casfs index --repair` on its source")
    return image


def decode_locations(data: bytes, index: Index) -> Locations:
    what = f"the locations of {format_digest(index.digest)}"
    locations = Locations(LOCATIONS.decode(data, what))
    if len(locations) != len(index.chunks):
        raise Damaged(f"{what} belong to another image: run `casfs index --repair` on its source")
    return locations


def load_index(store: Store, digest: Digest) -> Index:
    return Index.of_body(load_body(store, digest, "index"), digest)


def load_locations(store: Store, index: Index) -> Locations:
    return decode_locations(store.get(image_key(index.digest, "locations")), index)


def load_chunks(store: Store, chunks: ChunkTable, places: dict[int, Location]) -> dict[int, bytes]:
    """Read these chunks of one pack in one request. Return them as they are stored, each checked against its digest."""
    first, last = min(places.values()), max(places.values())
    data = store.get(pack_key(first.pack), first.offset, last.offset + last.length - first.offset)
    found = {chunk_id: data[(start := at.offset - first.offset) : start + at.length] for chunk_id, at in places.items()}
    for chunk_id, stored in found.items():
        decode_chunk(stored, chunks.digest(chunk_id), chunks.sizes[chunk_id])
    return found
