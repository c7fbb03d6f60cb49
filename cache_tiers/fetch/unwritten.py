"""Chunks of a download that wait in memory for a sequential reader, so that a slow disk does not hold it up.

A chunk that has been read is dropped, and so never written. One that no reader comes for goes to the disk after all.
"""

import threading
import time
from collections.abc import Mapping
from dataclasses import dataclass

from cache_tiers.digest import Buffer
from cache_tiers.locations import FileContent
from cache_tiers.memory import Memory


@dataclass
class _Chunk:
    data: Buffer
    unread: int
    since: float


class Unwritten:
    """Chunks are named by their position in the file. Any thread may call any method."""

    def __init__(self, content: FileContent, memory: Memory) -> None:
        """The space is borrowed from the `memory` tier."""
        self.skipped = bytearray(len(content.chunk_ids))
        """Chunks that were read from memory and dropped."""
        self.is_open = False
        """Chunks are taken only while something is there to write back those that no reader comes for."""
        self._content = content
        self._memory = memory
        self._lock = threading.Lock()
        self._chunks: dict[int, _Chunk] = {}

    def __contains__(self, position: int) -> bool:
        return position in self._chunks

    def __bool__(self) -> bool:
        return bool(self._chunks)

    def add(self, chunks: Mapping[int, Buffer]) -> bool:
        """Keep checked chunks, whose buffers must not be used again. Return False if they are not taken."""
        with self._lock:
            new = {position: data for position, data in chunks.items() if position not in self._chunks}
            if not (self.is_open and self._memory.lend(sum(map(len, new.values())))):
                return False
            now = time.monotonic()
            self._chunks.update((position, _Chunk(data, len(data), now)) for position, data in new.items())
        return True

    def close_if_empty(self) -> bool:
        with self._lock:
            self.is_open = bool(self._chunks)
            return not self.is_open

    def read(self, position: int, offset: int, length: int) -> memoryview | None:
        """Return the part of a chunk that lies within a read of the file."""
        start = self._content.start(position)
        with self._lock:
            if (chunk := self._chunks.get(position)) is None:
                return None
            part = memoryview(chunk.data)[max(offset - start, 0) : offset + length - start]
            chunk.unread -= len(part)
            if chunk.unread <= 0:
                self.skipped[position] = 1
                self._remove(position)
        return part

    def older_than(self, seconds: float) -> dict[int, Buffer]:
        with self._lock:
            since = time.monotonic() - seconds
            return {position: chunk.data for position, chunk in self._chunks.items() if chunk.since <= since}

    def remove(self, chunks: Mapping[int, Buffer]) -> None:
        with self._lock:
            for position in chunks.keys() & self._chunks.keys():
                self._remove(position)

    def _remove(self, position: int) -> None:
        self._memory.take_back(len(self._chunks.pop(position).data))
