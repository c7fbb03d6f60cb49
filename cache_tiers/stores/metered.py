"""A store that counts the requests made of it and the bytes that they bring."""

import contextlib
from collections.abc import Iterator

from cache_tiers.counters import Counters
from cache_tiers.stores.base import ObjectInfo, Pieces, Store


class MeteredStore(Store):
    def __init__(self, store: Store, counters: Counters) -> None:
        self.url = store.url
        self.unmetered = store
        self._counters = counters

    def _request(self) -> Store:
        self._counters.store_requests += 1
        return self.unmetered

    def stream(self, key: str, start: int = 0, length: int | None = None) -> Pieces:
        with contextlib.closing(self._request().stream(key, start, length)) as pieces:
            for piece in pieces:
                self._counters.store.bytes += len(piece)
                yield piece

    def put(self, key: str, data: bytes) -> None:
        self._request().put(key, data)

    def delete(self, key: str) -> None:
        self._request().delete(key)

    def stat(self, key: str) -> ObjectInfo:
        return self._request().stat(key)

    def list(self, prefix: str) -> Iterator[ObjectInfo]:
        return self._request().list(prefix)
