"""The interface of a store. A backend makes one attempt and classifies its failure; it never retries.

Failures are `NotFound`, `Denied`, `Unavailable` or a plain `Error`. The first two are the store's own answers. An
outage of any kind is `Unavailable`, and is worth another attempt: that includes a certificate that is not trusted, a
maintenance page, and a share that is no longer mounted.

Methods block, and are safe to call from many threads.
There is no conditional write: a `put` replaces the object whole, and the last one wins.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterator
from typing import NamedTuple

from cache_tiers.errors import Error, NotFound

Piece = bytes | memoryview
Pieces = Generator[Piece, None, None]

PIECE = 256 << 10
_PART = r"(?!\.\.?(?:/|\Z))[^/\x00-\x1f]+"
_KEY = re.compile(rf"{_PART}(?:/{_PART})*")


class ObjectInfo(NamedTuple):
    key: str
    size: int
    modified: float


class Store(ABC):
    url: str
    """What `--store` names, without any secret."""

    @abstractmethod
    def stream(self, key: str, start: int = 0, length: int | None = None) -> Pieces:
        """Yield the range in pieces as they arrive: small ones on a slow link, and large ones on a fast one.

        A piece is never empty, and is the caller's to keep. Closing the generator drops the request. An object that
        ends inside the range raises `Damaged`.
        """

    def get(self, key: str, start: int = 0, length: int | None = None) -> bytes:
        return b"".join(self.stream(key, start, length))

    @abstractmethod
    def put(self, key: str, data: bytes) -> None:
        """Write atomically and durably."""

    @abstractmethod
    def delete(self, key: str) -> None:
        """A missing key is no error."""

    @abstractmethod
    def stat(self, key: str) -> ObjectInfo: ...

    def keeps_deleted_objects(self) -> bool:
        """Tell whether the bucket is known to keep old versions, so that deleting frees no space. It never fails."""
        return False

    def describe(self, key: str) -> str:
        """Name an object in a message."""
        return f"{key} in the store {self.url}"

    def exists(self, key: str) -> bool:
        try:
            self.stat(key)
        except NotFound:
            return False
        return True

    @abstractmethod
    def list(self, prefix: str) -> Iterator[ObjectInfo]:
        """Yield every object under `prefix`, which is empty or ends in a slash.

        A listing that is not known to be whole raises before it yields anything, since gc deletes on its word.
        """


class NoStore(NotFound):
    """The bucket is missing, or the directory is missing or empty, so nothing is known about the key.

    The store may be new, or on a share that is not mounted. The first `put` makes a directory, but never a bucket.
    """


def piece_size(length: int | None) -> int:
    """A short range is handed on in small pieces, as a reader waits for its first. A long one saves calls."""
    return 2 << 20 if length and length > 8 << 20 else PIECE


def check_key(key: str) -> str:
    if not _KEY.fullmatch(key):
        raise Error(f"{key!r} is not a key of a store: it has an empty, `.` or `..` part, or a control character")
    return key


def check_prefix(prefix: str) -> str:
    return prefix and check_key(prefix.removesuffix("/")) + "/"
