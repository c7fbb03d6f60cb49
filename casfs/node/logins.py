"""The credentials that come in a web store's URL, as a password or a query.

Pins, aliases and open images name a store without them. They use the credentials that last worked, which are kept on
disk, and when those are refused, the others that commands have given. So a new password takes over from an old one,
while a mistyped one fails only its own command.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

import msgspec

from cache_tiers.digest import digest_of
from cache_tiers.errors import Denied
from cache_tiers.formats import Format
from cache_tiers.stores.base import ObjectInfo, Piece, Pieces, Store
from cache_tiers.stores.opener import open_store
from casfs import records

T = TypeVar("T")

_MOST_KEPT = 4


class Login(msgspec.Struct, frozen=True):
    url: str


LOGIN = Format("login", 1, Login)


class _Keyring:
    """One store, opened with each of its full URLs. The one that last worked is first."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._lock = threading.Lock()
        saved = records.load_all([path] if path.exists() else [], LOGIN)
        self.stores = {login.url: open_store(login.url, retry=False) for login in saved}
        self._proven = next(iter(self.stores), None)

    def add(self, url: str, store: Store) -> None:
        with self._lock:
            known = list(self.stores.items())
            self.stores = dict([*known[:1], (url, store), *known[1 : _MOST_KEPT - 1]])

    def worked(self, url: str, store: Store) -> None:
        if url != self._proven:
            with self._lock:
                self.stores, self._proven = {url: store} | self.stores, url
            self._save()

    def _save(self) -> None:
        with self._lock, contextlib.suppress(OSError):
            if self._proven:
                self._path.parent.mkdir(mode=0o700, exist_ok=True)
                records.save(self._path, LOGIN, Login(self._proven), durable=True)


class _WebStore(Store):
    def __init__(self, store: Store, keyring: _Keyring, full_url: str | None) -> None:
        """Without `full_url`, `store` has no credentials of its own, and those of the keyring are tried."""
        self.url = store.url
        self._store = store
        self._keyring = keyring
        self._own = {full_url: store} if full_url else {}

    def _ask(self, request: Callable[[Store], T]) -> T:
        refusal = None
        for url, store in (self._own or self._keyring.stores).items():
            try:
                answer = request(store)
            except Denied as error:
                refusal = refusal or error
            else:
                self._keyring.worked(url, store)
                return answer
        if refusal:
            raise refusal
        return request(self._store)

    def stream(self, key: str, start: int = 0, length: int | None = None) -> Pieces:
        def begin(store: Store) -> tuple[Piece, Pieces]:
            pieces = store.stream(key, start, length)
            return next(pieces, b""), pieces

        first, rest = self._ask(begin)
        with contextlib.closing(rest):
            if first:
                yield first
            yield from rest

    def stat(self, key: str) -> ObjectInfo:
        return self._ask(lambda store: store.stat(key))

    def put(self, key: str, data: bytes) -> None:
        self._store.put(key, data)

    def delete(self, key: str) -> None:
        self._store.delete(key)

    def list(self, prefix: str) -> Iterator[ObjectInfo]:
        return self._store.list(prefix)


def has_login(url: str, store: Store) -> bool:
    """Tell whether `url` holds credentials, which the store's own URL leaves out."""
    return bool({"@", "?"} & set(url.removeprefix(store.url)))


class Logins:
    """Every method may do disk I/O, so call it from a worker thread."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._keyrings: dict[str, _Keyring] = {}

    def open_store(self, url: str) -> Store:
        store = open_store(url, retry=False)
        if not store.url.startswith("http"):
            return store
        path = self._directory / digest_of(store.url.encode(errors="surrogateescape")).hex()[:32]
        keyring = self._keyrings.get(store.url) or self._keyrings.setdefault(store.url, _Keyring(path))
        if not has_login(url, store):
            return _WebStore(store, keyring, None)
        keyring.add(url, store)
        return _WebStore(store, keyring, url)
