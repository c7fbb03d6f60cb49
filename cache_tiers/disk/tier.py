"""The disk tier: segments, whole files, partial files and documents, under one limit and one order of eviction.

Everything is written under another name and then renamed. Any thread may call any method. The thread that answers FUSE
may call only `has`, `touch`, `reconsider` and `read_cached`, which wait for neither the lock nor the disk.
"""

import contextlib
import errno
import itertools
import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Protocol

import structlog

from cache_tiers.counters import Counters
from cache_tiers.digest import Buffer, Digest
from cache_tiers.disk import seals
from cache_tiers.disk.blocks import PartialFiles
from cache_tiers.disk.budget import Block, Budget, Key
from cache_tiers.disk.eviction import Need
from cache_tiers.disk.page_cache import read_cached
from cache_tiers.disk.segments import ChunkMap, chunk_key, data_start, decode_chunk_list, encode_segment
from cache_tiers.disk.space import footprint
from cache_tiers.disk.volume import Volume
from cache_tiers.disk.writing import write_new
from cache_tiers.locations import FileContent

KEPT_SHARE = 0.75
"""The share of the cache that unevictable files may take. The rest lets images larger than the cache run."""

log = structlog.get_logger()


class Needs(Protocol):
    def of_file(self, digest: Digest) -> Need: ...
    def of_chunks(self, keys: Iterable[int]) -> Need: ...
    def of_document(self, name: str) -> Need: ...
    def of_stretch(self, digest: Digest, offset: int, length: int) -> Need:
        """Return how much this part of a partial file is needed."""

    def disputes(self, digest: Digest, chunk_list: bytes) -> bool:
        """Whether an image in use lists other chunks for this file."""


