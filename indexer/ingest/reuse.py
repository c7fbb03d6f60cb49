"""Recognises layers, and whole images, that a store already has, so that they are not read again."""

import contextlib
from collections.abc import Iterator
from concurrent.futures import Executor

from cache_tiers.digest import Digest
from cache_tiers.errors import Damaged, NotFound
from cache_tiers.locations import Locations
from cache_tiers.packs import Location
from cache_tiers.stores.base import Store
from indexer.format import chains
from indexer.format.index import Index
from indexer.format.layers import READER, WITNESS, LayerRecord, Witness, load_layer, load_witness, witness_key
from indexer.format.metadata import decode_locations, image_key, load_index
from indexer.format.signatures import encode_signed
from indexer.repair.pack_check import PackChecker
from indexer.sources.base import Layer, SourceImage


def reusable_layers(store: Store, pool: Executor, checker: PackChecker, image: SourceImage) -> list[LayerRecord | None]:
    """Return the record of each layer that need not be read: its chunks all lie in usable packs."""

    def load(layer: Layer) -> LayerRecord | None:
        if not layer.diff_id or not layer.blob_digest:
            return None
        try:
            # A config can claim any diff ID, so only one that was once checked against this very blob is believed.
            witness = load_witness(store, layer.diff_id, layer.blob_digest)
            record = load_layer(store, layer.diff_id)
        except (NotFound, Damaged):
            return None
        if record.reader < layer.oldest_reader:
            return None
        if image.repository and image.repository not in witness.repositories:
            # Pods that pull from this repository are about to be given the layer, and a manifest can list any digest.
            # A registry that has never sent the blob could also just say that it has it.
            hosts = {repository.partition("/")[0] for repository in witness.repositories}
            if image.repository.partition("/")[0] not in hosts or not image.holds(layer.blob_digest):
                return None
            key = witness_key(layer.diff_id, layer.blob_digest)
            store.put(key, encode_signed(WITNESS, key, Witness((*witness.repositories, image.repository))))
        checker.check_soon(record.locations.packs)
        return record

    return [
        record if record and checker.holds_all(Locations(record.locations)) else None
        for record in pool.map(load, image.layers)
    ]


def witness_document(store: Store, diff_id: str, blob_digest: str, repository: str | None) -> bytes:
    """Return the witness to write for a blob that was read whole, and from this repository."""
    known: tuple[str, ...] = ()
    with contextlib.suppress(NotFound, Damaged):
        known = load_witness(store, diff_id, blob_digest).repositories
    repositories = tuple(dict.fromkeys(filter(None, (*known, repository))))
    return encode_signed(WITNESS, witness_key(diff_id, blob_digest), Witness(repositories))


def recorded_chunks(
    store: Store, pool: Executor, checker: PackChecker, layers: list[Layer]
) -> Iterator[tuple[Digest, Location]]:
    """Yield the usable chunks of layers that must be read although the store has a record of them."""

    def load(diff_id: str) -> LayerRecord | None:
        try:
            record = load_layer(store, diff_id)
        except (NotFound, Damaged):
            return None
        checker.check_soon(record.locations.packs)
        return record

    for record in filter(None, pool.map(load, {layer.diff_id for layer in layers if layer.diff_id})):
        chunks, locations = record.chunks, Locations(record.locations)
        placed = (
            (chunks.digest(chunk_id), locations[chunk_id]) for chunk_id in checker.sound_chunks(chunks, locations)
        )
        yield from (each for each in placed if checker.holds(each[1]))


def reusable_image(store: Store, pool: Executor, image: SourceImage) -> tuple[Index, Locations] | None:
    """Return the stored image that states the same layers, config and platform.

    That the source really has those layers is for `reusable_layers` to say.
    """
    if not (diff_ids := image_diff_ids(image)):
        return None
    try:
        chain = chains.lookup(store, chains.chain_ids(diff_ids)[-1])
        if chain is None or chain.image is None or chain.reader < READER:
            return None
        data = pool.submit(store.get, image_key(chain.image, "locations"))
        index = load_index(store, chain.image)
        if (index.tables.config, index.tables.platform) != (image.config, image.platform):
            return None
        locations = decode_locations(data.result(), index)
    except (NotFound, Damaged):
        return None
    return index, locations


def image_diff_ids(image: SourceImage) -> list[str]:
    """Empty unless every layer has one: containerd could never ask for an image that holds a folder."""
    diff_ids = [layer.diff_id for layer in image.layers if layer.diff_id]
    return diff_ids if len(diff_ids) == len(image.layers) else []
