"""The objects that a store keeps for one image, under `images/<index digest>/`."""

import re
from typing import Literal, NamedTuple

from cache_tiers.digest import Digest, digest_of, format_digest
from cache_tiers.errors import Damaged
from cache_tiers.formats import Format
from cache_tiers.locations import LOCATIONS, ChunkTable, Locations
from cache_tiers.packs import Location, decode_chunk, pack_key
from cache_tiers.stores.base import Store
from indexer.format.index import Index

Part = Literal["index", "erofs", "locations", "profile"]

EROFS = Format("erofs", 1, bytes)
"""Sealed as it is, with no MessagePack around it."""


class ImageDocuments(NamedTuple):
    """An image's objects as they are stored."""

    digest: Digest
    index_data: bytes
    erofs_data: bytes
    locations_data: bytes


def image_key(digest: Digest, part: Part) -> str:
    return f"images/{digest.hex()}/{part}"


def stored_images(store: Store) -> dict[Digest, float]:
    """Return every image that has an index, and when that was written."""
    matches = ((re.fullmatch("images/([0-9a-f]{64})/index", info.key), info) for info in store.list("images/"))
    return {bytes.fromhex(match[1]): info.modified for match, info in matches if match}


def decode_erofs(data: bytes, index: Index) -> bytes:
    what = f"the EROFS image of {format_digest(index.digest)}"
    image = EROFS.unseal(data, what)
    if digest_of(image) != index.tables.erofs:
        raise Damaged(f"{what} does not match its digest: run `casfs index --repair` on its source")
    return image


def decode_locations(data: bytes, index: Index) -> Locations:
    what = f"the locations of {format_digest(index.digest)}"
    locations = Locations(LOCATIONS.decode(data, what))
    if len(locations) != len(index.chunks):
        raise Damaged(f"{what} belong to another image: run `casfs index --repair` on its source")
    return locations


def load_index(store: Store, digest: Digest) -> Index:
    return Index.decode(store.get(image_key(digest, "index")), digest)


def load_locations(store: Store, index: Index) -> Locations:
    return decode_locations(store.get(image_key(index.digest, "locations")), index)


def load_chunks(store: Store, chunks: ChunkTable, places: dict[int, Location]) -> dict[int, bytes]:
    """Read these rows of one pack in one request. Return them as they are stored, each checked against its digest."""
    first, last = min(places.values()), max(places.values())
    data = store.get(pack_key(first.pack), first.offset, last.offset + last.length - first.offset)
    found = {row: data[(start := at.offset - first.offset) : start + at.length] for row, at in places.items()}
    for row, stored in found.items():
        decode_chunk(stored, chunks.digest(row), chunks.sizes[row])
    return found
