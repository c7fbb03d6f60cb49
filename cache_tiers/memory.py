"""The memory tier: the chunks used last, bounded in bytes."""

import threading

import cachetools

from cache_tiers.digest import Digest

# What Python spends on an entry beside its bytes.
_OVERHEAD = 400
_PASSING = 8 << 20
_AWAITED = 72 << 20
# A reader that has not come for a chunk after this many seconds has stopped.
_AWAITED_SECONDS = 10


def _cost(data: bytes) -> int:
    return len(data) + _OVERHEAD


class Memory:
    """Holds checked chunks and, when the disk has no room for them, chunks still in their stored form."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self._lock = threading.Lock()
        passing, awaited = min(limit // 8, _PASSING), min(limit // 3, _AWAITED)
        self._chunks: cachetools.LRUCache[bytes, bytes] = cachetools.LRUCache(limit - passing - awaited, _cost)
        self._awaited: cachetools.TTLCache[bytes, bytes] = cachetools.TTLCache(
            awaited, _AWAITED_SECONDS, getsizeof=_cost
        )
        self._passing: cachetools.LRUCache[bytes, bytes] = cachetools.LRUCache(passing, _cost)

    @property
    def used(self) -> int:
        with self._lock:
            return int(self._chunks.currsize + self._passing.currsize + self._awaited.currsize)

    def get(self, digest: Digest) -> bytes | None:
        with self._lock:
            if (data := self._awaited.pop(digest, None)) is None:
                return self._chunks.get(digest) or self._passing.get(digest)
        self.put(digest, data, passing=True)
        return data

    def can_await(self, size: int) -> bool:
        """Whether `put_awaited` would push out nothing that is still to be read."""
        with self._lock:
            return self._awaited.currsize + size + _OVERHEAD <= self._awaited.maxsize

    def put_awaited(self, digest: Digest, data: bytes) -> None:
        """Hold a chunk that a sequential reader is about to ask for, until it does."""
        with self._lock:
            self._awaited[digest] = data

    def put(self, digest: Digest, data: bytes, passing: bool = False) -> None:
        """Chunks that are `passing` have a small share of their own, so that one long read does not flush the rest."""
        chunks = self._passing if passing and _cost(data) <= self._passing.maxsize else self._chunks
        if _cost(data) <= chunks.maxsize:
            with self._lock:
                chunks[digest] = data

    def has_stored(self, digest: Digest) -> bool:
        return digest + b"z" in self._chunks

    def get_stored(self, digest: Digest) -> bytes | None:
        return self.get(digest + b"z")

    def put_stored(self, digest: Digest, stored: bytes) -> None:
        self.put(digest + b"z", stored)

    def drop_stored(self, digest: Digest) -> None:
        with self._lock:
            self._chunks.pop(digest + b"z", None)
