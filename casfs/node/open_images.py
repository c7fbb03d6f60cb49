"""The images that are open on this node: each loaded once, shared by its users, and spared by eviction."""

import contextlib
import functools
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import get_args

import structlog
import trio

from cache_tiers.digest import Digest, format_digest
from cache_tiers.disk.eviction import Need
from cache_tiers.disk.segments import chunk_list
from cache_tiers.errors import Damaged, Error, NotFound
from cache_tiers.fetch.downloader import DOWNLOAD_FROM
from cache_tiers.locations import Locations
from cache_tiers.stores.base import Store
from cache_tiers.stores.metered import MeteredStore
from cache_tiers.stores.opener import open_store
from cache_tiers.tiers import Tiers
from casfs.node.image import Image
from casfs.node.metadata import PATIENT, Documents, persist
from casfs.tasks import blocking, together
from indexer.build.image import build_prefix
from indexer.format import chains
from indexer.format.index import Index
from indexer.format.metadata import Part
from indexer.format.profiles import decode_profile

log = structlog.get_logger()


class RetentionPolicy:
    """Tells the disk tier, from any thread, how much each thing in it is needed."""

    def __init__(self) -> None:
        self.images: dict[tuple[str, Digest], Image] = {}
        self.kept_documents: frozenset[str] = frozenset()
        """The digests, in hex, of images that are not open but must stay mountable."""

    def _open(self) -> list[Image]:
        return list(self.images.values())

    def of_file(self, digest: Digest) -> Need:
        # An overlay may have pinned it, and then unlinking it would free nothing.
        held = any(image.index.find_content(digest) is not None for image in self._open())
        return Need.KEPT if held else Need.LOOSE

    def of_chunks(self, keys: Iterable[int]) -> Need:
        images = self._open()
        if any(not image.pinned_keys.isdisjoint(keys) for image in images):
            return Need.KEPT
        return Need.RUNNING if any(not image.chunk_keys.isdisjoint(keys) for image in images) else Need.LOOSE

    def of_document(self, name: str) -> Need:
        digest = name[:64]
        held = digest in self.kept_documents or any(image.index.digest.hex() == digest for image in self._open())
        return Need.KEPT if held else Need.LOOSE

    def disputes(self, digest: Digest, listed: bytes) -> bool:
        found = ((image.index, image.index.find_content(digest)) for image in self._open())
        return any(row is not None and chunk_list(index.chunks, index.content(row)) != listed for index, row in found)


