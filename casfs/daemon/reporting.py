"""Fills in the stats document."""

import os
import time
import weakref
from collections import Counter
from typing import Any, get_args

import msgspec

from cache_tiers.counters import LATENCY_BOUNDS, TierCounters
from cache_tiers.digest import format_digest
from cache_tiers.errors import Error, NotFound
from cache_tiers.stores.base import NoStore
from cache_tiers.tasks import blocking
from casfs import __version__
from casfs.control.operations import PodOutcome
from casfs.daemon.config import Resources
from casfs.daemon.health import Health
from casfs.daemon.starts import Starts
from casfs.mounts.mounts import Mounts
from casfs.node.image import OpenImage
from casfs.node.node import Node
from casfs.observe import report
from casfs.snapshotter.node import Outcome


def _tier(counters: TierCounters, more_hits: int = 0) -> report.TierStats:
    hits = counters.hits + more_hits
    latency = report.Latency(LATENCY_BOUNDS, list(counters.latencies), counters.seconds)
    return report.TierStats(hits, counters.misses, counters.bytes, hits / (hits + counters.misses or 1), latency)


class Reporting:
    def __init__(self, node: Node, mounts: Mounts, starts: Starts, resources: Resources, health: Health) -> None:
        self.snapshotter: Counter[str] = Counter(dict.fromkeys(get_args(Outcome), 0))
        self.pods: Counter[str] = Counter(dict.fromkeys(get_args(PodOutcome), 0))
        resend = True if mounts.privileged else None
        self.daemon = report.DaemonStats(
            __version__, os.getpid(), resources.holder, time.time(), resources.restarts, resend
        )
        self._health = health
        self._node = node
        self._mounts = mounts
        self._starts = starts
        self._residents: weakref.WeakKeyDictionary[OpenImage, tuple[int, int]] = weakref.WeakKeyDictionary()

    async def ping(self) -> Any:
        return msgspec.to_builtins(self.daemon)

    async def stats(self) -> Any:
        return msgspec.to_builtins(await self.collect())

    async def check_store(self, store: str) -> None:
        """Ask for a name that no image has, which takes no more rights than a node needs."""
        opened = await self._node.open_images.store(store)
        try:
            await blocking(opened.get, f"names/casfs-check/{os.urandom(8).hex()}")
        except NoStore:
            raise
        except NotFound:
            return
        raise Error(f"{opened.url} has an answer for a key that no store holds: check the URL, and any proxy")

    async def collect(self) -> report.Stats:
        node, counters = self._node, self._node.counters
        mounted = dict.fromkeys(mount.image for mount in self._mounts.live.values() if mount.image and mount.mounted)
        busy = self._mounts.prefetcher.busy or self._starts.busy
        starts = await self._starts.accounts()
        images = [await self._image(image) for image in mounted]
        node.opens.drain()
        tiers = {"memory": _tier(counters.memory), "disk": _tier(counters.disk, counters.native_opens)}
        if node.tiers.network.shared:
            tiers["shared"] = _tier(counters.shared)
        return report.Stats(
            used=report.Used.of(counters.used),
            tiers=tiers | {"store": _tier(counters.store)},
            native_opens=counters.native_opens,
            fuse_reads=counters.fuse_reads,
            store_requests=counters.store_requests,
            waited_seconds=counters.waited_seconds,
            waiting=counters.waiting,
            prefetch=report.PrefetchStats(counters.prefetched, counters.prefetch_used, counters.prefetch_wasted),
            prefetching=busy or self._mounts.prefetcher.busy,
            retries=counters.retries,
            hedges=counters.hedges,
            evictions=counters.evictions,
            evicted_bytes=counters.evicted_bytes,
            errors=dict(counters.errors),
            cache=report.Usage(node.disk.used, node.disk.size),
            memory=report.Usage(node.tiers.memory.used, node.tiers.memory.limit),
            snapshotter=dict(self.snapshotter),
            images=images,
            pods=dict(self.pods),
            starts=starts,
            daemon=msgspec.structs.replace(
                self.daemon, failures=list(self._health.failures.values()), warnings=self._health.warnings
            ),
        )

    async def _image(self, image: OpenImage) -> report.ImageStats:
        # Counting takes a pass over the index, so it is done once for all who ask, and only after a change.
        async with self._mounts.locked("residents"):
            generation = self._node.disk.generation
            if self._residents.get(image, (None,))[0] != generation:
                self._residents[image] = generation, await blocking(image.resident)
        return report.ImageStats(
            name=image.name,
            used=report.Used.of(image.timeline.used),
            digest=format_digest(image.index.digest),
            store=image.store_url,
            size=image.index.tables.size,
            resident=self._residents[image][1],
            fetched=image.timeline.fetched,
            waited_seconds=image.timeline.waited,
            pinned=image in self._node.retention.pinned,
            mounts=[
                report.MountStats(
                    each.id, each.target.decode(errors="backslashreplace"), each.mode, each.writable, each.purpose
                )
                for each in self._mounts.of_image(image)
                if not each.detached
            ],
            started=image.timeline.started,
            moments=[report.Moment(at, what) for what, at in image.timeline.moments.items()],
            intervals=[report.Interval(*interval) for interval in image.timeline.intervals],
        )
