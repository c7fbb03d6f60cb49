"""Streams of bytes in large blocks: a thread that produces them ahead, and readers that cut them up."""

import contextlib
import io
import os
import queue
import threading
from collections.abc import Generator, Iterator
from typing import Any, Protocol

from indexer.sources.base import Body

Blocks = Generator[bytes, None, None]

BLOCK_SIZE = 2 << 20
"""Large, because a thread must win the GIL back after each call that hashes or decompresses a block."""
_BLOCKS_AHEAD = 3


class Stream(Body, Protocol):
    position: int

    def skip(self, size: int, /) -> int:
        """Pass over `size` bytes, or fewer only at the end, and return how many."""


class BlockStream:
    """A `Stream` over blocks of any size, which copies each byte at most once."""

    def __init__(self, blocks: Iterator[bytes]) -> None:
        self.position = 0
        self._blocks = blocks
        self._block = b""
        self._offset = 0

    def read(self, size: int, /) -> bytes:
        start = self._offset
        if start + size > len(self._block):
            return b"".join(self.pieces(size))
        self._offset += size
        self.position += size
        return self._block[start : start + size]

    def skip(self, size: int, /) -> int:
        if self._offset + size > len(self._block):
            return sum(map(len, self.pieces(size)))
        self._offset += size
        self.position += size
        return size

    def pieces(self, size: int) -> Iterator[memoryview]:
        while size:
            if self._offset == len(self._block):
                if (block := next(self._blocks, None)) is None:
                    return
                self._block, self._offset = block, 0
            piece = memoryview(self._block)[self._offset : self._offset + size]
            self._offset += len(piece)
            self.position += len(piece)
            size -= len(piece)
            yield piece


class BlockFile(io.RawIOBase):
    """Blocks as the file object that decompressors want."""

    def __init__(self, blocks: Iterator[bytes]) -> None:
        self._stream = BlockStream(blocks)

    def readable(self) -> bool:
        return True

    def read(self, size: int = -1, /) -> bytes:
        return self._stream.read(size) if size >= 0 else self.readall()

    def readinto(self, buffer: Any, /) -> int:
        view, filled = memoryview(buffer), 0
        for piece in self._stream.pieces(len(view)):
            view[filled : filled + len(piece)] = piece
            filled += len(piece)
        return filled


class FileStream:
    """A `Stream` over a stretch of an open file. It leaves the file's own offset alone, so threads can share one."""

    def __init__(self, descriptor: int, start: int, size: int) -> None:
        self.position = start
        self._descriptor = descriptor
        self._end = start + size

    def read(self, size: int, /) -> bytes:
        data = os.pread(self._descriptor, min(size, self._end - self.position), self.position)
        self.position += len(data)
        return data

    def skip(self, size: int, /) -> int:
        size = min(size, self._end - self.position)
        self.position += size
        return size


def read_blocks(file: Body) -> Blocks:
    while block := file.read(BLOCK_SIZE):
        yield block


def read_ahead(blocks: Blocks) -> Blocks:
    """Run `blocks` in a thread, a few blocks ahead. Its failure is raised here, in its place in the stream."""
    ready: queue.Queue[bytes | BaseException | None] = queue.Queue(_BLOCKS_AHEAD)
    abandoned = threading.Event()

    def produce() -> None:
        last: BaseException | None = None
        try:
            with contextlib.closing(blocks):
                for block in blocks:
                    if abandoned.is_set():
                        return
                    ready.put(block)
        except BaseException as error:
            last = error
        ready.put(last)

    # Never joined: it may be waiting on the network, and an interrupted command must not wait with it.
    threading.Thread(target=produce, name="layer-reader", daemon=True).start()
    try:
        while (item := ready.get()) is not None:
            if isinstance(item, BaseException):
                raise item
            yield item
    finally:
        abandoned.set()
        while not ready.empty():
            ready.get()