class OpenImages:
    def __init__(self, tiers: Tiers, retention: RetentionPolicy) -> None:
        self.images = retention.images
        self._tiers = tiers
        self._stores: dict[str, Store] = {}
        self._locks: weakref.WeakValueDictionary[tuple[str, Digest], trio.Lock] = weakref.WeakValueDictionary()

    async def store(self, url: str) -> Store:
        if url not in self._stores:
            store = await blocking(open_store, url, retry=False)
            self._stores.setdefault(url, MeteredStore(store, self._tiers.counters))
        return self._stores[url]

    def documents(self, store: Store, digest: Digest) -> Documents:
        return Documents(self._tiers.disk, self._tiers.fetcher.shared, store, digest)

    async def acquire(self, store: Store, digest: Digest, name: str, erofs: bool = False) -> Image:
        """Open an image, and fetch its EROFS image too if asked. The caller releases it."""
        key = store.url, digest
        async with self._locks.setdefault(key, trio.Lock()):
            if key not in self.images:
                documents = self.documents(store, digest)
                loads: list[Callable[[], object]] = [documents.index, documents.locations]
                loads += [documents.fetch_erofs] * erofs
                index, locations, *_ = await together(*(functools.partial(blocking, load) for load in loads))
                if len(locations) != len(index.chunks):
                    self._tiers.disk.drop(documents.name("locations"))
                    raise Damaged(f"the locations of {name} belong to another image: run `casfs index --repair`")
                image = self.images[key] = Image(self._tiers, store, index, locations, name)
                image.documents = set(map(documents.name, get_args(Part)))
                image.origin.relocate = _Relocator(image, documents)
                if self._tiers.disk.file_chunks.keys:
                    with trio.CancelScope(shield=True):
                        await blocking(self._drop_disputed_files, index)
            self.images[key].users += 1
            return self.images[key]

    def _drop_disputed_files(self, index: Index) -> None:
        """Another image's index must not decide what this image's files hold. Blocks."""
        disk = self._tiers.disk
        with disk.lock:
            large = [digest for digest in disk.file_chunks.keys if (disk.order.size(digest) or 0) >= DOWNLOAD_FROM]
        for digest in large:
            if (row := index.find_content(digest)) is not None:
                disk.drop_if_disputed(digest, chunk_list(index.chunks, index.content(row)))

    def release(self, image: Image) -> None:
        image.users -= 1
        if not image.users:
            del self.images[image.store_url, image.index.digest]
            image.origin.detach()
            # They were in use until now, and the image's files are of no use without them.
            for name in image.documents:
                self._tiers.disk.touch(name)
            self._tiers.disk.reconsider()

    @contextlib.contextmanager
    def releasing(self, image: Image) -> Iterator[Image]:
        try:
            yield image
        finally:
            self.release(image)

    async def erofs_path(self, image: Image) -> str:
        documents = self.documents(image.origin.store, image.index.digest)
        if not image.erofs_checked or not self._tiers.disk.has(documents.name("erofs")):
            try:
                await blocking(documents.check_erofs, image.index)
            except NotFound:
                if not image.chain:
                    raise
                self._tiers.disk.drop(documents.name("erofs"))
                await blocking(self.build_prefix, image.origin.store, image.chain)
                await blocking(documents.check_erofs, image.index)
            image.erofs_checked = True
        return self._tiers.disk.path(documents.name("erofs"))

    def build_prefix(self, store: Store, chain_id: str) -> Digest:
        """Build a prefix of an image's layers into the disk tier. Blocks."""
        built = persist(PATIENT, lambda: build_prefix(store, find_chain(store, chain_id)))
        self.documents(store, built.digest).adopt(built)
        return built.digest


def find_chain(store: Store, chain_id: str) -> chains.Chain:
    if (chain := chains.lookup(store, chain_id)) is None:
        raise NotFound(f"the store {store.url} no longer has the layers {chain_id}: index the image again")
    return chain


def set_profile(image: Image, data: bytes | None) -> str | None:
    """Return a warning if the profile is unusable."""
    if data == image.profile_data:
        return None
    image.profile = image.profile_data = None
    if data is None:
        return None
    try:
        image.profile, image.profile_data = decode_profile(data, image.index.digest), data
    except Error as error:
        log.warning("starting without a profile", image=image.name, error=str(error))
        return f"starting without a profile, so record it again with `casfs profile`: {error}"
    return None


class _Relocator:
    """Reloads an image's locations, which repair and repacking replace, once for all the readers that are failing."""

    def __init__(self, image: Image, documents: Documents) -> None:
        self._image = image
        self._documents = documents
        self._lock = trio.Lock()
        self._done = 0.0

    async def __call__(self) -> None:
        async with self._lock:
            if time.monotonic() < self._done + 0.2:
                return
            try:
                locations = await blocking(self._load)
                if len(locations) == len(self._image.index.chunks):
                    self._image.origin.locations = locations
            except Error as error:
                log.warning("cannot reload locations", image=format_digest(self._documents.digest), error=str(error))
            self._done = time.monotonic()

    def _load(self) -> Locations:
        try:
            return self._documents.locations(fresh=True)
        except NotFound:
            if not (chain := self._image.chain):
                raise
        store = self._image.origin.store
        if (built := build_prefix(store, find_chain(store, chain))).digest == self._documents.digest:
            self._documents.adopt(built)
        return self._documents.locations()
