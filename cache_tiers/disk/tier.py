"""The disk tier: segments, whole files, partial files and documents, under one limit and one order of eviction.

Space is booked before it is written, so the limit holds under load. Everything is written under another name and then
renamed. A partial file is counted and evicted block by block, so one that is larger than the cache streams through it.
 Any thread may call any method.
"""

import contextlib
import errno
import itertools
import os
import threading
import time
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple, Protocol

import structlog

from cache_tiers.counters import Counters
from cache_tiers.digest import Buffer, Digest
from cache_tiers.disk.eviction import EvictionOrder, Need
from cache_tiers.disk.partial import PartialFile, punch_hole, runs
from cache_tiers.disk.segments import ChunkMap, data_start, decode_chunk_list, encode_segment
from cache_tiers.locations import FileContent


class Block(NamedTuple):
    """`Disk.block_size` bytes of a partial file."""

    digest: Digest
    number: int


Key = int | Digest | str | Block
"""A segment's number, a whole file's digest, a document's name, or a block."""

UNSYNCED = 0o400
SYNCED = 0o444
"""A whole file's mode says whether its bytes are known to have reached the disk."""
KEPT_SHARE = 0.75
"""Whole files that cannot be evicted stop here, which leaves room for the windows of images larger than the cache."""
_MAX_VECTOR = 1024

log = structlog.get_logger()


class Needs(Protocol):
    def of_file(self, digest: Digest) -> Need: ...
    def of_chunks(self, keys: Iterable[int]) -> Need: ...
    def of_document(self, name: str) -> Need: ...
    def disputes(self, digest: Digest, chunk_list: bytes) -> bool:
        """Whether an image in use lists other chunks for this file."""


