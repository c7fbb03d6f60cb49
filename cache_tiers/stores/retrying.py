"""A store that tries again when the one inside it is `Unavailable`, and resumes a body that broke off."""

from collections.abc import Callable, Iterator
from typing import TypeVar

from cache_tiers.errors import NotFound
from cache_tiers.retry import RetryPolicy, resuming
from cache_tiers.stores.base import ObjectInfo, Pieces, Store

T = TypeVar("T")


class RetryingStore(Store):
    def __init__(self, inner: Store, policy: RetryPolicy | None = None) -> None:
        self.url = inner.url
        self._inner = inner
        self._policy = policy or RetryPolicy()
        self._answered = False

    def _call(self, attempt: Callable[[], T]) -> T:
        try:
            result = self._policy.retrying(answered_before=self._answered)(attempt)
        except NotFound:
            self._answered = True
            raise
        self._answered = True
        return result

    def stream(self, key: str, start: int = 0, length: int | None = None) -> Pieces:
        return resuming(lambda done: self._inner.stream(key, start + done, length and length - done), self._call)

    def get(self, key: str, start: int = 0, length: int | None = None) -> bytes:
        if length is not None:
            return super().get(key, start, length)
        # A document may be replaced between attempts, and two halves must not be spliced.
        return self._call(lambda: self._inner.get(key, start))

    def put(self, key: str, data: bytes) -> None:
        self._call(lambda: self._inner.put(key, data))

    def delete(self, key: str) -> None:
        self._call(lambda: self._inner.delete(key))

    def keeps_deleted_objects(self) -> bool:
        return self._inner.keeps_deleted_objects()

    def stat(self, key: str) -> ObjectInfo:
        return self._call(lambda: self._inner.stat(key))

    def list(self, prefix: str) -> Iterator[ObjectInfo]:
        return iter(self._call(lambda: [*self._inner.list(prefix)]))
