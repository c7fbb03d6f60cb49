"""A downloaded folder. Its files are hard links to those in `files/`, which are named by digest and shared.

A file is taken unread if its seal shows no change and its bytes cannot have been lost: it was synced, or the file
system has stayed mounted since it was written. The folder's lock file records which. Any other file is hashed first.
So a download need not wait for the disk, and a power cut cannot leave it with wrong bytes.
"""

import contextlib
import fcntl
import hashlib
import os
from pathlib import Path

from blake3 import blake3

from cache_tiers.digest import Digest
from cache_tiers.disk import seals
from cache_tiers.disk.volume import Volume
from casfs.api.downloads import locks
from casfs.api.downloads.selection import Selection
from indexer.format.index import Index

_SYNCED = b"synced\n"

_held: dict[Path, int] = {}
"""The shared lock of each folder that this process has been given, which keeps it from eviction until the exit."""


class Folder:
    def __init__(self, root: Path, index: Index, selection: Selection) -> None:
        self.path = root / selection.name
        self._files = root / "files"
        self._index = index
        self._selection = selection
        self._mount = Volume(root).identity()
        self._files.mkdir(exist_ok=True)
        self._lock = locks.acquire(self.path, fcntl.LOCK_SH)

    def keep(self) -> None:
        """Keep the folder for as long as this process lives."""
        os.utime(self._lock)
        earlier, _held[self.path] = _held.get(self.path), self._lock
        if earlier is not None:
            os.close(earlier)

    def abandon(self) -> None:
        os.close(self._lock)

    def fill_from_cache(self) -> list[int]:
        """Put in place all that needs no download. Return the contents that do, for `add` and then `finish`."""
        self._make_tree()
        recorded = os.pread(self._lock, 4096, 0)
        trusted = recorded in (_SYNCED, self._mount)
        doubted = [file_id for file_id in self._selection.files if not (trusted and self._is_unchanged(file_id))]
        if trusted and not doubted:
            return []
        self._record(b"")
        missing = [file_id for file_id in doubted if not self._take_shared(file_id)]
        if not missing:
            self._record(recorded if trusted else _SYNCED)
        return missing

    def add(self, file_id: int, checked: Path) -> None:
        """Move a downloaded file into the cache."""
        checked.chmod(0o444)
        # The folder's links come first, as eviction removes a shared file that has none.
        self._link(file_id, checked)
        checked.replace(self._shared(file_id))

    def finish(self) -> None:
        self._record(self._mount or b"")

    def _record(self, state: bytes) -> None:
        if os.fstat(self._lock).st_size:
            os.ftruncate(self._lock, 0)
            os.fsync(self._lock)
        os.pwrite(self._lock, state, 0)

    def _make_tree(self) -> None:
        for path in self._selection.directories:
            (self.path / path).mkdir(exist_ok=True)
        for path in self._selection.empty_files:
            if not (file := self.path / path).is_file() or file.stat().st_size:
                file.unlink(missing_ok=True)
                file.touch(0o444)
        for path, text in self._selection.links.items():
            if not (link := self.path / path).is_symlink() or os.readlink(link) != text:
                link.unlink(missing_ok=True)
                link.symlink_to(text)

    def _shared(self, file_id: int) -> Path:
        return self._files / self._index.content_digest(file_id).hex()

    def _paths(self, file_id: int) -> list[Path]:
        return [self.path / path for path in self._selection.files[file_id]]

    def _is_unchanged(self, file_id: int) -> bool:
        try:
            shared = self._shared(file_id).stat()
            linked = all(os.path.samestat(path.lstat(), shared) for path in self._paths(file_id))
        except FileNotFoundError:
            return False
        return linked and seals.is_sealed(shared)

    def _take_shared(self, file_id: int) -> bool:
        """Another image may have claimed this digest for other bytes, so the file is always hashed."""
        content, shared, candidate = self._index.content(file_id), self._shared(file_id), self._staged("checking")
        with contextlib.suppress(FileNotFoundError):
            # Read through a link of our own, since another process may replace the shared file.
            os.link(shared, candidate)
            try:
                if _sync_if_sound(candidate, content.digest):
                    seals.seal(str(candidate), content.size)
                    self._link(file_id, candidate)
                    return True
            finally:
                candidate.unlink()
            shared.unlink()
        return False

    def _staged(self, purpose: str) -> Path:
        """Return a free name in the folder. An image cannot have it, as it follows from the image's digest."""
        (path := self.path / f".casfs-{self._selection.name[:32]}-{purpose}").unlink(missing_ok=True)
        return path

    def _link(self, file_id: int, source: Path) -> None:
        """Replace the path atomically, so that another process never finds it absent."""
        for path in self._paths(file_id):
            os.link(source, staged := self._staged("linking"))
            staged.replace(source := path)
            staged.unlink(missing_ok=True)  # A rename between two links of one file leaves both.


def _sync_if_sound(path: Path, digest: Digest) -> bool:
    with path.open("rb") as file:
        os.fsync(file.fileno())
        return hashlib.file_digest(file, blake3).digest() == digest  # type: ignore[type-var]  # It is a hash object.
