"""The memory tier: the chunks used last, bounded in bytes."""

import threading

import cachetools

from cache_tiers.digest import Digest

# What Python spends on an entry beside its bytes.
_OVERHEAD = 400


class Memory:
    """Holds checked chunks and, when the disk has no room for them, chunks still in their stored form."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self._lock = threading.Lock()
        self._chunks: cachetools.LRUCache[bytes, bytes] = cachetools.LRUCache(limit, lambda data: len(data) + _OVERHEAD)

    @property
    def used(self) -> int:
        return int(self._chunks.currsize)

    def get(self, digest: Digest) -> bytes | None:
        with self._lock:
            return self._chunks.get(digest)

    def put(self, digest: Digest, data: bytes) -> None:
        if len(data) + _OVERHEAD <= self.limit:
            with self._lock:
                self._chunks[digest] = data

    def has_stored(self, digest: Digest) -> bool:
        return digest + b"z" in self._chunks

    def get_stored(self, digest: Digest) -> bytes | None:
        return self.get(digest + b"z")

    def put_stored(self, digest: Digest, stored: bytes) -> None:
        self.put(digest + b"z", stored)

    def drop_stored(self, digest: Digest) -> None:
        with self._lock:
            self._chunks.pop(digest + b"z", None)
