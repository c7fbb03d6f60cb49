"""The control operations on checkpoints' keys. What this node has decrypted is erased once its checkpoint has gone."""

import contextlib
import time

import structlog
import trio

from cache_tiers.digest import Digest
from cache_tiers.disk.segments import chunk_key
from cache_tiers.disk.tier import Disk
from cache_tiers.errors import Error, NotFound
from cache_tiers.stores.base import NoStore
from cache_tiers.tasks import blocking
from casfs.node.keyring import EncryptedMetadata, Unlocked
from casfs.node.node import Node
from casfs.prefetch.prefetcher import Prefetcher
from indexer.format.checkpoints import checkpoints_of

_EVERY = 120.0
_CLOSING_SECONDS = 15

log = structlog.get_logger()


class Checkpoints:
    def __init__(self, node: Node, prefetcher: Prefetcher) -> None:
        self._node = node
        self._prefetcher = prefetcher
        self._keyring = node.open_images.keyring
        self._changing = trio.Lock()
        self._asked: dict[Digest, float] = {}

    async def unlock_checkpoint(self, store: str, image: str, files: str, key: str) -> None:
        """From now on, the image `files` is opened as the real tree that this key decrypts."""
        url = (await self._node.open_images.store(store)).url
        entry = Unlocked(url, bytes.fromhex(image), bytes.fromhex(files), bytes.fromhex(key))
        async with self._changing:
            self._asked[entry.files] = time.monotonic()
            if self._keyring.entries.get(entry.files) != entry:
                await blocking(self._keyring.add, entry)

    async def erase_checkpoint(self, files: str) -> None:
        """If the files are in use, they are left for `keep_erasing`."""
        if entry := self._keyring.entries.get(bytes.fromhex(files)):
            image = self._node.open_images.images.get((entry.store, entry.files))
            if image and not image.files.mounted:
                with trio.move_on_after(_CLOSING_SECONDS):
                    await self._prefetcher.finished(lambda other: other is image)
            await self._erase(entry)

    async def keep_erasing(self) -> None:
        while True:
            await trio.sleep(_EVERY)
            for entry in list(self._keyring.entries.values()):
                # A checkpoint's trial unlocks it before it is published.
                if time.monotonic() > self._asked.get(entry.files, 0) + _EVERY:
                    with contextlib.suppress(Error, OSError):
                        store = await self._node.open_images.store(entry.store)
                        listed = await blocking(checkpoints_of, store, entry.image)
                        if all(record.files != entry.files for record in listed):
                            await self._erase(entry)

    async def _erase(self, entry: Unlocked) -> None:
        open_images = self._node.open_images
        metadata = open_images.metadata(await open_images.store(entry.store), entry.files)
        if not isinstance(metadata, EncryptedMetadata):
            return
        try:
            await blocking(metadata.index)
        except NoStore:
            raise
        except NotFound:  # The cache has evicted the index, and gc has deleted it.
            return await blocking(self._keyring.remove, entry.files)
        async with self._changing:
            if all(digest != entry.files for _, digest in open_images.images):
                await blocking(_drop_decrypted, self._node.disk, metadata)
                await blocking(self._keyring.remove, entry.files)
                self._asked.pop(entry.files, None)
                log.info("erased a checkpoint that the store no longer has", files=entry.files.hex())


def _drop_decrypted(disk: Disk, metadata: EncryptedMetadata) -> None:
    index, private = metadata.decrypted.index, metadata.decrypted.private
    keys = set(map(chunk_key, private))
    with disk.lock:
        for segment in [number for number, held in disk.chunks.keys.items() if not keys.isdisjoint(held)]:
            disk.drop(segment)
        for content in map(index.content, range(index.content_count)):
            if not private.isdisjoint(map(index.chunks.digest, content.chunk_ids)):
                disk.drop(content.digest)
                disk.partials.discard(content.digest)
        for document in metadata.documents:
            disk.drop(document)
