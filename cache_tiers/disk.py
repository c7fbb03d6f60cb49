"""The disk tier: segments, whole files and documents, under one limit and one order of eviction.

Space is booked before it is written, so the limit holds under load. Everything is written under another name and then
renamed. Any thread may call any method.
"""

import contextlib
import errno
import itertools
import os
import threading
import time
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Protocol

import structlog

from cache_tiers.counters import Counters
from cache_tiers.digest import Digest
from cache_tiers.ledger import Ledger, Need
from cache_tiers.segments import ChunkMap, encode_segment

Key = int | Digest | str
"""A segment's number, a whole file's digest, or a document's name."""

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


def footprint(size: int) -> int:
    """Whole blocks, and a directory entry."""
    return -(-size // 4096) * 4096 + 128


class Disk:
    def __init__(self, root: Path, limit: int, needs: Needs, counters: Counters) -> None:
        self.root = root
        self.limit = limit
        self.files = root / "files"
        self.lock = threading.RLock()
        self.ledger: Ledger[Key] = Ledger(self._need)
        self.chunks = ChunkMap()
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
        self._readers: dict[Key, int] = {}
        """What is open is not evicted, as it would keep its blocks until it is closed."""
        self._spared: set[Key] = set()
        for name in ("files", "segments", "documents", "partial"):
            (root / name).mkdir(mode=0o700, parents=True, exist_ok=True)

    @property
    def used(self) -> int:
        return self.ledger.used + self._booked

    def path(self, key: Key) -> str:
        if isinstance(key, bytes):
            return f"{self.root}/files/{key.hex()}"
        return f"{self.root}/{'segments' if isinstance(key, int) else 'documents'}/{key}"

    def has(self, key: Key) -> bool:
        with self.lock:
            return key in self.ledger

    def touch(self, *keys: Key) -> int:
        """Note a use of each. Return the space that they take."""
        with self.lock:
            self.touched.update(dict.fromkeys(keys, time.time_ns()))
            return sum(map(self.ledger.touch, keys))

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
                    self.ledger.touch(key)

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
            if number in self.ledger:
                self.chunks.add(number, table)
                self.generation += 1
        return True

    def write_file(self, digest: Digest, size: int, pieces: Iterable[bytes]) -> bool:
        """`pieces` raises, at the latest at its end, unless it is the file that `digest` names."""
        return size <= self.limit * KEPT_SHARE and self._write(digest, size, pieces)

    def write_document(self, name: str, data: bytes) -> bool:
        """Nothing can be mounted without its documents, so they are written even past the limit."""
        return self._write(name, len(data), [data])

    def drop(self, key: Key) -> int:
        with self.lock:
            with contextlib.suppress(OSError):
                os.unlink(self.path(key))
            if isinstance(key, int):
                self.chunks.drop_segment(key)
            self.generation += 1
            return self.ledger.remove(key) or 0

    def evict(self, down_to: int, up_to: Need = Need.LOOSE) -> bool:
        while self.used > down_to:
            with self.lock:
                if (victim := self.ledger.next_victim(up_to)) is None:
                    return False
                self._counters.evicted_bytes += self.drop(victim)
                self._counters.evictions += 1
        return True

    def reconsider(self) -> None:
        with self.lock:
            self.ledger.reconsider()

    def _need(self, key: Key) -> Need:
        if key in self._readers:
            self._spared.add(key)
            return Need.KEPT
        if isinstance(key, int):
            return self._needs.of_chunks(self.chunks.keys[key]) if key in self.chunks.keys else Need.RUNNING
        return self._needs.of_file(key) if isinstance(key, bytes) else self._needs.of_document(key)

    def _book(self, key: Key, space: int) -> bool:
        while True:
            fits = self.evict(self.limit - space)
            if not fits:
                ceiling = self.limit * KEPT_SHARE if isinstance(key, bytes) else self.limit
                fits = self.ledger.kept + space <= ceiling and self.evict(self.limit - space, Need.RUNNING)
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
                # A whole file is never replaced: the kernel may hold the old one, unseen by the ledger.
                if isinstance(key, bytes) and key in self.ledger:
                    os.unlink(partial)
                else:
                    os.rename(partial, self.path(key))
                    self.ledger.add(key, space)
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
