"""Layer records: a layer's entries, unmerged, and where their chunks lie. A recorded layer need not be read again."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import ClassVar

import msgspec

from cache_tiers.digest import Digest
from cache_tiers.errors import Damaged, Unsupported
from cache_tiers.formats import Format
from cache_tiers.locations import ChunkTable, Locations, LocationTables, pack_u32
from cache_tiers.packs import Location
from cache_tiers.stores.base import Store
from indexer.format.entries import Entry
from indexer.format.signatures import Signed, load_signed

READER = 2
"""The revision of the rules by which tar headers become entries. Raise it when a layer can give other entries."""


class LayerRecord(Signed, frozen=True):
    hints: ClassVar = ("locations",)
    diff_id: str
    entries: bytes
    """MessagePack of the entries in the layer's order, nested so that gc and repair need not decode them."""
    chunk_digests: bytes
    """Each distinct chunk once, shadowed files' too."""
    chunk_sizes: bytes
    locations: LocationTables
    reader: int = 1
    """The `READER` that made the entries."""
    file_hashes: dict[bytes, str] = {}  # noqa: RUF012
    """By path, the source's own hash of each file, if it states them. Each was checked against the file's bytes."""

    @classmethod
    def of(
        cls, diff_id: str, entries: Sequence[Entry], locate: Callable[[Digest], Location], hashes: Mapping[bytes, str]
    ) -> "LayerRecord":
        sizes = {digest: size for entry in entries if entry.content for digest, size in entry.content.chunks()}
        locations = Locations.of([locate(digest) for digest in sizes])
        chunks = b"".join(sizes), pack_u32(sizes.values())
        return cls(diff_id, msgspec.msgpack.encode(entries), *chunks, locations.tables, READER, dict(hashes))

    @property
    def chunks(self) -> ChunkTable:
        return ChunkTable(self.chunk_digests, self.chunk_sizes)

    def decode_entries(self) -> list[Entry]:
        try:
            return msgspec.msgpack.decode(self.entries, type=list[Entry])
        except msgspec.DecodeError as error:
            raise Damaged(f"the record of layer {self.diff_id} is damaged: {error}") from error

    def placements(self) -> Iterator[tuple[Digest, Location]]:
        return placements(self.chunks, Locations(self.locations))


class Witness(Signed, frozen=True):
    """Its key records that a blob with that digest was read whole, and held a tar with that diff ID."""

    repositories: tuple[str, ...] = ()
    """Those that are known to hold the blob, each as `HOST/PATH`."""


LAYER = Format("layer", 2, LayerRecord, version_for=lambda record: record.locations.version())
WITNESS = Format("witness", 1, Witness)


def placements(chunks: ChunkTable, locations: Locations) -> Iterator[tuple[Digest, Location]]:
    return ((chunks.digest(chunk_id), locations[chunk_id]) for chunk_id in range(len(chunks)))


def hex_of(digest: str) -> str:
    """Return the part of an OCI digest that goes in a key. Digests come from manifests, so nothing else may pass."""
    if match := re.fullmatch(r"sha256:([0-9a-f]{64})|sha512:([0-9a-f]{128})", digest):
        return match[1] or match[2]
    raise Unsupported(f"{digest[:80]!r} is not a SHA-256 or SHA-512 digest: build the image again")


def layer_key(diff_id: str) -> str:
    return f"layers/{hex_of(diff_id)}"


def witness_key(diff_id: str, blob_digest: str) -> str:
    return f"blobs/{hex_of(diff_id)}/{hex_of(blob_digest)}"


def load_layer(store: Store, diff_id: str) -> LayerRecord:
    what = f"the record of layer {diff_id}"
    record = load_signed(store, LAYER, layer_key(diff_id), what)
    if record.diff_id != diff_id or len(record.chunk_sizes) != len(record.locations.pack):
        raise Damaged(f"{what} is damaged: run `casfs index --repair` on an image that has this layer")
    return record


def load_witness(store: Store, diff_id: str, blob_digest: str) -> Witness:
    key = witness_key(diff_id, blob_digest)
    return load_signed(store, WITNESS, key, store.describe(key))
