"""An image's documents, from the disk tier when they are there and sound, or else from the store. All of it blocks."""

import contextlib
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

import tenacity

from cache_tiers.digest import Digest, digest_of, format_digest
from cache_tiers.disk.tier import Disk
from cache_tiers.errors import Damaged, Error, NotFound
from cache_tiers.locations import LOCATIONS, Locations
from cache_tiers.retry import Patience
from cache_tiers.stores.base import NoStore, Store
from indexer.format.index import Index
from indexer.format.metadata import EROFS, ImageDocuments, Part, decode_erofs, image_key

if TYPE_CHECKING:
    from cache_tiers.shared.tier import SharedTier

T = TypeVar("T")

PATIENT = Patience(failing=20, unreachable=3)
HASTY = Patience(failing=1.5, unreachable=0.2, first_wait=0.03)
"""For when this node has a copy to fall back on."""


def persist(patience: Patience, call: Callable[[], T]) -> T:
    """Wrong bytes may have gone wrong on the way, so they too are asked for again."""
    again = tenacity.Retrying(
        retry=tenacity.retry_if_exception_type(Damaged), stop=tenacity.stop_after_attempt(4), reraise=True
    )
    return again(lambda: patience.retrying()(call))


def document_name(digest: Digest, part: str, store_url: str) -> str:
    """An index and its EROFS image are the same in every store. The rest are not."""
    if part in ("index", "erofs"):
        return f"{digest.hex()}.{part}"
    return f"{digest.hex()}.{digest_of(store_url.encode(errors='surrogateescape')).hex()[:16]}.{part}"


class Documents:
    def __init__(self, disk: Disk, shared: "SharedTier | None", store: Store, digest: Digest) -> None:
        self._disk = disk
        self._shared = shared
        self._store = store
        self.digest = digest

    def name(self, part: str) -> str:
        return document_name(self.digest, part, self._store.url)

    def are_here(self) -> bool:
        """Asks the file system, since the disk tier may not have taken stock yet."""
        return all(os.path.exists(self._disk.path(self.name(part))) for part in ("index", "locations"))

    def index(self) -> Index:
        return self._load("index", lambda data: Index.decode(data, self.digest))

    def locations(self, fresh: bool = False) -> Locations:
        what = f"the locations of {format_digest(self.digest)}"
        return self._load("locations", lambda data: Locations(LOCATIONS.decode(data, what)), fresh)

    def fetch_erofs(self) -> None:
        """Bring the EROFS image while the index, which alone can vouch for it, is still on its way."""
        if not self._disk.has(self.name("erofs")):
            with contextlib.suppress(Error):
                self._keep_erofs(self._get("erofs", lambda data: EROFS.unseal(data, "the EROFS image"), share=True))

    def check_erofs(self, index: Index) -> None:
        image = self._disk.read(self.name("erofs"))
        if image is None or digest_of(image) != index.tables.erofs:
            self._keep_erofs(persist(PATIENT, lambda: self._get("erofs", lambda data: decode_erofs(data, index))))

    def adopt(self, built: ImageDocuments) -> None:
        """Keep documents that were built on this node."""
        self._disk.write_document(self.name("index"), built.index_data)
        self._disk.write_document(self.name("locations"), built.locations_data)
        if not self._disk.has(self.name("erofs")):
            self._keep_erofs(EROFS.unseal(built.erofs_data, "the EROFS image"))

    def copy_of(self, part: str) -> bytes | None:
        return self._disk.read(self.name(part))

    def refresh(self, part: str, key: str, patience: Patience) -> bytes | None:
        """Return a document that can change or be absent, and keep a copy."""
        try:
            data = patience.retrying()(self._store.get, key)
        except NoStore:
            raise
        except NotFound:
            self._disk.drop(self.name(part))
            return None
        if data != self.copy_of(part):
            self._disk.write_document(self.name(part), data)
        return data

    def _keep_erofs(self, image: bytes) -> None:
        if not self._disk.write_document(self.name("erofs"), image):
            raise Error(f"cannot write to the cache {self._disk.root.parent}: is its disk full?")

    def _get(self, part: Part, decode: Callable[[bytes], T], share: bool = False) -> T:
        """The shared cache is not trusted, so `share` only what a digest vouches for."""
        key = image_key(self.digest, part)
        try:
            if share and self._shared:
                return self._shared.load(self._store, key, decode)
            return decode(self._store.get(key))
        except NoStore:
            raise
        except NotFound:
            what = f"the store {self._store.url} has no image {format_digest(self.digest)}"
            raise NotFound(f"{what}, or has lost its {part}: see `casfs images` and `casfs verify`") from None

    def _load(self, part: Part, decode: Callable[[bytes], T], fresh: bool = False) -> T:
        if not fresh and (copy := self.copy_of(part)):
            with contextlib.suppress(Damaged):
                return decode(copy)

        def keep(data: bytes) -> T:
            value = decode(data)
            self._disk.write_document(self.name(part), data)
            return value

        return persist(HASTY if fresh else PATIENT, lambda: self._get(part, keep, share=part == "index"))
