"""Writes an image's objects once its packs are stored: claimed from gc first, and each after what it points to."""

import itertools
import time
from collections.abc import Iterable, Sequence
from concurrent.futures import Executor

from cache_tiers.digest import Digest
from cache_tiers.errors import Unavailable
from cache_tiers.locations import LocationTables
from cache_tiers.packs import pack_key
from cache_tiers.stores.base import Store
from indexer.format.chains import Chain, chain_ids, chain_key, publish_chain
from indexer.format.index import Index
from indexer.format.layers import LAYER, LayerRecord, layer_key
from indexer.format.marker import mark_store
from indexer.format.metadata import base_keys, image_key
from indexer.format.origins import Origin
from indexer.format.signatures import encode_signed
from indexer.gc.marks import Writer
from indexer.ingest.bases import smaller_form
from indexer.ingest.layers import Built
from indexer.repair.trees import sound_image

Origins = Sequence[Sequence[Origin]]
"""The origins of each prefix of an image's layers, shortest first."""


def publish_built(
    store: Store, pool: Executor, writer: Writer, built: Built, name: str | None, origins: Origins = ()
) -> int:
    """Return the bytes that the store grew by. With a `name`, the image may be stored as a delta on its last build."""
    digest = built.index.digest
    documents, base = built.documents, list[str]()
    mark_store(store)
    if name:
        documents, base = smaller_form(store, pool, documents, name, built.index.tables.platform)
    old = {layer_key(record.diff_id): record for record in built.old_records}
    new = {layer_key(record.diff_id): record for record in built.new_records}
    packs = _pack_keys(built.locations.tables, [*old.values(), *new.values()])
    existed = pool.submit(store.exists, image_key(digest, "index"))
    missing = writer.claim(digest, [*packs, *old, *base], [*new, *built.witnesses, *_chain_keys(built.index)])
    if lost := packs.intersection(missing):
        raise Unavailable(f"{min(lost)} has just vanished from {store.url}, and no name has changed: index this again")
    new |= {key: old[key] for key in missing if key in old}
    documents = documents if set(missing).isdisjoint(base) else built.documents

    first = {
        image_key(digest, "erofs"): documents.erofs_data,
        image_key(digest, "locations"): documents.locations_data,
        **{key: encode_signed(LAYER, key, record) for key, record in new.items()},
        # A hook is only a hint, so it may go ahead of its image.
        **built.hooks,
    }
    then = {image_key(digest, "index"): documents.index_data, **built.witnesses}
    added = 0 if existed.result() else sum(map(len, [*first.values(), *then.values()]))
    for objects in first, then:
        list(pool.map(store.put, objects, objects.values()))
    return added + publish_chains(store, pool, built.index, origins, built.reader, built.is_repair)


def claim_reused(
    store: Store, writer: Writer, index: Index, locations: LocationTables, records: list[LayerRecord]
) -> bool:
    """Keep gc from an image that is already stored, and return whether all of it is still there."""
    needed = [*_pack_keys(locations, records), *(layer_key(record.diff_id) for record in records)]
    needed += [image_key(index.digest, "index"), image_key(index.digest, "erofs"), image_key(index.digest, "locations")]
    return not writer.claim(index.digest, [*needed, *base_keys(store, index.digest)], _chain_keys(index))


def publish_chains(
    store: Store, pool: Executor, index: Index, origins: Origins, reader: int = 1, repair: bool = False
) -> int:
    """Return the bytes written. A `repair` comes after the layers' records are written, and believes only those."""
    diff_ids, chains = index.tables.diff_ids, []
    stamp = time.time_ns() // 1_000_000 if repair else 0
    for length in range(1, len(diff_ids) + 1):
        image: Digest | None = index.digest
        revision = reader
        if length < len(diff_ids):
            image, revision = sound_image(store, diff_ids[:length]) if repair else (None, 1)
        held_by = tuple(origins[length - 1]) if origins else ()
        chains.append(Chain(diff_ids[:length], index.tables.platform, image, revision, held_by, stamp))
    return sum(pool.map(publish_chain, itertools.repeat(store), chains))


def add_origins(store: Store, pool: Executor, diff_ids: list[str], platform: str, origins: Origins) -> None:
    prefixes = enumerate(origins[: len(diff_ids)], 1)
    chains = [Chain(diff_ids[:length], platform, origins=tuple(held_by)) for length, held_by in prefixes if held_by]
    list(pool.map(publish_chain, itertools.repeat(store), chains))


def allowed_origins(repositories: Iterable[str], layers: int) -> list[list[Origin]]:
    """Return the origins by which these repositories may give every layer of an image."""
    allowed = [Origin(repository, allowed=True) for repository in repositories]
    return [list(allowed) for _ in range(layers)]


def _pack_keys(locations: LocationTables, records: Iterable[LayerRecord]) -> set[str]:
    tables = [locations, *(record.locations for record in records)]
    return {pack_key(pack) for table in tables for pack in table.packs}


def _chain_keys(index: Index) -> list[str]:
    return [chain_key(chain_id) for chain_id in chain_ids(index.tables.diff_ids)]
