"""Segments: files in the disk tier that each hold the chunks of one fetch, as they are stored, behind their own table.

They describe themselves, so the map from chunk to segment is never stored and cannot go stale.
"""

import os
import struct
from array import array
from collections.abc import Mapping

from cache_tiers.digest import Digest
from cache_tiers.errors import Damaged

_MAGIC = b"casfs segment 1\n"
_HEAD = struct.Struct("<16sI")
_ROW = struct.Struct("<32sI")

Table = list[tuple[Digest, int]]
"""Each chunk's digest and stored length, in file order."""


def chunk_key(digest: Digest) -> int:
    """64 bits are enough to find a chunk by: whatever is found is checked against the whole digest."""
    return int.from_bytes(digest[:8], "little")


def encode_segment(chunks: Mapping[Digest, bytes]) -> list[bytes]:
    rows = (_ROW.pack(digest, len(stored)) for digest, stored in chunks.items())
    return [_HEAD.pack(_MAGIC, len(chunks)) + b"".join(rows), *chunks.values()]


def data_start(count: int) -> int:
    return _HEAD.size + count * _ROW.size


def read_table(path: str) -> Table:
    with open(path, "rb") as file:
        size = os.fstat(file.fileno()).st_size
        magic, count = _HEAD.unpack(file.read(_HEAD.size).ljust(_HEAD.size))
        if magic == _MAGIC and data_start(count) <= size:
            table = list(_ROW.iter_unpack(file.read(count * _ROW.size)))
            if data_start(count) + sum(length for _, length in table) == size:
                return table
    raise Damaged(f"the segment {path} is damaged")


class ChunkMap:
    """Where each chunk lies, as one packed number."""

    def __init__(self) -> None:
        self._places: dict[int, int] = {}
        self.keys: dict[int, array[int]] = {}
        """By segment."""

    def __contains__(self, digest: Digest) -> bool:
        return chunk_key(digest) in self._places

    def add(self, segment: int, table: Table) -> None:
        keys = self.keys[segment] = array("Q", (chunk_key(digest) for digest, _ in table))
        offset = data_start(len(table))
        for key, (_, length) in zip(keys, table, strict=True):
            self._places[key] = segment << 56 | offset << 24 | length
            offset += length

    def find(self, digest: Digest) -> tuple[int, int, int] | None:
        """Return the segment, offset and length."""
        if (place := self._places.get(chunk_key(digest))) is None:
            return None
        return place >> 56, place >> 24 & 0xFFFFFFFF, place & 0xFFFFFF

    def drop_chunk(self, digest: Digest) -> None:
        self._places.pop(chunk_key(digest), None)

    def drop_segment(self, segment: int) -> None:
        for key in self.keys.pop(segment, ()):
            if self._places.get(key, 0) >> 56 == segment:
                self._places.pop(key, None)
