"""The snapshots on disk: `<root>/snapshots/<id>/` holds a `record` beside the snapshot's files.

A snapshot exists exactly when its record does. Every change writes, replaces or unlinks one record, so a process killed
at any moment leaves the old state or the new, and at worst a folder without a record, which is garbage.
"""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

import msgspec
import structlog

from cache_tiers.errors import Error, NotFound
from cache_tiers.formats import Format
from casfs.records import save

log = structlog.get_logger()

Kind = Literal["view", "active", "committed"]


class Snapshot(msgspec.Struct, frozen=True):
    id: int
    name: str
    parent: str
    kind: Kind
    labels: dict[str, str]
    created_ns: int
    updated_ns: int
    chain_id: str | None = None
    """Set on a lazy layer, which has no files of its own and stands for the whole prefix that ends with it."""


SNAPSHOT = Format("snapshot", 1, Snapshot)


def _sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


class Records:
    """All snapshots by name, in memory and on disk. The caller serialises access."""

    def __init__(self, root: Path) -> None:
        self._path = root / "snapshots"
        self._path.mkdir(mode=0o700, exist_ok=True)
        self._by_name: dict[str, Snapshot] = {}
        self._last_id = max(self._ids(), default=0)
        for id_ in self._ids():
            path = self.folder(id_) / "record"
            try:
                snapshot = SNAPSHOT.decode(path.read_bytes(), str(path))
            except FileNotFoundError:
                continue
            except (Error, OSError) as error:
                # Its files may be a container's only copy of something, so they stay; the other snapshots go on.
                log.error("snapshot left out, its files kept", error=str(error))
            else:
                self._by_name[snapshot.name] = snapshot

    def __contains__(self, name: str) -> bool:
        return name in self._by_name

    def __iter__(self) -> Iterator[Snapshot]:
        return iter(self._by_name.values())

    def _ids(self) -> list[int]:
        return [int(name) for name in os.listdir(self._path) if name.isdecimal()]

    def folder(self, id_: int) -> Path:
        return self._path / str(id_)

    def is_recorded(self, id_: int) -> bool:
        return (self.folder(id_) / "record").exists()

    def garbage(self) -> list[Path]:
        return [self.folder(id_) for id_ in self._ids() if not self.is_recorded(id_)]

    def get(self, name: str) -> Snapshot:
        if name not in self._by_name:
            raise NotFound(f"snapshot {name!r} does not exist")
        return self._by_name[name]

    def ancestors(self, snapshot: Snapshot) -> Iterator[Snapshot]:
        """Nearest first."""
        while snapshot.parent:
            snapshot = self.get(snapshot.parent)
            yield snapshot

    def new_folder(self) -> int:
        self._last_id += 1
        self.folder(self._last_id).mkdir(mode=0o700)
        _sync_folder(self._path)
        return self._last_id

    def put(self, snapshot: Snapshot, replacing: Snapshot | None = None) -> None:
        folder = self.folder(snapshot.id)
        save(folder / "record", SNAPSHOT, snapshot, durable=True)
        if replacing:
            del self._by_name[replacing.name]
        self._by_name[snapshot.name] = snapshot
        _sync_folder(folder)

    def delete(self, snapshot: Snapshot) -> None:
        """Takes no disk space, since a full disk is when images get removed."""
        (self.folder(snapshot.id) / "record").unlink(missing_ok=True)
        del self._by_name[snapshot.name]
        _sync_folder(self.folder(snapshot.id))