class Disk(Budget):
    def __init__(self, root: Path, limit: int, needs: Needs, counters: Counters, min_free: int = 0) -> None:
        super().__init__(root, limit, counters, min_free)
        self.files = root / "files"
        self.damaged = root / "damaged"
        """Damaged whole files that a mount may hold. Their space is not counted, as they are soon mended."""
        self.on_damaged: Callable[[], None] = lambda: None
        self.chunks: ChunkMap[int] = ChunkMap()
        self.file_chunks: ChunkMap[Digest] = ChunkMap()
        self.partials = PartialFiles(self, self.adopt_file)
        self.numbers = itertools.count(1)
        self.losses = 0
        """How often data has been lost to damage or deletion, as opposed to eviction."""
        self.unsynced: set[Digest] = set()
        self.suspects: dict[Digest, int] = {}
        """Whole files that must be hashed before they are trusted, each with the time when it was last suspected."""
        self.own_opens: set[Digest] = set()
        """Whole files that we have just opened ourselves, which a watcher must not count as a container's opens."""
        self._needs = needs
        self._readers: dict[Key, int] = {}
        """An open entry is not evicted, because it would keep its disk blocks until it is closed."""
        self._spared: set[Key] = set()
        self.folders = [root / name for name in ("files", "segments", "documents", "partial", "chunks", "damaged")]
        self.make_folders()
        self.volume = Volume(root)

    def make_folders(self) -> None:
        try:
            for folder in self.folders:
                folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        except OSError as error:
            self.write_failed(error)

    def path(self, key: int | Digest | str) -> str:
        if isinstance(key, bytes):
            return f"{self.root}/files/{key.hex()}"
        return f"{self.root}/{'segments' if isinstance(key, int) else 'documents'}/{key}"

    def chunk_list_path(self, digest: Digest) -> Path:
        return self.root / "chunks" / digest.hex()

    @contextlib.contextmanager
    def opened(self, key: int | Digest | str) -> Iterator[int]:
        """Yield a descriptor to read from. The entry is not evicted meanwhile. Raises `OSError`."""
        with self.lock:
            self._readers[key] = self._readers.get(key, 0) + 1
        try:
            descriptor = os.open(self.path(key), os.O_RDONLY | os.O_NOATIME)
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

    def read(self, key: int | Digest | str, offset: int = 0, length: int | None = None) -> bytes | None:
        """Return unchecked bytes, or None when they are not here."""
        try:
            with self.opened(key) as descriptor:
                data = os.pread(descriptor, os.fstat(descriptor).st_size if length is None else length, offset)
        except OSError as error:
            if error.errno in (errno.ENOENT, errno.EIO, errno.EBADMSG, errno.EUCLEAN):
                self.losses += self.drop(key) > 0
            return None
        self.touch(key)
        return data

    def read_cached(self, key: int | Digest, offset: int, length: int) -> bytes | None:
        """Like `read`, but never wait for the disk: return None unless the page cache has all the bytes."""
        if data := read_cached(self.path(key), offset, length):
            self.touch(key)
        if isinstance(key, bytes):
            self.own_opens.add(key)
        return data

    def write_segment(self, chunks: Mapping[Digest, Buffer]) -> bool:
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
        """Store a whole file. The iterator `pieces` must raise before it ends if its bytes do not match `digest`."""
        if size > self.limit * KEPT_SHARE or not self._write(digest, size, pieces):
            return False
        with self.lock, contextlib.suppress(OSError):
            if digest in self.partials:
                self.partials.discard(digest)
            if chunk_list and digest in self.order and digest not in self.file_chunks.keys:
                self.chunk_list_path(digest).write_bytes(chunk_list)
                self.add_listed_file(digest, size, chunk_list)
        return True

    def adopt_file(self, path: str, content: FileContent, chunk_list: bytes) -> bool:
        """Make a finished download a whole file, if it may be one. Call with the lock. Raises `OSError`."""
        digest = content.digest
        if self.order.kept + content.size > self.limit * KEPT_SHARE or self._needs.disputes(digest, chunk_list):
            return False
        self.chunk_list_path(digest).write_bytes(chunk_list)
        os.chmod(path, seals.UNSYNCED)
        self._place(path, digest, content.size)
        if os.stat(self.path(digest)).st_size != content.size:
            self.suspect(digest)
        self.add_listed_file(digest, content.size, chunk_list)
        return True

    def _place(self, path: str, key: int | Digest | str, size: int) -> None:
        if not isinstance(key, int):
            seals.seal(path, size)
        os.rename(path, self.path(key))
        if isinstance(key, bytes):
            self.unsynced.add(key)

    def add_listed_file(self, digest: Digest, size: int, chunk_list: bytes) -> None:
        self.order.add(digest, footprint(size) + footprint(len(chunk_list)))
        self.file_chunks.add(digest, *decode_chunk_list(chunk_list))

    def drop_if_disputed(self, digest: Digest, chunk_list: bytes) -> None:
        """Drop a downloaded file whose chunk list differs. Only its chunks were checked, and not the file's digest."""
        with self.lock, contextlib.suppress(FileNotFoundError):
            if self.chunk_list_path(digest).read_bytes() != chunk_list:
                self.drop(digest)

    def write_document(self, name: str, data: bytes) -> bool:
        """Nothing can be mounted without its documents, so they are written even past the limit."""
        return self._write(name, len(data), [data])

    def is_unchanged(self, name: str) -> bool:
        """Whether a document is here as it was written."""
        with contextlib.suppress(OSError):
            return self.has(name) and seals.is_sealed(os.stat(self.path(name)))
        return False

    def suspect(self, digest: Digest) -> None:
        """Have a whole file hashed before it is trusted again, by this process or the next."""
        with self.lock:
            self.suspects[digest] = time.monotonic_ns()
            seals.break_seal(self.path(digest))

    def drop_damaged(self, key: int | Digest) -> bool:
        """Take a damaged segment or whole file out of service. Return False if it had gone already."""
        with self.lock:
            if found := os.path.lexists(path := self.path(key)):
                log.warning("found a damaged file in the cache", file=path)
                self._counters.errors["damaged"] += 1
                if isinstance(key, bytes) and self._needs.of_file(key):
                    with contextlib.suppress(OSError):
                        os.rename(path, self.damaged / f"{key.hex()}.{os.stat(path).st_ino}")
                        self.on_damaged()
            self.losses += self.drop(key) > 0
            return found

    def drop(self, key: Key) -> int:
        with self.lock:
            self.generation += 1
            if isinstance(key, Block):
                self.partials.punch(key)
                return self.order.remove(key) or 0
            with contextlib.suppress(OSError):
                os.unlink(self.path(key))
            if isinstance(key, int):
                self.chunks.remove(key)
            elif isinstance(key, bytes):
                self.file_chunks.remove(key)
                self.suspects.pop(key, None)
                with contextlib.suppress(OSError):
                    self.chunk_list_path(key).unlink()
                if key in self.order:
                    self.partials.discard(key)
            return self.order.remove(key) or 0

    def _need(self, key: Key) -> Need:
        if key in self._readers:
            self._spared.add(key)
            return Need.KEPT
        if isinstance(key, int):
            return self._needs.of_chunks(self.chunks.keys[key]) if key in self.chunks.keys else Need.RUNNING
        if isinstance(key, Block):
            return self._needs.of_stretch(key.digest, key.number * (size := self.partials.block_size), size)
        if isinstance(key, str):
            return self._needs.of_document(key)
        # Another image may count on the chunks in this file.
        return self._needs.of_file(key) or self._needs.of_chunks(self.file_chunks.keys.get(key, [chunk_key(key)]))

    def _write(self, key: int | Digest | str, size: int, pieces: Iterable[Buffer]) -> bool:
        with self.booked(key, footprint(size)) as room:
            if not room:
                return False
            write_new(partial := f"{self.root}/partial/{next(self.numbers)}", pieces, seals.UNSYNCED)
            with self.lock:
                # A whole file is never replaced: the kernel may hold the old one, which would then go uncounted.
                if isinstance(key, bytes) and key in self.order:
                    os.unlink(partial)
                else:
                    self._place(partial, key, size)
                    self.order.add(key, footprint(size))
                self.generation += 1
            return True
        return False
