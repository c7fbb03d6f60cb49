"""Keeps mounted and pinned images readable when `casfs gc` deletes them from their store.

Once gc has marked such an image, the node fetches the rest of it, and evicts none of it while it is in use. Until all
of it is here, which is never if it does not fit the cache, a node that may write the store also asks gc to spare it.
"""

import functools
from typing import NamedTuple

import structlog
import trio

from cache_tiers.digest import format_digest
from cache_tiers.disk.tier import KEPT_SHARE
from cache_tiers.errors import Error, Unavailable
from cache_tiers.fetch.requests import Priority
from cache_tiers.tasks import blocking
from casfs.mounts.mounts import Mounts
from casfs.node.image import OpenImage
from casfs.node.node import Node
from casfs.prefetch import warming
from indexer.gc.leases import EXPIRY
from indexer.gc.notice import Fate, Notices

# Each check renews the lease that holds gc back, so several checks must fit into a lease's life.
_EVERY = EXPIRY / 5
_RETRY_AFTER = 3600.0

log = structlog.get_logger()


class _Failure(NamedTuple):
    time: float
    reason: str


class Rescue:
    def __init__(self, node: Node, mounts: Mounts) -> None:
        self._node = node
        self._mounts = mounts
        self._notices: dict[str, Notices] = {}
        self._endangered: set[OpenImage] = set()
        self._failures: dict[OpenImage, _Failure] = {}
        """Images that failed for a lasting reason. Fetching them again at every check would churn the cache."""

    async def run(self) -> None:
        while True:
            try:
                await self.look()
            except Exception:
                self._node.counters.errors["internal"] += 1
                log.exception("cannot check gc's marks")
            await trio.sleep(_EVERY)

    async def look(self) -> None:
        in_use = self._in_use()
        self._endangered &= in_use
        async with trio.open_nursery() as nursery:
            for url in {image.store_url for image in in_use}:
                nursery.start_soon(self._look_at_store, url, [image for image in in_use if image.store_url == url])
        self._failures = {image: each for image, each in self._failures.items() if image in self._endangered}
        self._keep(self._node.retention.irreplaceable & self._endangered)

    def _in_use(self) -> set[OpenImage]:
        return {mount.image for mount in self._mounts.live.values() if mount.image} | set(self._node.retention.pinned)

    async def _look_at_store(self, url: str, images: list[OpenImage]) -> None:
        notices = self._notices.setdefault(url, Notices(images[0].origin.store))
        try:
            fates = await blocking(notices.fates, [image.index for image in images])
        except Error as error:
            log.warning("cannot check gc's marks", store=url, error=str(error))
            return
        lacking = []
        for image in images:
            if fates[image.index.digest] is Fate.KEPT:
                self._endangered.discard(image)
            else:
                self._endangered.add(image)
                if not await self._secure(image, fates[image.index.digest]):
                    lacking.append(image)
        spared = [image for image in lacking if fates[image.index.digest] is Fate.MARKED]
        if spared:
            try:
                await blocking(notices.claim, [image.index for image in spared])
            except Error as error:
                log.info("cannot ask gc to spare an image that is not here yet", store=url, error=str(error))
                spared = []
        for image in lacking:
            if image in self._failures and image not in spared:
                self._report(image, fates[image.index.digest])

    async def _secure(self, image: OpenImage, fate: Fate) -> bool:
        """Return whether all of the image is cached and safe from eviction. If not, begin to fetch it."""
        retention = self._node.retention
        if image in self._failures and trio.current_time() < self._failures[image].time + _RETRY_AFTER:
            return False
        self._failures.pop(image, None)
        if image not in retention.irreplaceable:
            if not await blocking(self._fits, image):
                self._fail(image, f"it does not fit in the cache: {self._node.disk.how_to_grow}")
                return False
            self._keep(retention.irreplaceable | {image})
        if await blocking(image.resident) >= image.index.tables.size:
            return True
        if image in self._in_use():
            self._mounts.prefetcher.spawn(image, "rescue", functools.partial(self._fetch, image, fate))
        return False

    def _fits(self, image: OpenImage) -> bool:
        kept = self._node.retention.irreplaceable | {image}
        digests = {each.index.digest for each in kept}
        pinned = sum(pin.size for pin in list(self._node.pins.pins.values()) if pin.digests[0] not in digests)
        return pinned + sum(map(warming.stored_size, kept)) <= self._node.disk.limit * KEPT_SHARE

    async def _fetch(self, image: OpenImage, fate: Fate) -> None:
        log.warning("fetching the rest of an image that gc is removing from its store", image=image.name)
        try:
            await warming.warm_all(image, Priority.FILL, lambda done, total: trio.lowlevel.checkpoint())
        except Unavailable:
            raise  # The next check tries again.
        except Error as error:
            self._fail(image, str(error))
            # A part that can still be fetched again is not worth the room that other images need.
            if fate is Fate.MARKED:
                self._keep(self._node.retention.irreplaceable - {image})
        else:
            log.info("the image no longer needs its store", image=image.name)

    def _fail(self, image: OpenImage, reason: str) -> None:
        self._failures[image] = _Failure(trio.current_time(), reason)

    def _report(self, image: OpenImage, fate: Fate) -> None:
        self._node.counters.errors["gc"] += 1
        if fate is Fate.DELETED:
            problem, fix = "gc has deleted an image that is in use, so uncached reads fail", "index it again"
        else:
            problem = "gc will delete an image that is in use, and the node cannot keep it"
            fix = f"give it a name: casfs tag image@{format_digest(image.index.digest)} NAME:TAG"
        log.error(problem, image=image.name, store=image.store_url, error=self._failures[image].reason, fix=fix)

    def _keep(self, images: frozenset[OpenImage]) -> None:
        if images != self._node.retention.irreplaceable:
            self._node.retention.irreplaceable = images
            self._node.disk.reconsider()
