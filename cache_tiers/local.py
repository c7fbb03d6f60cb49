"""The chunks that this node holds, in memory, in segments or inside whole files. Each is checked as it is taken.

Most of a fetched window is never read, so checking chunks on arrival would spend a start's CPU for nothing.
"""

import contextlib
import time
from collections import deque
from collections.abc import Iterator

from cache_tiers.counters import Counters
from cache_tiers.digest import Digest
from cache_tiers.disk.tier import Disk
from cache_tiers.errors import Damaged
from cache_tiers.memory import Memory
from cache_tiers.packs import decode_chunk

InFile = tuple[Digest, int]
"""A whole file that has the chunk, if it is on the disk, and the chunk's offset in it."""


class LocalChunks:
    """Any thread may call any method. Only `get` and `drop` block."""

    def __init__(self, memory: Memory, disk: Disk, counters: Counters) -> None:
        self._memory = memory
        self._disk = disk
        self._counters = counters
        self.damaged: deque[tuple[float, Digest]] = deque(maxlen=64)
        """The last chunks that were found damaged, and when."""

    def holds(self, digest: Digest) -> bool:
        return self.is_on_disk(digest) or self._memory.has_stored(digest)

    def is_on_disk(self, digest: Digest) -> bool:
        disk = self._disk
        return digest in disk.chunks or digest in disk.file_chunks or disk.has(digest)

    def may_hold(self, digest: Digest, in_file: InFile) -> bool:
        return self.holds(digest) or self._disk.has(in_file[0]) or not self._disk.loaded

    def peek(self, digest: Digest, size: int, in_file: InFile) -> bytes | None:
        """Return a chunk from the disk tier if the page cache has it."""
        for key, offset, length in self._places(digest, size, in_file):
            if stored := self._disk.read_cached(key, offset, length):
                with contextlib.suppress(Damaged):
                    return decode_chunk(stored, digest, size)
            break
        return None

    def get(self, digest: Digest, size: int, in_file: InFile | None = None) -> bytes | None:
        """Whatever is found damaged on the way is dropped."""
        if data := self._memory.get(digest):
            return data
        for key, offset, length in self._places(digest, size, in_file):
            try:
                if (stored := self._disk.read(key, offset, length)) is not None:
                    return decode_chunk(stored, digest, size)
            except Damaged:
                if isinstance(key, int):
                    self.drop(digest)
                    continue
                self._disk.drop_damaged(key)
        try:
            return decode_chunk(stored, digest, size) if (stored := self._memory.get_stored(digest)) else None
        except Damaged:
            self.drop(digest)
            return None

    def drop(self, digest: Digest) -> None:
        """Forget a damaged chunk."""
        self._counters.errors["damaged"] += 1
        self.damaged.append((time.monotonic(), digest))
        self._disk.chunks.drop_chunk(digest)
        self._memory.drop_stored(digest)

    def _places(self, digest: Digest, size: int, in_file: InFile | None) -> Iterator[tuple[int | Digest, int, int]]:
        disk = self._disk
        if in_file and (disk.has(in_file[0]) or not disk.loaded):
            yield *in_file, size
        if in_segment := disk.chunks.find(digest):
            yield in_segment
        if elsewhere := disk.file_chunks.find(digest):
            yield elsewhere
        if disk.has(digest):
            yield digest, 0, size
