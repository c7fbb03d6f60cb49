"""Segments: files in the disk tier that each hold the chunks of one fetch, as they are stored, behind their own table.

They describe themselves, so the map from chunk to segment is never stored and cannot go stale. A whole file of several
chunks has such a table beside it, its *chunk list*, so that other files can take chunks from it.
"""

import itertools
import os
import struct
from array import array
from collections.abc import Mapping
from typing import Generic, TypeVar

from cache_tiers.digest import Buffer, Digest
from cache_tiers.errors import Damaged
from cache_tiers.locations import ChunkTable, FileContent

K = TypeVar("K", int, Digest)

_MAGIC = b"casfs segment 1\n"
_LIST_MAGIC = b"casfs chunks 1\n\0"
_HEAD = struct.Struct("<16sI")
_ROW = struct.Struct("<32sI")

Table = list[tuple[Digest, int]]
"""Each chunk's digest and stored length, in file order."""


def chunk_key(digest: Digest) -> int:
    """64 bits are enough to find a chunk by: whatever is found is checked against the whole digest."""
    return int.from_bytes(digest[:8], "little")


def encode_segment(chunks: Mapping[Digest, Buffer]) -> list[Buffer]:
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


def chunk_list(chunks: ChunkTable, content: FileContent) -> bytes:
    rows = (_ROW.pack(chunks.digest(chunk_id), chunks.sizes[chunk_id]) for chunk_id in content.chunk_ids)
    return _HEAD.pack(_LIST_MAGIC, len(content.head)) + b"".join(rows)


def decode_chunk_list(data: bytes) -> tuple[Table, int]:
    """Return the table, and the offset of its first chunk in the file."""
    if not data.startswith(_LIST_MAGIC) or len(data) % _ROW.size != _HEAD.size:
        raise Damaged("a chunk list is damaged")
    return list(_ROW.iter_unpack(data[_HEAD.size :])), _HEAD.unpack_from(data)[1]


class ChunkMap(Generic[K]):
    """Where each chunk lies, among segments or among whole files, as one packed number."""

    def __init__(self) -> None:
        self._places: dict[int, int] = {}
        self._numbers: dict[K, int] = {}
        self._owners: dict[int, K] = {}
        self._serial = itertools.count(1)
        self.keys: dict[K, array[int]] = {}
        """The keys of the chunks in each segment or file."""

    def __contains__(self, digest: Digest) -> bool:
        return chunk_key(digest) in self._places

    def add(self, owner: K, table: Table, offset: int) -> None:
        """`offset` is where the first chunk lies."""
        self.remove(owner)
        number = self._numbers[owner] = next(self._serial)
        self._owners[number] = owner
        keys = self.keys[owner] = array("Q", (chunk_key(digest) for digest, _ in table))
        for key, (_, length) in zip(keys, table, strict=True):
            self._places[key] = number << 72 | offset << 24 | length
            offset += length

    def find(self, digest: Digest) -> tuple[K, int, int] | None:
        """Return the segment or file that holds the chunk, and the chunk's offset and length in it."""
        place = self._places.get(chunk_key(digest), 0)
        owner = self._owners.get(place >> 72)
        return None if owner is None else (owner, place >> 24 & (1 << 48) - 1, place & 0xFFFFFF)

    def drop_chunk(self, digest: Digest) -> None:
        self._places.pop(chunk_key(digest), None)

    def remove(self, owner: K) -> None:
        number = self._numbers.pop(owner, 0)
        self._owners.pop(number, None)
        for key in self.keys.pop(owner, ()):
            if self._places.get(key, 0) >> 72 == number:
                self._places.pop(key, None)
