"""The disk tier: segments, whole files, partial files and documents, under one limit and one order of eviction.

Space is booked before it is written, so the limit holds under load. Everything is written under another name and then
renamed. Any thread may call any method. `has`, `touch`, `reconsider` and `read_cached` wait for neither the lock nor
the disk, and are all that the thread which answers FUSE may call.
"""

import contextlib
import errno
import itertools
import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Protocol

import structlog

from cache_tiers.counters import Counters
from cache_tiers.digest import Digest
from cache_tiers.disk import seals
from cache_tiers.disk.eviction import EvictionOrder, Need
from cache_tiers.disk.page_cache import read_cached
from cache_tiers.disk.partials import Block, PartialFiles
from cache_tiers.disk.segments import ChunkMap, chunk_key, data_start, decode_chunk_list, encode_segment
from cache_tiers.disk.space import Room, footprint, room_above
from cache_tiers.disk.volume import Volume
from cache_tiers.disk.writing import write_new
from cache_tiers.locations import FileContent

Key = int | Digest | str | Block
"""A segment's number, a whole file's digest, a document's name, or a block."""

KEPT_SHARE = 0.75
"""Whole files that cannot be evicted stop here, which leaves room for the windows of images larger than the cache."""
_MAX_RESERVE = 64 << 20
_SPARE_INODES = 64
"""Whole files leave this many above the floor, for the segments of running images and the records of mounts."""

log = structlog.get_logger()


class Needs(Protocol):
    def of_file(self, digest: Digest) -> Need: ...
    def of_chunks(self, keys: Iterable[int]) -> Need: ...
    def of_document(self, name: str) -> Need: ...
    def of_stretch(self, digest: Digest, offset: int, length: int) -> Need:
        """The need for this part of a file that is not whole."""

    def disputes(self, digest: Digest, chunk_list: bytes) -> bool:
        """Whether an image in use lists other chunks for this file."""


