"""Pins: images that eviction spares although nothing has them mounted. A name has one pin, which follows its tag."""

import contextlib
from pathlib import Path

import msgspec
import structlog
import trio

from cache_tiers.digest import Digest, digest_of
from cache_tiers.disk.segments import chunk_key
from cache_tiers.disk.tier import Disk
from cache_tiers.errors import Error
from cache_tiers.formats import Format
from cache_tiers.tasks import blocking
from casfs import records
from casfs.node.image import OpenImage
from casfs.node.open_images import ImageHandle, OpenImages
from casfs.node.retention import RetentionPolicy

log = structlog.get_logger()


class Pin(msgspec.Struct, frozen=True):
    store: str
    name: str
    digests: list[Digest]
    """The image, then those of its checkpoints and of their volumes."""
    size: int
    """The disk space that the pin was expected to take."""
    chunk_ids: list[int] | None = msgspec.field(default=None, name="rows")
    """The image's chunks that are pinned, or None for all."""


PIN = Format("pin", 1, Pin)


def _pinned_keys(pin: Pin, image: OpenImage) -> frozenset[int]:
    if pin.chunk_ids is None or image.index.digest != pin.digests[0]:
        return image.chunk_keys
    return frozenset(chunk_key(image.index.chunks.digest(chunk_id)) for chunk_id in pin.chunk_ids)


class Pins:
    def __init__(self, directory: Path, open_images: OpenImages, retention: RetentionPolicy, disk: Disk) -> None:
        directory.mkdir(mode=0o700, exist_ok=True)
        self._directory = directory
        self._open_images = open_images
        self._retention = retention
        self._disk = disk
        self.pins = {(pin.store, pin.name): pin for pin in records.load_all(directory.glob("*.pin"), PIN)}
        self._handles: dict[tuple[str, str], list[ImageHandle]] = {}
        self._writing = trio.Lock()

    async def restore(self, from_disk: bool) -> None:
        """Open the pinned images that are not open yet."""
        for pin in [pin for key, pin in self.pins.items() if key not in self._handles]:
            try:
                store = await self._open_images.store(pin.store)
                if not from_disk or all(self._open_images.metadata(store, each).is_here() for each in pin.digests):
                    await self._open(pin)
            except (Error, OSError) as error:
                log.warning("cannot open a pinned image yet", image=pin.name, error=str(error))

    async def add(self, pin: Pin) -> None:
        async with self._writing:
            await blocking(records.save, self._path(pin.store, pin.name), PIN, pin, durable=True)
            self.pins[pin.store, pin.name] = pin
        await self._open(pin)

    async def remove(self, store: str, name: str) -> bool:
        async with self._writing:
            await blocking(self._path(store, name).unlink, missing_ok=True)
            self._replace((store, name), [])
            del self._handles[store, name]
            return self.pins.pop((store, name), None) is not None

    def _path(self, store: str, name: str) -> Path:
        return self._directory / f"{digest_of(msgspec.msgpack.encode([store, name])).hex()[:32]}.pin"

    async def _open(self, pin: Pin) -> None:
        store = await self._open_images.store(pin.store)
        with contextlib.ExitStack() as opened:
            images = [opened.enter_context(await self._open_images.open(store, each, pin.name)) for each in pin.digests]
            if self.pins.get((pin.store, pin.name)) is pin:
                self._replace((pin.store, pin.name), list(map(self._open_images.acquire, images)))

    def _replace(self, key: tuple[str, str], handles: list[ImageHandle]) -> None:
        old, self._handles[key] = self._handles.get(key, []), handles
        pinned: dict[OpenImage, frozenset[int]] = {}
        for each, its_handles in self._handles.items():
            for image in (handle.image for handle in its_handles):
                keys = _pinned_keys(self.pins[each], image)
                pinned[image] = pinned[image] | keys if image in pinned else keys
        self._retention.pinned = pinned
        self._disk.reconsider()
        for handle in old:
            handle.release()
