"""The memory tier: the chunks used last, bounded in bytes."""

import threading

import cachetools

from cache_tiers.digest import Digest

# What Python spends on an entry beside its bytes.
_OVERHEAD = 400
_PASSING = 8 << 20


def _cost(data: bytes) -> int:
    return len(data) + _OVERHEAD


class Memory:
    """Holds checked chunks and, when the disk has no room for them, chunks still in their stored form."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self._lock = threading.Lock()
        passing = min(limit // 8, _PASSING)
        self._chunks: cachetools.LRUCache[bytes, bytes] = cachetools.LRUCache(limit - passing, _cost)
        self._passing: cachetools.LRUCache[bytes, bytes] = cachetools.LRUCache(passing, _cost)

    @property
    def used(self) -> int:
        with self._lock:
            return int(self._chunks.currsize + self._passing.currsize)

    def get(self, digest: Digest) -> bytes | None:
        with self._lock:
            return self._chunks.get(digest) or self._passing.get(digest)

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
