"""The node: the tiers, the open images, and the work that goes on behind their mounts."""

import functools
import time
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING

import structlog
import trio

from cache_tiers.counters import Counters
from cache_tiers.disk import recovery
from cache_tiers.disk.eviction import Need
from cache_tiers.disk.tier import Disk
from cache_tiers.errors import Error, Unavailable
from cache_tiers.fetch.fetcher import Fetcher
from cache_tiers.fetch.requests import Priority
from cache_tiers.memory import Memory
from cache_tiers.tiers import Tiers
from casfs.cache_layout import CacheLayout
from casfs.daemon.config import Config
from casfs.node.catalogue import Catalogue
from casfs.node.image import Image
from casfs.node.open_images import OpenImages, RetentionPolicy
from casfs.node.opens import NativeOpens
from casfs.node.pins import Pins
from casfs.node.resolve import Resolver
from casfs.prefetch import profile as prefetch
from casfs.prefetch import warming
from casfs.prefetch.guesses import guess_neighbours
from casfs.prefetch.pages import Push, push_pages
from casfs.prefetch.weights import fetch_other_shards
from casfs.prefetch.whole_files import make_whole
from casfs.tasks import blocking

if TYPE_CHECKING:
    from cache_tiers.shared.tier import SharedTier

# An image counts as started, and the machine as free for chores, after this long without a read.
_QUIET = 1.0
_CHORES_AT_LEAST_EVERY = 30.0
_START = 15.0
"""For so long after it is opened, an image that is being read has the cores to itself."""
_GIVING_WAY = 8.0

log = structlog.get_logger()


