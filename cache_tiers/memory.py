"""The memory tier: the chunks used last, bounded in bytes."""

import threading

import cachetools

from cache_tiers.digest import Digest

# What Python spends on an entry beside its bytes.
_OVERHEAD = 400
_STREAMED = 8 << 20
_MOST_LENT = 0.6


def _cost(data: bytes) -> int:
    return len(data) + _OVERHEAD


class Memory:
    """Holds checked chunks and, when the disk has no room for them, chunks still in their stored form.

    `get` and `put` do not wait for the lock unless told to. While it is taken, they miss or keep nothing.
    """

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self._lock = threading.Lock()
        streamed = min(limit // 8, _STREAMED)
        self._chunks: cachetools.LRUCache[bytes, bytes] = cachetools.LRUCache(limit - streamed, _cost)
        self._streamed: cachetools.LRUCache[bytes, bytes] = cachetools.LRUCache(streamed, _cost)
        self._lent = 0

    @property
    def used(self) -> int:
        return int(self._chunks.currsize + self._streamed.currsize) + self._lent

    def get(self, digest: Digest, wait: bool = False) -> bytes | None:
        if not self._lock.acquire(wait):
            return None
        try:
            return self._chunks.get(digest) or self._streamed.get(digest)
        finally:
            self._lock.release()

    def put(self, digest: Digest, data: bytes, streaming: bool = False, wait: bool = False) -> None:
        """Chunks of a `streaming` reader go into a small part of their own, so that they do not push out the others."""
        chunks = self._streamed if streaming and _cost(data) <= self._streamed.maxsize else self._chunks
        if _cost(data) <= chunks.maxsize and self._lock.acquire(wait):
            chunks[digest] = data
            self._fit()
            self._lock.release()

    def lend(self, size: int) -> bool:
        """Give up room to a download that keeps its chunks in memory. Return False if too much has been lent."""
        with self._lock:
            if self._lent + size > self._chunks.maxsize * _MOST_LENT:
                return False
            self._lent += size
            self._fit()
        return True

    def take_back(self, size: int) -> None:
        with self._lock:
            self._lent -= size

    def _fit(self) -> None:
        while self._chunks and self._chunks.currsize + self._lent > self._chunks.maxsize:
            self._chunks.popitem()

    def has_stored(self, digest: Digest) -> bool:
        return digest + b"z" in self._chunks

    def get_stored(self, digest: Digest) -> bytes | None:
        return self.get(digest + b"z", wait=True)

    def put_stored(self, digest: Digest, stored: bytes) -> None:
        self.put(digest + b"z", stored, wait=True)

    def drop_stored(self, digest: Digest) -> None:
        with self._lock:
            self._chunks.pop(digest + b"z", None)