def footprint(size: int) -> int:
    """Whole blocks, and a directory entry."""
    return -(-size // 4096) * 4096 + 128


class Disk:
    def __init__(self, root: Path, limit: int, needs: Needs, counters: Counters) -> None:
        self.root = root
        self.limit = limit
        self.files = root / "files"
        self.lock = threading.RLock()
        self.order: EvictionOrder[Key] = EvictionOrder(self._need)
        self.chunks: ChunkMap[int] = ChunkMap()
        self.file_chunks: ChunkMap[Digest] = ChunkMap()
        self.block_size = min(max(limit // 64 >> 18 << 18, 256 << 10), 16 << 20)
        self.numbers = itertools.count(1)
        self.loaded = False
        """Until what is there has been counted, nothing is added."""
        self.generation = 0
        self.touched: dict[Key, int] = {}
        self.unsynced: set[Digest] = set()
        self.own_opens: set[Digest] = set()
        """Whole files that we have just opened ourselves, which a watcher must not count as a container's opens."""
        self._needs = needs
        self._counters = counters
        self._booked = 0
        self._recent: dict[Key, None] = {}
        """Uses that the order of eviction has yet to take in, oldest first."""
        self._blocks: dict[Digest, set[int]] = {}
        self._partials: dict[Digest, PartialFile] = {}
        self._readers: dict[Key, int] = {}
        """What is open is not evicted, as it would keep its blocks until it is closed."""
        self._spared: set[Key] = set()
        for name in ("files", "segments", "documents", "partial", "chunks"):
            (root / name).mkdir(mode=0o700, parents=True, exist_ok=True)

    @property
    def used(self) -> int:
        return self.order.used + self._booked

    def path(self, key: Key) -> str:
        if isinstance(key, Block):
            return f"{self.root}/partial/{key.digest.hex()}"
        if isinstance(key, bytes):
            return f"{self.root}/files/{key.hex()}"
        return f"{self.root}/{'segments' if isinstance(key, int) else 'documents'}/{key}"

    def chunk_list_path(self, digest: Digest) -> Path:
        return self.root / "chunks" / digest.hex()

    def has(self, key: Key) -> bool:
        return key in self.order

    def touch(self, *keys: Key) -> int:
        """Note a use of each, without waiting for the lock. Return the space that they take."""
        now, space = time.time_ns(), 0
        for key in keys:
            if size := self.order.size(key):
                self._recent.pop(key, None)
                self._recent[key], self.touched[key] = None, now
                space += size
        return space

    @contextlib.contextmanager
    def opened(self, key: Key) -> Iterator[int]:
        """Give a descriptor to read from. Raises `OSError`."""
        with self.lock:
            self._readers[key] = self._readers.get(key, 0) + 1
        try:
            descriptor = os.open(self.path(key), os.O_RDONLY)
            try:
                if isinstance(key, bytes):
                    self.own_opens.add(key)
                yield descriptor
            finally:
                os.close(descriptor)
        finally:
            with self.lock:
                if others := self._readers.pop(key) - 1:
                    self._readers[key] = others
                elif key in self._spared:
                    self._spared.remove(key)
                    self.touch(key)

    def read(self, key: Key, offset: int = 0, length: int | None = None) -> bytes | None:
        """Return unchecked bytes, or None when they are not here."""
        try:
            with self.opened(key) as descriptor:
                data = os.pread(descriptor, os.fstat(descriptor).st_size if length is None else length, offset)
        except OSError as error:
            if error.errno in (errno.ENOENT, errno.EIO, errno.EBADMSG, errno.EUCLEAN):
                self.drop(key)
            return None
        self.touch(key)
        return data

    def read_chunk(self, digest: Digest) -> bytes | None:
        place = self.chunks.find(digest)
        return self.read(*place) if place else None

    def write_segment(self, chunks: Mapping[Digest, bytes]) -> bool:
        if not self.loaded:
            return False
        number = next(self.numbers)
        pieces = encode_segment(chunks)
        table = [(digest, len(stored)) for digest, stored in chunks.items()]
        if not self._write(number, sum(map(len, pieces)), pieces):
            return False
        with self.lock:
            if number in self.order:
                self.chunks.add(number, table, data_start(len(table)))
                self.generation += 1
        return True

    def write_file(self, digest: Digest, size: int, pieces: Iterable[bytes], chunk_list: bytes = b"") -> bool:
        """`pieces` raises, at the latest at its end, unless it is the file that `digest` names."""
        if size > self.limit * KEPT_SHARE or not self._write(digest, size, pieces):
            return False
        with self.lock, contextlib.suppress(OSError):
            if chunk_list and digest in self.order and digest not in self.file_chunks.keys:
                self.chunk_list_path(digest).write_bytes(chunk_list)
                self.add_chunk_list(digest, chunk_list)
                self.order.add(digest, footprint(size) + footprint(len(chunk_list)))
            for number in list(self._blocks.get(digest, ())):
                self.drop(Block(digest, number))
        return True

    def add_chunk_list(self, digest: Digest, chunk_list: bytes) -> None:
        self.file_chunks.add(digest, *decode_chunk_list(chunk_list))

    def open_partial(self, content: FileContent) -> PartialFile | None:
        """Return None if the file is whole already, or the cache cannot be written."""
        with self.lock:
            if not self.loaded or content.digest in self.order:
                return None
            try:
                file = self._partials[content.digest] = PartialFile(self.path(Block(content.digest, 0)), content)
            except OSError as error:
                self._failed(error, 0)
                return None
            return file

    def close_partial(self, file: PartialFile) -> None:
        with self.lock:
            if self._partials.get(digest := file.content.digest) is file:
                del self._partials[digest]
                self._remove_if_empty(digest)
        file.close()

    def partial_size(self, digest: Digest) -> int:
        numbers = list(self._blocks.get(digest, ()))
        return sum(self.order.size(Block(digest, number)) or 0 for number in numbers)

    def has_partial(self, digest: Digest) -> bool:
        return digest in self._blocks

    def touch_partial(self, digest: Digest, offset: int) -> None:
        self.touch(Block(digest, offset // self.block_size))

    def write_partial(self, file: PartialFile, chunks: Mapping[int, Buffer], chunk_list: bytes) -> bool:
        """Write checked chunks. With the last, the file becomes a whole file. Return False if there is no room."""
        content = file.content
        stretches = [range(content.start(run.start), content.ends[run.stop - 1]) for run in runs(chunks)]
        # Each may touch part of a page at both ends.
        space = sum(map(len, stretches)) + 8192 * len(stretches)
        if not self._book(Block(content.digest, 0), space):
            return False
        try:
            file.write(chunks)
        except OSError as error:
            self._failed(error, space)
            return False
        finally:
            with self.lock:
                self._booked -= space
                if content.digest not in self.order:
                    for stretch in stretches:
                        self.count_partial(content.digest, stretch)
                    if not file.missing:
                        self._finish(file, chunk_list)
                self.generation += 1
        return True

    def count_partial(self, digest: Digest, stretch: range) -> None:
        """Call with the lock."""
        size = self.block_size
        start, end = stretch.start & ~4095, stretch.stop + 4095 & ~4095
        for number in range(start // size, -(-end // size)):
            more = min(end, (number + 1) * size) - max(start, number * size)
            self._blocks.setdefault(digest, set()).add(number)
            self.order.add(Block(digest, number), min((self.order.size(Block(digest, number)) or 0) + more, size))

    def drop_if_disputed(self, digest: Digest, chunk_list: bytes) -> None:
        """A download checks each chunk but not the file's own digest, so it is right only for the same chunk list."""
        with self.lock, contextlib.suppress(FileNotFoundError):
            if self.chunk_list_path(digest).read_bytes() != chunk_list:
                self.drop(digest)

    def write_document(self, name: str, data: bytes) -> bool:
        """Nothing can be mounted without its documents, so they are written even past the limit."""
        return self._write(name, len(data), [data])

    def drop(self, key: Key) -> int:
        with self.lock:
            self.generation += 1
            if isinstance(key, Block):
                self._punch(key)
                return self.order.remove(key) or 0
            with contextlib.suppress(OSError):
                os.unlink(self.path(key))
            if isinstance(key, int):
                self.chunks.remove(key)
            elif isinstance(key, bytes):
                self.file_chunks.remove(key)
                with contextlib.suppress(OSError):
                    self.chunk_list_path(key).unlink()
                if key in self.order and (file := self._partials.pop(key, None)):
                    file.discard()
            return self.order.remove(key) or 0

    def evict(self, down_to: int, up_to: Need = Need.LOOSE) -> bool:
        with self.lock:
            for key in list(self._recent):
                self._recent.pop(key, None)
                self.order.touch(key)
        while self.used > down_to:
            with self.lock:
                if (victim := self.order.next_victim(up_to)) is None:
                    return False
                self._counters.evicted_bytes += self.drop(victim)
                self._counters.evictions += 1
        return True

    def reconsider(self) -> None:
        with self.lock:
            self.order.reconsider()

    def _need(self, key: Key) -> Need:
        if key in self._readers:
            self._spared.add(key)
            return Need.KEPT
        if isinstance(key, int):
            return self._needs.of_chunks(self.chunks.keys[key]) if key in self.chunks.keys else Need.RUNNING
        if isinstance(key, Block):
            return min(self._needs.of_file(key.digest), Need.RUNNING)
        if isinstance(key, str):
            return self._needs.of_document(key)
        # Another image may count on the chunks in this file.
        return self._needs.of_file(key) or self._needs.of_chunks(self.file_chunks.keys.get(key, ()))

    def _punch(self, block: Block) -> None:
        offset = block.number * self.block_size
        if file := self._partials.get(block.digest):
            file.evict(offset, self.block_size)
        else:
            with contextlib.suppress(OSError), open(self.path(block), "r+b") as closed:
                punch_hole(closed.fileno(), offset, self.block_size)
        self._blocks.get(block.digest, set()).discard(block.number)
        self._remove_if_empty(block.digest)

    def _remove_if_empty(self, digest: Digest) -> None:
        if not self._blocks.get(digest) and digest not in self._partials:
            self._blocks.pop(digest, None)
            with contextlib.suppress(OSError):
                os.unlink(self.path(Block(digest, 0)))

    def _finish(self, file: PartialFile, chunk_list: bytes) -> None:
        """A file that cannot become whole stays partial, and is served as such."""
        digest, space = file.content.digest, footprint(file.content.size) + footprint(len(chunk_list))
        if self.order.kept + space > self.limit * KEPT_SHARE or self._needs.disputes(digest, chunk_list):
            return
        try:
            self.chunk_list_path(digest).write_bytes(chunk_list)
            os.fchmod(file.descriptor, UNSYNCED)
            os.rename(self.path(Block(digest, 0)), self.path(digest))
        except OSError as error:
            return self._failed(error, 0)
        self.order.add(digest, space)
        for number in self._blocks.pop(digest, ()):
            self.order.remove(Block(digest, number))
        self.unsynced.add(digest)
        self.add_chunk_list(digest, chunk_list)

    def _book(self, key: Key, space: int) -> bool:
        while True:
            fits = self.evict(self.limit - space)
            if not fits:
                ceiling = self.limit * KEPT_SHARE if isinstance(key, bytes) else self.limit
                fits = self.order.kept + space <= ceiling and self.evict(self.limit - space, Need.RUNNING)
            with self.lock:
                if self.used + space <= self.limit or isinstance(key, str):
                    self._booked += space
                    return True
            if not fits:
                return False

    def _write(self, key: Key, size: int, pieces: Iterable[bytes]) -> bool:
        space = footprint(size)
        if not self.loaded or not self._book(key, space):
            return False
        partial = f"{self.root}/partial/{next(self.numbers)}"
        try:
            _write_new(partial, pieces)
            with self.lock:
                # A whole file is never replaced: the kernel may hold the old one, unseen by the order.
                if isinstance(key, bytes) and key in self.order:
                    os.unlink(partial)
                else:
                    os.rename(partial, self.path(key))
                    self.order.add(key, space)
                    if isinstance(key, bytes):
                        self.unsynced.add(key)
                self.generation += 1
        except OSError as error:
            self._failed(error, space)
            return False
        finally:
            with self.lock:
                self._booked -= space
        return True

    def _failed(self, error: OSError, space: int) -> None:
        if self._counters.errors["disk"] % 1000 == 0:
            log.warning("cannot write to the cache; serving without it", cache=str(self.root), error=error.strerror)
        self._counters.errors["disk"] += 1
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            self.evict(self.used - min(2 * space, 64 << 20))


def _batches(pieces: Iterable[bytes]) -> Iterator[list[bytes]]:
    """Joining pieces would touch fresh memory, which costs as much as writing them."""
    batch, size = [], 0
    for piece in pieces:
        batch.append(piece)
        size += len(piece)
        if size >= 2 << 20 or len(batch) == _MAX_VECTOR:
            yield batch
            batch, size = [], 0
    yield batch


def _write_new(path: str, pieces: Iterable[bytes]) -> None:
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, UNSYNCED)
    try:
        for batch in _batches(pieces):
            # Only a full disk makes a write short, and the second attempt then says so.
            if (written := os.writev(descriptor, batch)) < sum(map(len, batch)):
                rest = memoryview(b"".join(batch))[written:]
                while rest:
                    rest = rest[os.write(descriptor, rest) :]
    except BaseException:
        os.unlink(path)
        raise
    finally:
        os.close(descriptor)