class Disk:
    def __init__(self, root: Path, limit: int, needs: Needs, counters: Counters, min_free: int = 0) -> None:
        self.root = root
        self.size = limit
        """The limit as it was set."""
        self.limit = limit
        """`size`, or less when that would not leave `min_free` on the file system."""
        self.min_free = min_free
        if min_free and (space := os.statvfs(root.parent)).f_blocks:
            self.limit = min(max(space.f_blocks * space.f_frsize - min_free, 0), limit)
        self.files = root / "files"
        self.damaged = root / "damaged"
        """Damaged whole files that a mount may hold. They are not counted, as they soon go or come back."""
        self.on_damaged: Callable[[], None] = lambda: None
        self.lock = threading.RLock()
        self.order: EvictionOrder[Key] = EvictionOrder(self._need)
        self.chunks: ChunkMap[int] = ChunkMap()
        self.file_chunks: ChunkMap[Digest] = ChunkMap()
        self.partials = PartialFiles(self)
        self.numbers = itertools.count(1)
        self.loaded = False
        """Until what is there has been counted, nothing is added."""
        self.generation = 0
        self.losses = 0
        """Rises when data has gone that was not evicted."""
        self.touched: dict[Key, int] = {}
        self.unsynced: set[Digest] = set()
        self.suspects: dict[Digest, int] = {}
        """Whole files that must be hashed before they are trusted. Each has the time of the latest doubt."""
        self.own_opens: set[Digest] = set()
        """Whole files that we have just opened ourselves, which a watcher must not count as a container's opens."""
        self._needs = needs
        self._counters = counters
        self._booked = 0
        self._files_evicted = 0
        self._recent: dict[Key, None] = {}
        """Uses that the order of eviction has yet to take in, oldest first."""
        self._needs_lessened = False
        self._readers: dict[Key, int] = {}
        """What is open is not evicted, as it would keep its blocks until it is closed."""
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

    @property
    def used(self) -> int:
        return self.order.used + self._booked

    @property
    def how_to_grow(self) -> str:
        return "raise --cache-size" if self.limit == self.size else "free some disk, or lower --min-free"

    def path(self, key: int | Digest | str) -> str:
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
    def opened(self, key: int | Digest | str) -> Iterator[int]:
        """Give a descriptor to read from. Raises `OSError`."""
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
        """Like `read`, but return None too unless the page cache has all that it takes."""
        if data := read_cached(self.path(key), offset, length):
            self.touch(key)
        if isinstance(key, bytes):
            self.own_opens.add(key)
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
        """A download checks each chunk but not the file's own digest, so it is right only for the same chunk list."""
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
        """Return False if it had gone already."""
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

    def evict(self, down_to: int, up_to: Need = Need.LOOSE) -> bool:
        return self._evict_while(lambda: self.used > down_to, up_to)

    def free_inodes(self, count: int, up_to: Need, min_free: int = 0) -> bool:
        """Evict until this many inodes are free above the floor that goes with `min_free`."""
        # XFS frees inodes a moment later, so the files are counted here too.
        enough = self._files_evicted + count - self._room(min_free).inodes
        return self._evict_while(lambda: self._files_evicted < enough and self._room(min_free).inodes < count, up_to)

    def _evict_while(self, short: Callable[[], bool], up_to: Need) -> bool:
        with self.lock:
            if self._needs_lessened:
                self._needs_lessened = False
                self.order.reconsider()
            for key in list(self._recent):
                self._recent.pop(key, None)
                self.order.touch(key)
        while short():
            with self.lock:
                if (victim := self.order.next_victim(up_to)) is None:
                    return False
                self._counters.evicted_bytes += self.drop(victim)
                self._counters.evictions += 1
                self._files_evicted += not isinstance(victim, Block)
        return True

    def fit(self) -> None:
        """Evict down to the limit, which falls as others write to the file system."""
        self._measure(0, Need.RUNNING)
        if self.used > self.limit:
            self.evict(self.limit, Need.RUNNING)

    def make_spare_room(self, space: int) -> bool:
        """Make room for a second copy of what is here, at no cost to the images in use.

        A reserve is left, or the next small write would evict chunks of which there is no other copy.
        """
        has_inodes = self._measure(_SPARE_INODES, Need.LOOSE)
        most = self.limit - min(self.limit // 20, _MAX_RESERVE) - space
        return has_inodes and most >= 0 and self.evict(most)

    def reconsider(self) -> None:
        """Some of what was needed may no longer be."""
        self._needs_lessened = True

    @contextlib.contextmanager
    def booked(self, key: Key, space: int) -> Iterator[bool]:
        """Give whether there is room to write this much. An `OSError` ends the block, and is counted."""
        if not self.loaded or not self._book(key, space):
            yield False
            return
        try:
            yield True
        except OSError as error:
            self.write_failed(error, space)
        finally:
            with self.lock:
                self._booked -= space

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

    def _room(self, min_free: int) -> Room:
        try:
            return room_above(self.root, min_free)
        except OSError:
            return Room()

    def _measure(self, inodes: int, up_to: Need) -> bool:
        """Set `limit` by the free space, and evict for this many inodes. Return whether they are free."""
        if not self.loaded:
            return True
        with self.lock:
            room = self._room(self.min_free)
            if self.min_free:
                self.limit = int(min(max(self.order.used + room.bytes, 0), self.size))
        return room.inodes >= inodes or self.free_inodes(inodes, up_to, self.min_free)

    def _book(self, key: Key, space: int) -> bool:
        while True:
            if isinstance(key, bytes):
                # A whole file is made from chunks that are here, and only makes reads faster.
                if not (fits := self.make_spare_room(space)):
                    return False
            else:
                if not self._measure(1, Need.RUNNING) and isinstance(key, int):
                    return False
                fits = self.evict(self.limit - space) or (
                    self.order.kept + space <= self.limit and self.evict(self.limit - space, Need.RUNNING)
                )
            with self.lock:
                if self.used + space <= self.limit or isinstance(key, str):
                    self._booked += space
                    return True
            if not fits:
                return False

    def _write(self, key: int | Digest | str, size: int, pieces: Iterable[bytes]) -> bool:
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

    def write_failed(self, error: OSError, space: int = 0) -> None:
        if self._counters.errors["disk"] % 1000 == 0:
            log.warning("cannot write to the cache; serving without it", cache=str(self.root), error=error.strerror)
        self._counters.errors["disk"] += 1
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            self.evict(self.used - min(2 * space, 64 << 20))
