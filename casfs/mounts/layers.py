"""The writable layers of `casfs mount --rw`. Each is of one image at one mount point, and stays until discarded."""

import contextlib
import os
import shlex
import stat
from pathlib import Path

import msgspec
import structlog

from cache_tiers.digest import Digest, digest_of, format_digest
from cache_tiers.errors import Error
from cache_tiers.formats import Format
from casfs import records
from casfs.trees import copy_tree, remove_tree
from indexer.format.names import parse_image

log = structlog.get_logger()


class WritableLayer(msgspec.Struct, frozen=True):
    target: bytes
    name: str
    digest: Digest


WRITABLE_LAYER = Format("writable-layer", 1, WritableLayer)
_NEW_ROOT = (stat.S_IFDIR | 0o755, 0, 0)


class WritableLayers:
    """Every method does disk I/O, so call it from a worker thread."""

    def __init__(self, directory: Path, in_cache: Path) -> None:
        """`in_cache` is the folder of a version 1 cache. On another file system, layers stay there until copied."""
        directory.mkdir(mode=0o700, exist_ok=True)
        self._directory = directory
        self._in_cache = in_cache

    def path(self, target: bytes, digest: Digest) -> Path:
        path = self._directory / _name(target, digest)
        return old if not path.exists() and (old := self._in_cache / path.name).exists() else path

    def at(self, target: bytes) -> list[Path]:
        return self._find(f"{_stem(target)}-*")

    def all(self) -> list[WritableLayer]:
        return _load(self._find("*-*"))

    def in_cache(self) -> list[WritableLayer]:
        with contextlib.suppress(OSError):
            self._in_cache.rmdir()
        return _load(list(self._in_cache.glob("*-*")))

    def prepare(self, layer: WritableLayer) -> list[str]:
        """Make the layer unless it is there, and return warnings. No layer of its mount point may be in use."""
        for path in self.at(layer.target):
            self.drop_if_unchanged(path)
        path, asked = self.path(layer.target, layer.digest), parse_image(layer.name)
        others = _load([other for other in self.at(layer.target) if other != path])
        if not path.exists() and asked.digest is None:
            for other in others:
                if parse_image(other.name) == asked:
                    raise Error(_tag_has_moved(other))
        path.mkdir(mode=0o700, exist_ok=True)
        # A mount by digest leaves the tag in the record, so that the next mount by tag is still refused.
        if asked.digest is None or not _load([path]):
            records.save(path / "record", WRITABLE_LAYER, layer, durable=True)
        return [
            f"changes made at {os.fsdecode(layer.target)} to another image are not shown: they are kept in "
            f"{self.path(other.target, other.digest) / 'upper'}, "
            f"and mounting {_by_digest(other)} there brings them back"
            for other in others
        ]

    def discard(self, target: bytes, digest: Digest | None) -> None:
        """Without `digest`, delete the layers of every image at this mount point."""
        for folder in self._in_cache, self._directory:
            for path in list(folder.glob(_name(target, digest) if digest else f"{_stem(target)}-*")):
                remove_tree(path)

    def bring_over(self, target: bytes, digest: Digest) -> None:
        """Move a layer that is not in use out of a version 1 cache. If that fails, it stays there and still works."""
        old, new = (folder / _name(target, digest) for folder in (self._in_cache, self._directory))
        if not old.exists():
            return
        partial = self._directory / f"{_stem(target)}.partial"
        try:
            if not new.exists():
                remove_tree(partial)
                copy_tree(old, partial)
                partial.rename(new)
                _sync_directory(self._directory)
        except (Error, OSError) as error:
            remove_tree(partial)
            log.warning("a writable layer stays in the cache, so do not empty that", path=str(old), error=str(error))
        else:
            remove_tree(old)

    def _find(self, pattern: str) -> list[Path]:
        found = {path.name: path for folder in (self._in_cache, self._directory) for path in folder.glob(pattern)}
        return sorted(found.values())

    def drop_if_unchanged(self, path: Path) -> None:
        """Delete a layer with no changes. An empty upper directory may still have a changed owner or mode."""
        with contextlib.suppress(FileNotFoundError):
            status = (upper := path / "upper").stat()
            if (status.st_mode, status.st_uid, status.st_gid) != _NEW_ROOT or any(upper.iterdir()):
                return
        remove_tree(path)


def _load(paths: list[Path]) -> list[WritableLayer]:
    return list(records.load_all((path / "record" for path in paths if (path / "record").exists()), WRITABLE_LAYER))


def _by_digest(layer: WritableLayer) -> str:
    return f"{parse_image(layer.name).name}@{format_digest(layer.digest)}"


def _tag_has_moved(layer: WritableLayer) -> str:
    place = shlex.quote(os.fsdecode(layer.target))
    return (
        f"{layer.name} has moved to another image since changes were made to it at {place}: "
        f"to go on with them, run `casfs mount --rw {_by_digest(layer)} {place}`; "
        f"to delete them and start from the new image, run `casfs umount --discard {place}` first"
    )


def _sync_directory(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _name(target: bytes, digest: Digest) -> str:
    return f"{_stem(target)}-{digest.hex()}"


def _stem(target: bytes) -> str:
    return digest_of(target).hex()[:16]
