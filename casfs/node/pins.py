"""Pins: images that eviction spares although nothing has them mounted. A name has one pin, which follows its tag."""

from pathlib import Path

import msgspec
import structlog

from cache_tiers.digest import Digest, digest_of
from cache_tiers.disk.segments import chunk_key
from cache_tiers.errors import Error
from cache_tiers.formats import Format
from casfs import records
from casfs.node.image import Image
from casfs.node.open_images import OpenImages

log = structlog.get_logger()


class Pin(msgspec.Struct, frozen=True):
    store: str
    name: str
    digests: list[Digest]
    """The image, then those of its checkpoints."""
    size: int
    """The disk space that it was expected to take."""
    rows: list[int] | None = None
    """The image's chunks that are pinned, or None for all."""


PIN = Format("pin", 1, Pin)


def _pinned_keys(pin: Pin, image: Image) -> frozenset[int]:
    if pin.rows is None or image.index.digest != pin.digests[0]:
        return image.chunk_keys
    return frozenset(chunk_key(image.index.chunks.digest(row)) for row in pin.rows)


class Pins:
    def __init__(self, directory: Path, open_images: OpenImages) -> None:
        directory.mkdir(mode=0o700, exist_ok=True)
        self._directory = directory
        self._open_images = open_images
        self.pins = {(pin.store, pin.name): pin for pin in records.load_all(directory.glob("*.pin"), PIN)}
        self._images: dict[tuple[str, str], list[Image]] = {}

    async def restore(self, from_disk: bool) -> None:
        """Hold the pinned images that are not held yet."""
        for pin in [pin for key, pin in self.pins.items() if key not in self._images]:
            try:
                store = await self._open_images.store(pin.store)
                if from_disk and not all(self._open_images.documents(store, each).are_here() for each in pin.digests):
                    continue
                await self._hold(pin)
            except Error as error:
                log.warning("cannot open a pinned image yet", image=pin.name, error=str(error))

    async def add(self, pin: Pin) -> None:
        records.save(self._path(pin.store, pin.name), PIN, pin, durable=True)
        self.pins[pin.store, pin.name] = pin
        await self._hold(pin)

    def remove(self, store: str, name: str) -> bool:
        self._path(store, name).unlink(missing_ok=True)
        self._replace((store, name), [])
        del self._images[store, name]
        return self.pins.pop((store, name), None) is not None

    def _path(self, store: str, name: str) -> Path:
        return self._directory / f"{digest_of(msgspec.msgpack.encode([store, name])).hex()[:32]}.pin"

    async def _hold(self, pin: Pin) -> None:
        store = await self._open_images.store(pin.store)
        images: list[Image] = []
        try:
            for digest in pin.digests:
                images.append(await self._open_images.acquire(store, digest, pin.name))
            if self.pins.get((pin.store, pin.name)) is pin:
                self._replace((pin.store, pin.name), images)
                images = []
        finally:
            for image in images:
                self._open_images.release(image)

    def _replace(self, key: tuple[str, str], images: list[Image]) -> None:
        old, self._images[key] = self._images.get(key, []), images
        for image in [*old, *images]:
            pins = [self.pins[each] for each, held in self._images.items() if image in held]
            image.pinned = bool(pins)
            image.pinned_keys = frozenset().union(*(_pinned_keys(pin, image) for pin in pins))
        for image in old:
            image.tiers.disk.reconsider()
            self._open_images.release(image)
