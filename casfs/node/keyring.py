"""The keys of the checkpoints that this node has been asked to open, and the metadata of their encrypted files.

Chunks are decrypted as they arrive, so the tiers hold them as they hold any others, in folders that only root can read.
"""

import functools
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from cache_tiers.digest import Digest
from cache_tiers.disk.tier import Disk
from cache_tiers.formats import Format
from cache_tiers.locations import Locations, pack_u32
from cache_tiers.stores.base import Store
from casfs import records
from casfs.node.metadata import Metadata
from indexer.format.encrypted_files import DecryptedFiles
from indexer.format.index import Index
from indexer.format.profiles import Profile

if TYPE_CHECKING:
    from cache_tiers.shared.tier import SharedTier


class Unlocked(msgspec.Struct, frozen=True):
    store: str
    image: Digest
    """The image whose catalog lists the checkpoint."""
    files: Digest
    key: bytes


_UNLOCKED = Format("checkpoint-files-key", 1, Unlocked)


class Keyring:
    """It is kept on disk, so that the next serving process can take over a restore. `add` and `remove` block."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.entries = {each.files: each for each in records.load_all(folder.glob("*.key"), _UNLOCKED)}

    def add(self, entry: Unlocked) -> None:
        self._folder.mkdir(mode=0o700, exist_ok=True)
        records.save(self._folder / f"{entry.files.hex()}.key", _UNLOCKED, entry)
        self.entries[entry.files] = entry

    def remove(self, files: Digest) -> None:
        (self._folder / f"{files.hex()}.key").unlink(missing_ok=True)
        self.entries.pop(files, None)


class EncryptedMetadata(Metadata):
    """Gives the real tree in place of the outer image's."""

    def __init__(
        self, key: bytes, disk: Disk, shared: "SharedTier | None", store: Store, digest: Digest, name: str
    ) -> None:
        super().__init__(disk, shared, store, digest, name)
        self._key = key

    @functools.cached_property
    def decrypted(self) -> DecryptedFiles:
        return DecryptedFiles(super().index(), self._key)

    def index(self) -> Index:
        if "decrypted" in vars(self):
            super().index()  # The cache may have lost the document.
        return self.decrypted.index

    def whole_profile(self, locations: Locations) -> Profile:
        """A restore reads all of the files, and the memory last. So no profile is stored, which would show paths."""
        index = self.decrypted.index
        by_size = sorted(range(index.content_count), key=lambda file_id: index.content(file_id).size)
        chunk_ids = dict.fromkeys(chunk_id for file_id in by_size for chunk_id in index.content(file_id).chunk_ids)
        places = Locations.of([locations[chunk_id] for chunk_id in chunk_ids]).tables
        return Profile([], [], pack_u32(chunk_ids), places, pack_u32(by_size))

    def set_profile(self, data: bytes | None, index: Index) -> list[str]:
        return []

    def fetch_erofs(self) -> None:
        """It comes with the index."""

    def _check_erofs(self, index: Index) -> None:
        if self.copy_of("erofs") != self.decrypted.erofs:
            self._keep_erofs(self.decrypted.erofs)
