"""Packed tables that say which chunks there are and where each lies, without a Python object for each chunk.

A chunk's *ID* is its place in a `ChunkTable`. `Locations` is a parallel table, kept apart so that it can be replaced.
Numbers are little-endian, as on every machine that casfs runs on.
"""

import bisect
from array import array
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import msgspec

from cache_tiers.digest import DIGEST_SIZE, Digest
from cache_tiers.formats import Format
from cache_tiers.packs import Location


def pack_u32(values: Iterable[int]) -> bytes:
    return array("I", values).tobytes()


def view_u32(data: bytes) -> Sequence[int]:
    return memoryview(data).cast("I")


class ChunkTable:
    def __init__(self, digests: bytes, sizes: bytes) -> None:
        self._digests = digests
        self.sizes = view_u32(sizes)

    def __len__(self) -> int:
        return len(self.sizes)

    def digest(self, chunk_id: int) -> Digest:
        return self._digests[chunk_id * DIGEST_SIZE : (chunk_id + 1) * DIGEST_SIZE]


class FileContent(NamedTuple):
    digest: Digest
    size: int
    head: bytes
    chunk_ids: Sequence[int]
    """The file's chunks, by their IDs in a `ChunkTable`."""
    ends: Sequence[int]
    """For each chunk, the offset in the file just past it."""

    def span(self, offset: int, length: int) -> range:
        """Return the places in `chunk_ids` of the chunks that a read touches."""
        end = min(offset + length, self.size)
        if end <= max(offset, len(self.head)):
            return range(0)
        return range(bisect.bisect_right(self.ends, offset), bisect.bisect_left(self.ends, end) + 1)

    def start(self, place: int) -> int:
        return self.ends[place - 1] if place else len(self.head)


class LocationTables(msgspec.Struct, frozen=True, omit_defaults=True):
    """As stored. `pack`, `offset` and `length` are u32 by chunk ID, and `order` has the IDs by (pack, offset)."""

    packs: list[Digest]
    pack: bytes
    offset: bytes
    length: bytes
    order: bytes
    planes: bytes = b""
    """A byte for each chunk, 1 if the chunk is stored as byte planes. Empty if none is."""

    def version(self) -> int:
        """The version of a document that holds these tables. A reader of version 1 cannot decode byte planes."""
        return 2 if self.planes else 1


LOCATIONS = Format("locations", 2, LocationTables, version_for=LocationTables.version)


class Locations:
    def __init__(self, tables: LocationTables) -> None:
        self.tables = tables
        self.packs = tables.packs
        self.pack = view_u32(tables.pack)
        self.offset = view_u32(tables.offset)
        self.length = view_u32(tables.length)
        self.order = view_u32(tables.order)

    @classmethod
    def of(cls, places: Sequence[Location]) -> "Locations":
        """Packs are numbered as they first appear, so that `order` stays close to the order of chunk IDs."""
        numbers = {pack: number for number, pack in enumerate(dict.fromkeys(place.pack for place in places))}
        order = sorted(
            range(len(places)), key=lambda chunk_id: (numbers[places[chunk_id].pack], places[chunk_id].offset)
        )
        planes = bytes(place.planes for place in places)
        return cls(
            LocationTables(
                packs=list(numbers),
                pack=pack_u32(numbers[place.pack] for place in places),
                offset=pack_u32(place.offset for place in places),
                length=pack_u32(place.length for place in places),
                order=pack_u32(order),
                planes=planes if any(planes) else b"",
            )
        )

    def __len__(self) -> int:
        return len(self.pack)

    def extent(self, pack: Digest) -> int:
        """Return the offset just past the last of these chunks in a pack, or 0."""
        if pack not in self.packs:
            return 0
        last = self.order[bisect.bisect_right(self.order, self.packs.index(pack), key=self.pack.__getitem__) - 1]
        return self.offset[last] + self.length[last]

    def __getitem__(self, chunk_id: int) -> Location:
        planes = self.tables.planes[chunk_id : chunk_id + 1] == b"\1"
        return Location(self.packs[self.pack[chunk_id]], self.offset[chunk_id], self.length[chunk_id], planes)
