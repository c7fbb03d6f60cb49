"""The stats document as Prometheus metrics."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from msgspec.structs import asdict
from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily as Counter
from prometheus_client.core import GaugeMetricFamily as Gauge
from prometheus_client.core import HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from casfs.observe.report import ImageStats, Stats


def _by(kind: type[Counter | Gauge], name: str, text: str, label: str, values: Mapping[str, float]) -> Metric:
    family = kind(f"casfs_{name}", text, labels=[label])
    for key, value in values.items():
        family.add_metric([key], value)
    return family


def _used(stats: Stats) -> Iterator[Metric]:
    text = "Bytes that containers used: already on the node, prefetched in time, or waited for."
    yield _by(Counter, "used_bytes", text, "source", asdict(stats.used))
    family = Counter("casfs_image_used_bytes", text, labels=["image", "digest", "store", "source"])
    for image in stats.images:
        for source, size in asdict(image.used).items():
            family.add_metric([*_labels(image), source], size)
    yield family


def _labels(image: ImageStats) -> list[str]:
    """A label must be UTF-8, which a path need not be."""
    return [text.encode(errors="backslashreplace").decode() for text in (image.name, image.digest, image.store)]


def _tiers(stats: Stats) -> Iterator[Metric]:
    for field, text in (
        ("hits", "Chunk reads that the tier answered; for disk, native opens too."),
        ("misses", "Chunk reads that the tier passed on; for store, those that failed."),
        ("bytes", "Bytes that hit in memory or on disk; all bytes downloaded from shared or store."),
    ):
        yield _by(Counter, f"tier_{field}", text, "tier", {name: getattr(t, field) for name, t in stats.tiers.items()})
    family = HistogramMetricFamily("casfs_read_duration_seconds", "Time of chunk reads, by tier.", labels=["tier"])
    for name, tier in stats.tiers.items():
        bounds = [*map(str, tier.latency.bounds), "+Inf"]
        buckets = zip(bounds, itertools.accumulate(tier.latency.counts), strict=True)
        family.add_metric([name], list(buckets), tier.latency.sum)
    yield family


def _node(stats: Stats) -> Iterator[Metric]:
    for kind, name, value, text in (
        (Counter, "native_opens", stats.native_opens, "Opens of cached files that the kernel served by itself."),
        (Counter, "fuse_reads", stats.fuse_reads, "Reads that reached the daemon."),
        (Counter, "store_requests", stats.store_requests, "Requests sent to stores."),
        (Counter, "store_retries", stats.retries, "Requests sent again after a failure."),
        (Counter, "store_hedges", stats.hedges, "Second requests, sent because the first was slow."),
        (Counter, "wait_seconds", stats.waited_seconds, "Time that chunk reads spent waiting for the network."),
        (Gauge, "waiting_reads", stats.waiting, "Chunk reads that are waiting for the network now."),
        (Counter, "prefetch_bytes", stats.prefetch.bytes, "Compressed bytes fetched before they were asked for."),
        (Counter, "prefetch_used_bytes", stats.prefetch.used, "Prefetched bytes that were then read."),
        (Counter, "prefetch_wasted_bytes", stats.prefetch.wasted, "Prefetched bytes still unread at unmount."),
        (Gauge, "prefetching", stats.prefetching, "1 while background work is left."),
        (Counter, "evictions", stats.evictions, "Entries evicted from the disk tier."),
        (Counter, "evicted_bytes", stats.evicted_bytes, "Bytes evicted from the disk tier."),
        (Gauge, "mounts", sum(len(image.mounts) for image in stats.images), "Mounts of all images."),
        (Gauge, "start_time_seconds", stats.daemon.started, "When the serving process started, since 1970."),
        (Counter, "restarts", stats.daemon.restarts, "Deaths of the serving process; reloads do not count."),
    ):
        yield kind(f"casfs_{name}", text, value=value)
    for field, text in (("used", "Bytes that the tier holds."), ("limit", "The most that the tier may hold.")):
        values = {"memory": getattr(stats.memory, field), "disk": getattr(stats.cache, field)}
        yield _by(Gauge, f"cache_{field}_bytes", text, "tier", values)
    yield _by(Counter, "errors", "Failures, by what failed.", "kind", stats.errors)
    yield _by(Counter, "snapshotter_layers", "Layers that containerd asked for.", "outcome", stats.snapshotter)
    yield _by(Counter, "pod_containers", "Restores, boots and saves under casfs-runc.", "outcome", stats.pods)
    yield _by(Gauge, "version_info", "The release that is serving.", "version", {stats.daemon.version: 1})
    if stats.daemon.resend is not None:
        yield Gauge("casfs_resend_supported", "1 if reads under way outlive a crash.", value=stats.daemon.resend)


def _images(stats: Stats) -> Iterator[Metric]:
    kind: type[Counter | Gauge]
    for kind, name, field, text in (
        (Gauge, "size_bytes", "size", "The size of a mounted image."),
        (Gauge, "resident_bytes", "resident", "How much of the image can be read without the network."),
        (Gauge, "pinned", "pinned", "1 if the image is pinned."),
        (Counter, "fetched_bytes", "fetched", "Bytes of packs downloaded for the image."),
        (Counter, "wait_seconds", "waited_seconds", "Time that reads of the image waited for the network."),
    ):
        family = kind(f"casfs_image_{name}", text, labels=["image", "digest", "store"])
        for image in stats.images:
            family.add_metric(_labels(image), getattr(image, field))
        yield family


@dataclass
class StatsCollector(Collector):
    stats: Stats

    def collect(self) -> Iterable[Metric]:
        return itertools.chain(_used(self.stats), _tiers(self.stats), _node(self.stats), _images(self.stats))


def exposition(stats: Stats) -> bytes:
    return generate_latest(StatsCollector(stats))
