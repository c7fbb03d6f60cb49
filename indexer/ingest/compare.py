"""Reads a source again, without writing, and finds the records of a store that would give other files than it has."""

import contextlib
from collections.abc import Iterator

from cache_tiers.digest import DIGEST_SIZE, Digest
from cache_tiers.errors import Damaged, NotFound
from cache_tiers.packs import Location
from cache_tiers.stores.base import Store
from indexer.build.image import build_image
from indexer.format import chains, names
from indexer.format.entries import Entry
from indexer.format.index import Index
from indexer.format.layers import layer_key, load_layer
from indexer.format.metadata import load_index
from indexer.format.platforms import normalise
from indexer.ingest.chunking import cut_file
from indexer.ingest.reuse import image_diff_ids
from indexer.repair.trees import differing_paths, same_tree
from indexer.repair.verify import Impact, Problem
from indexer.sources.base import Layer, SourceImage

_NOWHERE = Location(bytes(DIGEST_SIZE), 0, 0)


def compare_with_source(store: Store, ref: names.ImageRef, image: SourceImage) -> Iterator[Problem]:
    """A record that cannot be read is passed over, as `Verifier` reports it."""
    label, diff_ids = str(ref), image_diff_ids(image)
    stack = list(map(_read, image.layers))
    for layer, entries in zip(image.layers, stack, strict=True):
        with contextlib.suppress(NotFound, Damaged):
            if layer.diff_id and (recorded := load_layer(store, layer.diff_id).decode_entries()) != entries:
                impact = Impact(label, None, "layer", _differing_entries(recorded, entries))
                yield Problem(layer_key(layer.diff_id), "the record differs from the source's layer", [impact])

    whole = _build(image, stack)
    digest = ref.digest or names.load_name(store, ref).platforms.get(normalise(image.platform))
    if digest is None:
        raise NotFound(f"{ref} has no image for {image.platform}: give --platform one that `casfs images` lists")
    if digest != whole.digest:
        paths = []
        with contextlib.suppress(NotFound, Damaged):
            paths = differing_paths(load_index(store, digest), whole)
        impact = Impact(label, digest, "files" if paths else "metadata", paths)
        yield Problem(names.name_key(ref), "the image is not the one that the source has now", [impact])

    for length, chain_id in enumerate(chains.chain_ids(diff_ids), 1):
        with contextlib.suppress(NotFound, Damaged):
            if (chain := chains.lookup(store, chain_id)) and chain.image:
                given = load_index(store, chain.image)
                right = whole if length == len(stack) else _build(image, stack[:length])
                if not same_tree(given, right):
                    impact = Impact(label, chain.image, "layer", differing_paths(given, right))
                    yield Problem(chains.chain_key(chain_id), "pods get other files than the source has", [impact])


def _read(layer: Layer) -> list[Entry]:
    entries = []
    for entry, body in layer.entries(lambda count: None):
        if body is not None:
            entry.content = cut_file(body, entry.size, lambda digest, data: None)
        entries.append(entry)
    return entries


def _build(image: SourceImage, stack: list[list[Entry]]) -> Index:
    def nowhere(chunk: Digest) -> Location:
        return _NOWHERE

    built = build_image(
        stack,
        platform=image.platform,
        config=image.config,
        diff_ids=image_diff_ids(image)[: len(stack)],
        locate=nowhere,
        warn=lambda message: None,
    )
    return Index.decode(built.index_data, built.digest)


def _differing_entries(one: list[Entry], other: list[Entry]) -> list[bytes]:
    first, second = ({entry.path: entry for entry in entries} for entries in (one, other))
    return sorted(b"/" + path for path in first.keys() | second.keys() if first.get(path) != second.get(path))
