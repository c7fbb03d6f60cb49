"""A store that tries again when the one inside it is `Unavailable`, and resumes a body that broke off."""

from collections.abc import Callable, Generator, Iterator
from typing import TypeVar

from cache_tiers.errors import NotFound, Unavailable
from cache_tiers.retry import Patience
from cache_tiers.stores.base import ObjectInfo, Store

T = TypeVar("T")


class RetryingStore(Store):
    def __init__(self, inner: Store, patience: Patience | None = None) -> None:
        self.url = inner.url
        self._inner = inner
        self._patience = patience or Patience()
        self._answered = False

    def _call(self, attempt: Callable[[], T]) -> T:
        try:
            result = self._patience.retrying(answered_before=self._answered)(attempt)
        except NotFound:
            self._answered = True
            raise
        self._answered = True
        return result

    def stream(self, key: str, start: int = 0, length: int | None = None) -> Generator[bytes, None, None]:
        done = 0

        def begin() -> tuple[bytes, Generator[bytes, None, None]]:
            pieces = self._inner.stream(key, start + done, None if length is None else length - done)
            return next(pieces, b""), pieces

        # Patience starts afresh with each attempt that yields a byte, so only a stall ends the loop.
        while True:
            piece, pieces = self._call(begin)
            try:
                while piece:
                    done += len(piece)
                    yield piece
                    piece = next(pieces, b"")
                return
            except Unavailable:
                continue
            finally:
                pieces.close()

    def get(self, key: str, start: int = 0, length: int | None = None) -> bytes:
        if length is not None:
            return super().get(key, start, length)
        # A document may be replaced between attempts, and two halves must not be spliced.
        return self._call(lambda: self._inner.get(key, start))

    def put(self, key: str, data: bytes) -> None:
        self._call(lambda: self._inner.put(key, data))

    def delete(self, key: str) -> None:
        self._call(lambda: self._inner.delete(key))

    def stat(self, key: str) -> ObjectInfo:
        return self._call(lambda: self._inner.stat(key))

    def list(self, prefix: str) -> Iterator[ObjectInfo]:
        return iter(self._call(lambda: [*self._inner.list(prefix)]))
