"""Keeps the disk tier within its limit and above its file system's floor, by evicting.

Space is booked before it is written, so the limit holds under load. Any thread may call any method.
"""

import abc
import contextlib
import errno
import os
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import structlog

from cache_tiers.counters import Counters
from cache_tiers.digest import Digest
from cache_tiers.disk.eviction import EvictionOrder, Need
from cache_tiers.disk.space import Room, room_above

_MAX_RESERVE = 64 << 20
_SPARE_INODES = 64
"""Whole files leave this many inodes above the floor, for running images' segments and the records of mounts."""

log = structlog.get_logger()


class Block(NamedTuple):
    """A part of a partial file, which is counted and evicted by itself."""

    digest: Digest
    number: int


Key = int | Digest | str | Block
"""A segment's number, a whole file's digest, a document's name, or a block."""


class Budget(abc.ABC):
    """Counts entries by their keys. A subclass knows what they hold, and how to delete them."""

    def __init__(self, root: Path, limit: int, counters: Counters, min_free: int) -> None:
        self.root = root
        self.size = limit
        """The limit that the user configured."""
        self.limit = limit
        """The limit in force: `size`, or less if that would not leave `min_free` on the file system."""
        self.min_free = min_free
        if min_free and (space := os.statvfs(root.parent)).f_blocks:
            self.limit = min(max(space.f_blocks * space.f_frsize - min_free, 0), limit)
        self.lock = threading.RLock()
        self.order: EvictionOrder[Key] = EvictionOrder(self._need)
        self.loaded = False
        """Whether the files already on the disk have been counted. Nothing is written before that."""
        self.generation = 0
        self.touched: dict[Key, int] = {}
        self._counters = counters
        self._booked = 0
        self._files_evicted = 0
        self._recent: dict[Key, None] = {}
        """The entries used since the order of eviction was last updated, oldest first."""
        self._needs_lessened = False

    @abc.abstractmethod
    def drop(self, key: Key) -> int:
        """Delete an entry, and return the space that it took."""

    @abc.abstractmethod
    def _need(self, key: Key) -> Need:
        """Return how much an entry is needed, which decides its place in the order of eviction."""

    @property
    def used(self) -> int:
        return self.order.used + self._booked

    @property
    def how_to_grow(self) -> str:
        return "raise --cache-size" if self.limit == self.size else "free some disk, or lower --min-free"

    def has(self, key: Key) -> bool:
        return key in self.order

    def touch(self, *keys: Key) -> int:
        """Mark these entries as just used, without waiting for the lock. Return the space that they take."""
        now, space = time.time_ns(), 0
        for key in keys:
            if size := self.order.size(key):
                self._recent.pop(key, None)
                self._recent[key], self.touched[key] = None, now
                space += size
        return space

    def reconsider(self) -> None:
        """Call when an image is released, so that the next eviction asks again which entries are needed."""
        self._needs_lessened = True

    @contextlib.contextmanager
    def booked(self, key: Key, space: int) -> Iterator[bool]:
        """Reserve space for a write, and yield whether there was room. An `OSError` is counted and suppressed."""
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

    def make_spare_room(self, space: int) -> bool:
        """Make room for a second copy of what is here, at no cost to the images in use.

        A reserve is left, or the next small write would evict chunks of which there is no other copy.
        """
        has_inodes = self._measure(_SPARE_INODES, Need.LOOSE)
        most = self.limit - min(self.limit // 20, _MAX_RESERVE) - space
        return has_inodes and most >= 0 and self.evict(most)

    def fit(self) -> None:
        """Evict down to the limit, which falls as others write to the file system."""
        self._measure(0, Need.RUNNING)
        if self.used > self.limit:
            self.evict(self.limit, Need.RUNNING)

    def evict(self, down_to: int, up_to: Need = Need.LOOSE) -> bool:
        return self._evict_while(lambda: self.used > down_to, up_to)

    def free_inodes(self, count: int, up_to: Need, min_free: int = 0) -> bool:
        """Evict until this many inodes are free above the floor that goes with `min_free`."""
        # XFS frees an inode some time after its file is deleted, so count the evicted files here too.
        enough = self._files_evicted + count - self._room(min_free).inodes
        return self._evict_while(lambda: self._files_evicted < enough and self._room(min_free).inodes < count, up_to)

    def write_failed(self, error: OSError, space: int = 0) -> None:
        if self._counters.errors["disk"] % 1000 == 0:
            log.warning("cannot write to the cache; serving without it", cache=str(self.root), error=error.strerror)
        self._counters.errors["disk"] += 1
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            self.evict(self.used - min(2 * space, 64 << 20))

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

    def _room(self, min_free: int) -> Room:
        try:
            return room_above(self.root, min_free)
        except OSError:
            return Room()

    def _measure(self, inodes: int, up_to: Need) -> bool:
        """Set `limit` from the free space, and evict until this many inodes are free. Return whether they are."""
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
