"""The catalogue: which image each name and chain ID last meant, for when the store cannot be asked.

It is a diskcache database. Every entry is also written beside its image's documents, and a database that is damaged or
missing is built again from those.
"""

import contextlib
import shutil
import sqlite3
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import diskcache
import msgspec
import structlog

from cache_tiers.digest import Digest, digest_of
from cache_tiers.disk.tier import Disk
from cache_tiers.errors import Damaged
from cache_tiers.formats import Format
from casfs import records

T = TypeVar("T")

log = structlog.get_logger()


class Alias(msgspec.Struct, frozen=True):
    store: str
    name: str
    digest: Digest
    checked: float


ALIAS = Format("alias", 1, Alias)


class _NoPickle(diskcache.Disk):  # type: ignore[misc]
    """Whoever can write the database must not get to run code in the daemon."""

    def get(self, key: Any, raw: bool) -> Any:
        if not raw:
            raise Damaged("the catalogue holds a pickled key")
        return key

    def fetch(self, mode: int, filename: str | None, value: Any, read: bool) -> bytes:
        if mode != diskcache.core.MODE_RAW or not isinstance(value, bytes):
            raise Damaged("the catalogue holds a value that is not plain bytes")
        return value


def _key(store: str, name: str) -> str:
    return digest_of(msgspec.msgpack.encode([store, name])).hex()[:32]


def alias_document(store: str, name: str, digest: Digest) -> str:
    return f"{digest.hex()}.{_key(store, name)}.alias"


class Catalogue:
    """Blocks. It never raises: at worst a name is not known."""

    def __init__(self, directory: Path, disk: Disk) -> None:
        self._directory = directory
        self._disk = disk
        self._lock = threading.Lock()
        self._database: diskcache.Cache | None = None

    def find(self, store: str, name: str) -> Digest | None:
        def read(database: diskcache.Cache) -> Digest | None:
            data = database.get(_key(store, name))
            return ALIAS.decode(data, "the catalogue").digest if data else None

        return self._use(read)

    def remember(self, store: str, name: str, digest: Digest) -> None:
        data = ALIAS.encode(Alias(store, name, digest, time.time()))
        self._disk.write_document(alias_document(store, name, digest), data)
        self._use(lambda database: database.set(_key(store, name), data))

    def forget(self, store: str, name: str) -> None:
        for path in (self._disk.root / "documents").glob(f"*.{_key(store, name)}.alias"):
            self._disk.drop(path.name)
        self._use(lambda database: database.delete(_key(store, name)))

    def aliases(self) -> list[Alias]:
        """Return the latest meaning of each name."""
        found = records.load_all((self._disk.root / "documents").glob("*.alias"), ALIAS)
        return list({(each.store, each.name): each for each in sorted(found, key=lambda each: each.checked)}.values())

    def open(self) -> None:
        self._use(lambda database: None)

    def _use(self, action: Callable[[diskcache.Cache], T]) -> T | None:
        with self._lock:
            for _ in range(2):
                try:
                    return action(self._open())
                except (sqlite3.Error, diskcache.Timeout, Damaged, OSError) as error:
                    log.warning("building the catalogue again", error=str(error))
                    if self._database is not None:
                        with contextlib.suppress(sqlite3.Error):
                            self._database.close()
                    self._database = None
                    shutil.rmtree(self._directory, ignore_errors=True)
        return None

    def _open(self) -> diskcache.Cache:
        if self._database is None:
            self._database = database = diskcache.Cache(
                str(self._directory),
                timeout=1,
                disk=_NoPickle,
                size_limit=4 << 20,
                sqlite_synchronous=0,
                sqlite_mmap_size=0,
            )
            if not len(database):
                for alias in self.aliases():
                    database.set(_key(alias.store, alias.name), ALIAS.encode(alias))
        return self._database
