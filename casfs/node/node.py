"""The node: the tiers, the open images, and the upkeep of the cache."""

import contextlib
import time
from typing import TYPE_CHECKING, NamedTuple

import structlog
import trio

from cache_tiers.counters import Counters
from cache_tiers.disk import recovery
from cache_tiers.disk.space import default_min_free
from cache_tiers.disk.tier import Disk
from cache_tiers.fetch.network import Network
from cache_tiers.memory import Memory
from cache_tiers.tasks import blocking
from cache_tiers.tiers import Tiers
from casfs.cache_layout import CacheLayout
from casfs.node.aliases import Aliases
from casfs.node.integrity import Integrity
from casfs.node.keyring import Keyring
from casfs.node.logins import Logins
from casfs.node.mending import Mender
from casfs.node.open_images import OpenImages
from casfs.node.opens import NativeOpens
from casfs.node.pins import Pins
from casfs.node.resolve import Resolver
from casfs.node.retention import RetentionPolicy

if TYPE_CHECKING:
    from cache_tiers.shared.tier import SharedTier

_FLUSH_AT_LEAST_EVERY = 30.0
_FIT_EVERY = 0.25

log = structlog.get_logger()


class Limits(NamedTuple):
    cache_size: int
    memory_size: int
    read_timeout: float
    min_free: int | None = 0
    """None is the default for the cache's file system."""
    beside_kubelet: bool = False


class Node:
    def __init__(self, nursery: trio.Nursery, layout: CacheLayout, limits: Limits, shared: "SharedTier | None") -> None:
        self.nursery = nursery
        self.counters = Counters()
        self.retention = RetentionPolicy()
        min_free = default_min_free(layout.root, limits.beside_kubelet) if limits.min_free is None else limits.min_free
        self.disk = Disk(layout.data, limits.cache_size, self.retention, self.counters, min_free)
        memory = Memory(limits.memory_size)
        network = Network(nursery, shared, self.counters)
        self.tiers = Tiers(memory, self.disk, network, self.counters, limits.read_timeout)
        self.logins = Logins(layout.logins)
        self.open_images = OpenImages(self.tiers, self.retention, self.logins, Keyring(layout.keyring))
        self.aliases = Aliases(self.disk)
        self.resolver = Resolver(self.open_images, self.aliases)
        self.pins = Pins(layout.pins, self.open_images, self.retention, self.disk)
        self.opens = NativeOpens(self.tiers, self.open_images.images.values())
        self.integrity = Integrity(self.tiers, self.open_images.images.values())
        self.mender = Mender(self.tiers, self.open_images, self.retention)

    async def load_cache(self) -> None:
        """Call once the mounts' images are open, so that nothing of theirs is evicted."""
        await self.pins.restore(from_disk=True)
        await blocking(recovery.load, self.disk)
        self.tiers.loaded.set()
        await blocking(self.disk.fit)
        await blocking(self.aliases.load)
        for task in self.opens.follow, self.integrity.follow_changes, self.integrity.keep_scrubbing, self.mender.run:
            self.nursery.start_soon(task)

    async def keep_floor(self) -> None:
        """Shrink the cache when other programs fill its file system."""
        while self.disk.min_free:
            await trio.sleep(_FIT_EVERY)
            with contextlib.suppress(OSError):
                await blocking(self.disk.fit)

    async def keep_flushed(self, quiet_seconds: float) -> None:
        """Sync new whole files once the cache has been quiet for this long, and twice a minute in any case."""
        flushed = time.monotonic()
        while True:
            generation = self.disk.generation
            await trio.sleep(quiet_seconds)
            quiet = generation == self.disk.generation
            if (quiet and self.disk.unsynced) or time.monotonic() > flushed + _FLUSH_AT_LEAST_EVERY:
                try:
                    await blocking(recovery.save_recency, self.disk)
                    self.integrity.scrub.note_synced(await blocking(recovery.sync, self.disk))
                except Exception:
                    self.counters.errors["internal"] += 1
                    log.exception("cannot flush the cache")
                flushed = time.monotonic()


def open_shared(url: str | None) -> "SharedTier | None":
    if not url:
        return None
    from cache_tiers.shared.tier import SharedTier

    return SharedTier(url)
