"""What a store says about one image: its documents, from the disk tier when they are there and sound, or else fetched.

Methods block, unless they say otherwise.
"""

import contextlib
import os
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar, get_args

import structlog
import tenacity

from cache_tiers.digest import Digest, digest_of, format_digest
from cache_tiers.disk.tier import Disk
from cache_tiers.errors import Damaged, Error, NotFound
from cache_tiers.locations import LOCATIONS, Locations
from cache_tiers.retry import RetryPolicy
from cache_tiers.stores.base import NoStore, Store
from indexer.build import image
from indexer.format import chains, deltas
from indexer.format.index import INDEX, Index
from indexer.format.metadata import EROFS, KINDS, ImageDocuments, Part, Tree, decode_erofs, image_key, load_body
from indexer.format.profiles import Profile, decode_profile
from indexer.format.signatures import Untrusted

if TYPE_CHECKING:
    from cache_tiers.shared.tier import SharedTier

T = TypeVar("T")

PATIENT = RetryPolicy(failing=20, unreachable=3)
HASTY = RetryPolicy(failing=1.5, unreachable=0.2, first_wait=0.03)
"""Few retries, for when this node has a cached copy to fall back on."""

_KEEPING_EROFS = threading.Lock()

log = structlog.get_logger()


def persist(policy: RetryPolicy, call: Callable[[], T]) -> T:
    """Retry a failure. A digest mismatch is retried too, because the damage may have happened in transit."""
    again = tenacity.Retrying(
        retry=tenacity.retry_if_exception(
            lambda error: isinstance(error, Damaged) and not isinstance(error, Untrusted)
        ),
        stop=tenacity.stop_after_attempt(4),
        reraise=True,
    )
    return again(lambda: policy.retrying()(call))


def find_chain(store: Store, chain_id: str) -> chains.Chain:
    if (chain := chains.lookup(store, chain_id)) is None:
        raise NotFound(f"the store {store.url} no longer has the layers {chain_id}: index the image again")
    return chain


def build_prefix(store: Store, chain_id: str) -> ImageDocuments:
    return persist(PATIENT, lambda: image.build_prefix(store, find_chain(store, chain_id)))