class Node:
    def __init__(self, nursery: trio.Nursery, layout: CacheLayout, config: Config) -> None:
        self.counters = Counters()
        self.retention = RetentionPolicy()
        self.disk = Disk(layout.data, config.cache_size, self.retention, self.counters)
        memory = Memory(config.memory_size)
        fetcher = Fetcher(nursery, memory, self.disk, open_shared(config), self.counters)
        self.tiers = Tiers(memory, self.disk, fetcher, self.counters, config.read_timeout)
        self.open_images = OpenImages(self.tiers, self.retention)
        self.catalogue = Catalogue(layout.catalogue, self.disk)
        self.resolver = Resolver(self.open_images, self.catalogue)
        self.pins = Pins(layout.pins, self.open_images)
        self.opens = NativeOpens(self.tiers, self.open_images.images.values())
        self._nursery = nursery
        # containerd's unmounts wait until all that is dirty on the file system has been written, ours included.
        self._sync_after = 0.5 if config.snapshotter else 5

    @property
    def busy(self) -> bool:
        images = self.open_images.images.values()
        fetching = bool(self.tiers.fetcher.requests) or self.tiers.downloader.busy
        return fetching or any(image.tasks or image.demanded for image in images)

    async def load_cache(self) -> None:
        """Call once the mounts' images are open, so that nothing of theirs is evicted."""
        await self.pins.restore(from_disk=True)
        await blocking(recovery.load, self.disk)
        self.tiers.loaded.set()
        await blocking(self.disk.evict, self.disk.limit, Need.RUNNING)
        await blocking(self.catalogue.open)
        self._nursery.start_soon(self.opens.follow)
        self._nursery.start_soon(self._chores)

    def mounted(self, image: Image) -> None:
        image.origin.missed = functools.partial(guess_neighbours, image)

    def unmounted(self, image: Image) -> None:
        """The image's last mount has gone."""
        self.opens.drain()
        for task in image.tasks.values():
            task.cancel()
        self.tiers.fetcher.call_off(image.origin)
        self.tiers.downloader.call_off(image.origin)
        image.downloading.clear()
        self.counters.prefetch_wasted += sum(image.origin.unused.values())
        image.origin.unused.clear()
        image.warnings.clear()
        image.last_read = 0
        self._complete_soon(image)

    def prefetch(self, image: Image, plan: prefetch.Plan | None = None) -> None:
        if plan is not None:
            self.spawn(image, f"prefetch {id(plan)}", lambda: prefetch.prefetch(image, plan))
        elif image.profile:
            self.spawn(image, "prefetch", lambda: prefetch.prefetch(image, prefetch.plan_of(image.profile)))

    def opened(self, image: Image, row: int, push: Push) -> bool:
        """A file has been opened through FUSE. Return whether the kernel should read it in long strides."""
        if places := image.expected.pop(row, None):
            self.spawn(image, f"pages {row}", lambda: push_pages(image, row, places, push))
        return image.is_read_at_length(row) and self.opened_large(image, row)

    def opened_large(self, image: Image, row: int) -> bool:
        if not image.downloading or (row not in image.downloading and not image.profile):
            self.spawn(image, f"shards {row}", lambda: fetch_other_shards(image, row))
        return True

    def fill(self, image: Image) -> None:
        async def fill() -> None:
            with trio.move_on_after(_CHORES_AT_LEAST_EVERY):
                await trio.sleep(_QUIET)
                while not self.disk.loaded or "prefetch" in image.tasks or time.monotonic() < image.last_read + _QUIET:
                    await trio.sleep(0.1)
            while True:
                try:
                    await warming.warm_all(image, Priority.FILL, lambda done, total: trio.lowlevel.checkpoint())
                    return image.mark("filled")
                except Unavailable:
                    await trio.sleep(5)

        self.spawn(image, "fill", fill)

    def spawn(self, image: Image, name: str, work: Callable[[], Awaitable[None]]) -> None:
        """Run work for an image, unless the same is running. It is cancelled when the image's last mount goes."""

        async def run(scope: trio.CancelScope) -> None:
            try:
                with scope:
                    await work()
            except Error as error:
                log.warning("background work failed", work=name, image=image.name, error=str(error))
            except Exception:
                self.counters.errors["internal"] += 1
                log.exception("background work failed", work=name, image=image.name)
            finally:
                if image.tasks.get(name) is scope:
                    del image.tasks[name]
                self.open_images.release(image)

        if name not in image.tasks or image.tasks[name].cancel_called:
            image.users += 1
            image.tasks[name] = trio.CancelScope()
            self._nursery.start_soon(run, image.tasks[name])

    def in_background(self, function: Callable[[int], None], argument: int) -> None:
        self._nursery.start_soon(blocking, function, argument)

    def _complete_soon(self, image: Image) -> None:
        """Make whole the files that were read through FUSE, so that the next mount reads them natively."""

        def complete(rows: set[int]) -> None:
            for content in map(image.index.content, rows):
                if image.has_chunks(content):
                    make_whole(image, content)

        async def work() -> None:
            with trio.CancelScope(shield=True):
                while image.demanded:
                    # Not at once: the caller may be timing a container's exit, or about to start the next.
                    await trio.sleep(0.2)
                    with trio.move_on_after(_GIVING_WAY):
                        while self._someone_is_starting():
                            await trio.sleep(0.1)
                    rows, image.demanded = image.demanded, set()
                    begun = {row for row in rows if self.tiers.downloader.has_begun(image.index.content_digest(row))}
                    for row in begun:
                        await self.tiers.finish_download(image.origin, image.index.content(row))
                    await blocking(complete, rows - begun)
                    if time.monotonic() < image.last_read + _QUIET:
                        break

        if image.demanded:
            self.spawn(image, "complete", work)

    def _someone_is_starting(self) -> bool:
        now = time.monotonic()
        young = (image for image in self.open_images.images.values() if now < image.origin.epoch + _START)
        return any(image.pushing or now < image.last_read + _QUIET for image in young)

    async def _chores(self) -> None:
        generation, synced = self.disk.generation, time.monotonic()
        quiet_since = synced
        while True:
            await trio.sleep(0.5)
            now = time.monotonic()
            for image in list(self.open_images.images.values()):
                if now > image.last_read + _QUIET:
                    self._complete_soon(image)
            if generation != self.disk.generation:
                generation, quiet_since = self.disk.generation, now
            if now > synced + _CHORES_AT_LEAST_EVERY or (self.disk.unsynced and now > quiet_since + self._sync_after):
                try:
                    await self.flush()
                    await self.pins.restore(from_disk=False)
                except Exception:
                    self.counters.errors["internal"] += 1
                    log.exception("a chore failed")
                synced = time.monotonic()

    async def flush(self) -> None:
        await blocking(recovery.save_recency, self.disk)
        await blocking(recovery.sync, self.disk)


def open_shared(config: Config) -> "SharedTier | None":
    if not config.shared_cache:
        return None
    from cache_tiers.shared.tier import SharedTier

    return SharedTier(config.shared_cache)
