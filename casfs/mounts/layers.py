"""The writable layers of `casfs mount --rw`. Each is of one image at one mount point, and stays until discarded."""

import contextlib
import os
import stat
from pathlib import Path

import msgspec

from cache_tiers.digest import Digest, digest_of
from cache_tiers.formats import Format
from casfs import records
from casfs.trees import remove_tree


class WritableLayer(msgspec.Struct, frozen=True):
    target: bytes
    name: str
    digest: Digest


WRITABLE_LAYER = Format("writable-layer", 1, WritableLayer)
_NEW_ROOT = (stat.S_IFDIR | 0o755, 0, 0)


class WritableLayers:
    """All of it blocks."""

    def __init__(self, directory: Path) -> None:
        directory.mkdir(mode=0o700, exist_ok=True)
        self._directory = directory

    def path(self, target: bytes, digest: Digest) -> Path:
        return self._directory / f"{_stem(target)}-{digest.hex()}"

    def at(self, target: bytes) -> list[Path]:
        return sorted(self._directory.glob(f"{_stem(target)}-*"))

    def all(self) -> list[WritableLayer]:
        return list(records.load_all(self._directory.glob("*/record"), WRITABLE_LAYER))

    def prepare(self, layer: WritableLayer) -> list[str]:
        """Make the layer unless it is there, and return warnings."""
        path = self.path(layer.target, layer.digest)
        path.mkdir(mode=0o700, exist_ok=True)
        records.save(path / "record", WRITABLE_LAYER, layer, durable=True)
        return [
            f"changes made at {os.fsdecode(layer.target)} to another image are not shown: they are kept in "
            f"{other / 'upper'}, and mounting NAME@blake3:{other.name.partition('-')[2]} there brings them back"
            for other in self.at(layer.target)
            if other != path
        ]

    def drop_if_unchanged(self, path: Path) -> None:
        """A layer whose first mount failed has no upper directory, and a change to the root leaves that empty."""
        with contextlib.suppress(FileNotFoundError):
            status = (upper := path / "upper").stat()
            if (status.st_mode, status.st_uid, status.st_gid) != _NEW_ROOT or any(upper.iterdir()):
                return
        remove_tree(path)


def _stem(target: bytes) -> str:
    return digest_of(target).hex()[:16]
