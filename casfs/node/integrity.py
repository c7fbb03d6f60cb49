"""Keeps damaged whole files from the kernel, which serves them unchecked, without making a start wait for a check.

A file that may have changed is a *suspect*, and is hashed before a mount or `casfs warm` counts on it. All others are
hashed in the background.
"""

import time
import weakref
from collections.abc import Collection, Iterator

import structlog
import trio

from cache_tiers.digest import Digest
from cache_tiers.disk import checking
from cache_tiers.disk.changes import Changes
from cache_tiers.disk.scrub import Scrub
from cache_tiers.tasks import blocking
from cache_tiers.tiers import Tiers
from casfs.node.image import OpenImage

_ROUND_SECONDS = 24 * 3600
_IDLE_AFTER = 5.0
_SLICE = 0.1
_SLICE_EVERY_WHILE_BUSY = 10.0

log = structlog.get_logger()


def _digests(image: OpenImage) -> Iterator[Digest]:
    return map(image.index.content_digest, range(image.index.content_count))


class Integrity:
    def __init__(self, tiers: Tiers, images: Collection[OpenImage]) -> None:
        self._disk = tiers.disk
        self._counters = tiers.counters
        self._images = images
        self._changes = Changes(tiers.disk)
        self._preferred: weakref.WeakSet[OpenImage] = weakref.WeakSet()
        self.scrub = Scrub(tiers.disk)
        self.volume_replaced = trio.Event()
        """Set when the cache's path leads to another file system, whose files only a new serving process can count."""

    async def check_suspects(self, image: OpenImage) -> None:
        """When this returns, none of the image's whole files is known or suspected to be damaged."""
        if not await blocking(self._check_suspects, image):
            self.volume_replaced.set()
            await trio.sleep_forever()  # The client sends its request again, to the next serving process.

    def _check_suspects(self, image: OpenImage) -> bool:
        if self._disk.volume.is_replaced():
            return False
        self._changes.collect()
        for digest in _digests(image) if self._disk.suspects else ():
            if digest in self._disk.suspects:
                checking.settle(self._disk, digest)
        return True

    async def follow_changes(self) -> None:
        """Check a file as soon as another program has changed it, since a running container may be reading it."""
        while not await blocking(self._check_changed):
            with trio.move_on_after(0.5):
                events = self._changes.events
                await (trio.lowlevel.wait_readable(events.fileno()) if events else trio.sleep_forever())
                await trio.sleep(0.02)  # A start writes thousands of files, whose events are best read together.
        log.warning("another file system is now mounted at the cache; counting its files", cache=str(self._disk.root))
        self.volume_replaced.set()

    def _check_changed(self) -> bool:
        """Return whether the volume has been replaced."""
        if self._disk.volume.is_replaced():
            return True
        if self._changes.is_watching:
            self._changes.collect()
        while self._changes.found:
            if (digest := self._changes.found.pop()) in self._disk.suspects:
                checking.settle(self._disk, digest)
        return False

    async def keep_scrubbing(self) -> None:
        """Begin a round now and daily. It reads for a tenth of the time on an idle node, and a hundredth otherwise."""
        await blocking(self.scrub.begin)
        activity, began = self._activity(), time.monotonic()
        active = sliced = began
        while True:
            idle = time.monotonic() > active + _IDLE_AFTER
            await trio.sleep(_SLICE if idle and self._disk.suspects else 9 * _SLICE)
            now, before, activity = time.monotonic(), activity, self._activity()
            active = active if activity == before else now
            if self.scrub.is_done:
                if now > began + _ROUND_SECONDS:
                    began = now
                    self._preferred.clear()
                    await blocking(self.scrub.begin)
            elif now > active + _IDLE_AFTER or now > sliced + _SLICE_EVERY_WHILE_BUSY:
                for image in [each for each in self._images if each.files.mounted and each not in self._preferred]:
                    self._preferred.add(image)
                    await blocking(self.scrub.prefer, _digests(image))
                await blocking(self.scrub.advance, _SLICE)
                sliced = time.monotonic()

    def _activity(self) -> tuple[int, ...]:
        return self._disk.generation, self._counters.fuse_reads, self._counters.native_opens