class Metadata:
    def __init__(self, disk: Disk, shared: "SharedTier | None", store: Store, digest: Digest, name: str) -> None:
        self._disk = disk
        self._shared = shared
        self._store = store
        self._erofs_digest: Digest | None = None
        """Of the EROFS image on the disk, once this process has hashed it."""
        self._profile_data: bytes | None = None
        self.digest = digest
        self.name = name
        """The name by which the image was last requested, for display."""
        self.chain: str | None = None
        """Set if containerd asked for the image. If the store lacks its documents, they are built from the layers."""
        self.profile: Profile | None = None
        self.learned: bytes | None = None
        """The records that nodes have learned, as the store last had them."""
        self.documents = set(map(self.document, get_args(Part)))

    def document(self, part: str) -> str:
        """Name a cached document. The name includes the store, except for the index and the EROFS image."""
        if part in ("index", "erofs"):
            return f"{self.digest.hex()}.{part}"
        return f"{self.digest.hex()}.{digest_of(self._store.url.encode(errors='surrogateescape')).hex()[:16]}.{part}"

    def is_here(self) -> bool:
        """Blocks only until the disk tier has been counted."""
        has = self._disk.has if self._disk.loaded else lambda name: os.path.exists(self._disk.path(name))
        return all(has(self.document(part)) for part in ("index", "locations"))

    def set_profile(self, data: bytes | None, index: Index) -> list[str]:
        """Return a warning if the profile is unusable. Does not block."""
        if data != self._profile_data:
            self.profile = self._profile_data = None
            try:
                profile = decode_profile(data, self.digest) if data else None
                if profile and not profile.fits(index):
                    raise Damaged("the store has the profile of another image in its place")
                self.profile, self._profile_data = profile, data
            except Error as error:
                log.warning("starting without a profile", image=self.name, error=str(error))
                return [f"starting without a profile, so record it again with `casfs profile`: {error}"]
        return []

    def index(self) -> Index:
        return self._load("index", lambda data: Index.decode(data, self.digest))

    def locations(self, fresh: bool = False) -> Locations:
        what = f"the locations of {format_digest(self.digest)}"
        return self._load("locations", lambda data: Locations(LOCATIONS.decode(data, what)), fresh)

    def fresh_locations(self) -> Locations | None:
        try:
            try:
                return self.locations(fresh=True)
            except NotFound:
                if not self.chain:
                    raise
            if (built := build_prefix(self._store, self.chain)).digest == self.digest:
                self.adopt(built)
            return self.locations()
        except Error as error:
            log.warning("cannot reload locations", image=format_digest(self.digest), error=str(error))
            return None

    def erofs_path(self, index: Index) -> str:
        if self._erofs_digest != index.tables.erofs or not self._disk.is_unchanged(self.document("erofs")):
            try:
                self._check_erofs(index)
            except NotFound:
                if not self.chain:
                    raise
                self._disk.drop(self.document("erofs"))
                if (built := build_prefix(self._store, self.chain)).digest == self.digest:
                    self.adopt(built)
                self._check_erofs(index)
            self._erofs_digest = index.tables.erofs
        return self._disk.path(self.document("erofs"))

    def fetch_erofs(self) -> None:
        """Fetch the EROFS image at the same time as the index. It is checked later, since the index has its digest."""
        if not self._disk.has(self.document("erofs")):
            with contextlib.suppress(Error):
                image = self._get("erofs", lambda data: EROFS.unseal(data, "the EROFS image"), share=True)
                self._keep_erofs(image, replace=False)

    def _check_erofs(self, index: Index) -> None:
        image = self._disk.read(self.document("erofs"))
        if image is None or digest_of(image) != index.tables.erofs:
            self._keep_erofs(persist(PATIENT, lambda: self._get("erofs", lambda data: decode_erofs(data, index))))

    def adopt(self, built: ImageDocuments) -> None:
        """Keep documents that were built on this node."""
        self._disk.write_document(self.document("index"), built.index_data)
        self._disk.write_document(self.document("locations"), built.locations_data)
        self._keep_erofs(EROFS.unseal(built.erofs_data, "the EROFS image"), replace=False)

    def copy_of(self, part: str) -> bytes | None:
        return self._disk.read(self.document(part))

    def refresh(self, part: str, key: str, policy: RetryPolicy) -> bytes | None:
        """Return a document that can change or be absent, and keep a copy."""
        try:
            data = policy.retrying()(self._store.get, key)
        except NoStore:
            raise
        except NotFound:
            self._disk.drop(self.document(part))
            return None
        if not data.startswith(b"casfs "):
            # A maintenance page must not take the place of the copy. With no copy, decoding reports the damage.
            return self.copy_of(part) or data
        if data != self.copy_of(part):
            self._disk.write_document(self.document(part), data)
        return data

    def _keep_erofs(self, image: bytes, replace: bool = True) -> None:
        """All stores share the file, so an image that is still unchecked must not `replace` one that came meanwhile."""
        with _KEEPING_EROFS:
            if not replace and self._disk.has(self.document("erofs")):
                return
            if not self._disk.write_document(self.document("erofs"), image):
                raise Error(f"cannot write to the cache {self._disk.root.parent}: is its disk full?")
        self._erofs_digest = digest_of(image)

    def _get(self, part: Part, decode: Callable[[bytes], T], share: bool = False) -> T:
        """Nothing in the shared cache is trusted, so set `share` only for a document that is checked by its digest."""

        def from_any_form(data: bytes) -> T:
            if (part == "index" or part == "erofs") and (base := deltas.base_of(KINDS[part], data)):
                data = deltas.whole(KINDS[part], self._apply(data, part, base, share))
            return decode(data)

        try:
            return self._fetch(image_key(self.digest, part), from_any_form, share)
        except NoStore:
            raise
        except NotFound:
            what = f"the store {self._store.url} has no image {format_digest(self.digest)}"
            raise NotFound(f"{what}, or has lost its {part}: see `casfs images` and `casfs verify`") from None

    def _fetch(self, key: str, decode: Callable[[bytes], T], share: bool) -> T:
        return self._shared.load(self._store, key, decode) if share and self._shared else decode(self._store.get(key))

    def _apply(self, delta: bytes, part: Tree, base: Digest, share: bool) -> bytes:
        """Return a delta's body. Its base is kept as that image's own document, so the next build need not fetch it."""
        name, what = f"{base.hex()}.{part}", f"the {part} of {format_digest(self.digest)}"
        self.documents.add(name)
        if copy := self._disk.read(name):
            with contextlib.suppress(Damaged):
                return deltas.apply(delta, INDEX.unseal(copy, what) if part == "index" else copy, what)

        def keep(data: bytes) -> bytes:
            kind = KINDS[part]
            if deltas.base_of(kind, data):
                data = deltas.whole(kind, load_body(self._store, base, part))
            body = deltas.apply(delta, old := kind.unseal(data, what), what)
            # The base has not been checked against a digest, so it must not replace a cached copy that has been.
            if not self._disk.has(name):
                self._disk.write_document(name, data if part == "index" else old)
            return body

        return self._fetch(image_key(base, part), keep, share)

    def _load(self, part: Part, decode: Callable[[bytes], T], fresh: bool = False) -> T:
        if not fresh and (copy := self.copy_of(part)):
            with contextlib.suppress(Damaged):
                return decode(copy)

        def keep(data: bytes) -> T:
            value = decode(data)
            self._disk.write_document(self.document(part), data)
            return value

        return persist(HASTY if fresh else PATIENT, lambda: self._get(part, keep, share=part == "index"))
