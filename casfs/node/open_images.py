"""The images that are open on this node: each loaded once, and open for as long as anything holds it."""

import functools
import weakref
from collections import Counter
from collections.abc import Callable

import trio

from cache_tiers.digest import Digest
from cache_tiers.disk.segments import chunk_list
from cache_tiers.errors import Damaged
from cache_tiers.fetch.downloader import DOWNLOAD_FROM
from cache_tiers.fetch.origin import Origin
from cache_tiers.stores.base import Store
from cache_tiers.stores.metered import MeteredStore
from cache_tiers.tasks import blocking, together
from cache_tiers.tiers import Tiers
from casfs.node.files import FileReader
from casfs.node.image import OpenImage
from casfs.node.keyring import EncryptedMetadata, Keyring
from casfs.node.logins import Logins, has_login
from casfs.node.metadata import Metadata
from casfs.node.policy import PrefetchPolicy
from casfs.node.retention import RetentionPolicy
from indexer.format.index import Index


class ImageHandle:
    """Keeps an image open, and its files in the cache, until the `with` block ends or `release` is called."""

    def __init__(self, image: OpenImage, release: Callable[[], None]) -> None:
        self.image = image
        self.release = release

    def __enter__(self) -> OpenImage:
        return self.image

    def __exit__(self, *exception: object) -> None:
        self.release()


class OpenImages:
    def __init__(self, tiers: Tiers, retention: RetentionPolicy, logins: Logins, keyring: Keyring) -> None:
        self.keyring = keyring
        self.images = retention.images
        self._tiers = tiers
        self._logins = logins
        self._references: Counter[OpenImage] = Counter()
        self._stores: dict[str, MeteredStore] = {}
        self._locks: weakref.WeakValueDictionary[tuple[str, Digest], trio.Lock] = weakref.WeakValueDictionary()

    async def store(self, url: str) -> MeteredStore:
        if url not in self._stores:
            store = await blocking(self._logins.open_store, url)
            # All spellings of a URL, such as one with a slash at its end, share credentials and connections.
            usual = url if has_login(url, store) else store.url
            self._stores[url] = self._stores.setdefault(usual, MeteredStore(store, self._tiers.counters))
        return self._stores[url]

    def forget_store(self, store: Store) -> None:
        """Have the next request open the store afresh, and so look for credentials again. Open images keep theirs."""
        self._stores = {url: each for url, each in self._stores.items() if each is not store}

    def metadata(self, store: Store, digest: Digest, name: str = "") -> Metadata:
        arguments = self._tiers.disk, self._tiers.network.shared, store, digest, name
        unlocked = self.keyring.entries.get(digest)
        return EncryptedMetadata(unlocked.key, *arguments) if unlocked else Metadata(*arguments)

    async def open(self, store: Store, digest: Digest, name: str, erofs: bool = False) -> ImageHandle:
        """With `erofs`, the EROFS image is fetched beside the index."""
        tiers, key = self._tiers, (store.url, digest)
        store = await self.store(store.url)  # The image outlives the credentials with which it was asked for.
        async with self._locks.setdefault(key, trio.Lock()):
            if key in self.images:
                return self.acquire(self.images[key])
            metadata = self.metadata(store, digest, name)
            loads: list[Callable[[], object]] = [metadata.index, metadata.locations, *[metadata.fetch_erofs] * erofs]
            index, locations, *_ = await together(*(functools.partial(blocking, load) for load in loads))
            if len(locations) != len(index.chunks):
                await blocking(tiers.disk.drop, metadata.document("locations"))
                raise Damaged(f"the locations of {name} belong to another image: run `casfs index --repair`")
            origin = Origin(store, index.chunks, locations, metadata.fresh_locations)
            if isinstance(metadata, EncryptedMetadata):
                origin.decrypt = metadata.decrypted.decrypt_chunk
                metadata.profile = await blocking(metadata.whole_profile, locations)
            prefetch = PrefetchPolicy(tiers, index, origin)
            files = FileReader(tiers, index, origin, metadata, prefetch)
            self.images[key] = OpenImage(tiers, index, origin, metadata, prefetch, files)
            handle = self.acquire(self.images[key])
            if tiers.disk.file_chunks.keys:
                with trio.CancelScope(shield=True):
                    await blocking(self._drop_disputed_files, index)
            return handle

    def acquire(self, image: OpenImage) -> ImageHandle:
        self._references[image] += 1
        return ImageHandle(image, functools.partial(self._release, image))

    def _release(self, image: OpenImage) -> None:
        self._references[image] -= 1
        if not self._references[image]:
            del self._references[image], self.images[image.store_url, image.index.digest]
            # Mark the documents as just used, since the image's files are of no use without them.
            self._tiers.disk.touch(*image.metadata.documents)
            self._tiers.disk.reconsider()

    def _drop_disputed_files(self, index: Index) -> None:
        """Another image's index must not decide what this image's files hold. This blocks."""
        disk = self._tiers.disk
        for digest in list(disk.file_chunks.keys):
            if (disk.order.size(digest) or 0) >= DOWNLOAD_FROM and (file_id := index.find_content(digest)) is not None:
                disk.drop_if_disputed(digest, chunk_list(index.chunks, index.content(file_id)))
