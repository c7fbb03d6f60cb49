"""Counts and evicts partial files block by block, so that a file larger than the cache can stream through it.

Any thread may call any method.
"""

import contextlib
import os
from collections.abc import Callable, Mapping

from cache_tiers.digest import Buffer, Digest
from cache_tiers.disk.budget import Block, Budget
from cache_tiers.disk.partial import PartialFile, punch_hole, runs
from cache_tiers.locations import FileContent

Adopt = Callable[[str, FileContent, bytes], bool]
"""Takes the path of a finished download and its chunk list. Returns whether the download became a whole file."""


class PartialFiles:
    def __init__(self, disk: Budget, adopt: Adopt) -> None:
        self._disk = disk
        self._adopt = adopt
        self.block_size = min(max(disk.limit // 64 >> 18 << 18, 256 << 10), 16 << 20)
        self._blocks: dict[Digest, set[int]] = {}
        self._open: dict[Digest, PartialFile] = {}

    def __contains__(self, digest: Digest) -> bool:
        return digest in self._blocks

    def path(self, digest: Digest) -> str:
        return f"{self._disk.root}/partial/{digest.hex()}"

    def blocks(self, digest: Digest) -> list[Block]:
        return [Block(digest, number) for number in list(self._blocks.get(digest, ()))]

    def size(self, digest: Digest) -> int:
        return sum(self._disk.order.size(block) or 0 for block in self.blocks(digest))

    def touch(self, digest: Digest, offset: int) -> None:
        self._disk.touch(Block(digest, offset // self.block_size))

    def has_room_for_copy(self, content: FileContent) -> bool:
        """Whether a file whose chunks are all here fits beside them, and beside the downloads under way."""
        with self._disk.lock:
            sizes = {digest: file.content.size for digest, file in self._open.items() if not self._disk.has(digest)}
            sizes[content.digest] = content.size
            coming = sum(max(size - self.size(digest), 0) for digest, size in sizes.items())
        return self._disk.make_spare_room(coming)

    def open(self, content: FileContent) -> PartialFile | None:
        """Return None if the file is whole already, or the cache cannot be written."""
        with self._disk.lock:
            if not self._disk.loaded or self._disk.has(content.digest):
                return None
            if earlier := self._open.get(content.digest):
                earlier.close()
            try:
                file = self._open[content.digest] = PartialFile(self.path(content.digest), content)
            except OSError as error:
                self._disk.write_failed(error)
                return None
            return file

    def close(self, file: PartialFile) -> None:
        # Close it before taking it off the list, since eviction waits only for the readers of listed files.
        file.close()
        with self._disk.lock:
            if self._open.get(digest := file.content.digest) is file:
                del self._open[digest]
                self.remove_if_empty(digest)

    def write(self, file: PartialFile, chunks: Mapping[int, Buffer], chunk_list: bytes) -> bool:
        """Write checked chunks, and return False if they were not kept. The last chunk makes the file a whole file."""
        disk, content = self._disk, file.content
        stretches = [range(content.start(run.start), content.ends[run.stop - 1]) for run in runs(chunks)]
        # Each chunk may take part of a page at both of its ends.
        with disk.booked(Block(content.digest, 0), sum(map(len, stretches)) + 8192 * len(stretches)) as room:
            if not room:
                return False
            written = file.write(chunks)
            with disk.lock:
                if self._open.get(content.digest) is file and not disk.has(content.digest):
                    for stretch in written:
                        self.count(content.digest, stretch)
                    if not file.missing and self._adopt(self.path(content.digest), content, chunk_list):
                        file.sealed = True
                        for number in self._blocks.pop(content.digest, ()):
                            disk.order.remove(Block(content.digest, number))
                disk.generation += 1
            return not file.closed
        return False

    def count(self, digest: Digest, stretch: range) -> None:
        """Add written bytes to their blocks' sizes. Hold the disk's lock for this method and those below it."""
        size, order = self.block_size, self._disk.order
        start, end = stretch.start & ~4095, stretch.stop + 4095 & ~4095
        for number in range(start // size, -(-end // size)):
            more = min(end, (number + 1) * size) - max(start, number * size)
            self._blocks.setdefault(digest, set()).add(number)
            order.add(Block(digest, number), min((order.size(Block(digest, number)) or 0) + more, size))

    def punch(self, block: Block) -> None:
        offset = block.number * self.block_size
        if not ((file := self._open.get(block.digest)) and file.evict(offset, self.block_size)):
            with contextlib.suppress(OSError), open(self.path(block.digest), "r+b") as closed:
                punch_hole(closed.fileno(), offset, self.block_size)
        self._blocks.get(block.digest, set()).discard(block.number)
        self.remove_if_empty(block.digest)

    def discard(self, digest: Digest) -> None:
        """Delete a partial file that is no longer needed, because its whole file was dropped or made another way."""
        if file := self._open.pop(digest, None):
            file.close()
        for block in self.blocks(digest):
            self._disk.drop(block)
        self.remove_if_empty(digest)

    def remove_if_empty(self, digest: Digest) -> None:
        if not self._blocks.get(digest) and digest not in self._open:
            self._blocks.pop(digest, None)
            with contextlib.suppress(OSError):
                os.unlink(self.path(digest))
