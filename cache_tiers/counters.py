"""What the tiers count. These are plain numbers, because several are touched on every read."""

import bisect
from dataclasses import dataclass, field

LATENCY_BOUNDS = [0.00005, 0.0002, 0.001, 0.005, 0.025, 0.05, 0.1, 0.25, 1.0, 5.0, 30.0, 120.0]


@dataclass
class TierCounters:
    hits: int = 0
    misses: int = 0
    bytes: int = 0
    latencies: list[int] = field(default_factory=lambda: [0] * (len(LATENCY_BOUNDS) + 1))
    seconds: float = 0.0

    def hit(self, seconds: float, size: int = 0, count: int = 1) -> None:
        self.hits += count
        self.bytes += size
        self.seconds += seconds * count
        self.latencies[bisect.bisect_left(LATENCY_BOUNDS, seconds)] += count


@dataclass
class Tally:
    """What one read through the shared cache cost. Only the store's bytes include the rounding out to blocks."""

    shared_bytes: int = 0
    store_bytes: int = 0
    store_requests: int = 0


@dataclass
class Used:
    """The bytes that containers used, by how they came to be on the node."""

    cached: int = 0
    prefetched: int = 0
    waited: int = 0


@dataclass
class Counters:
    used: Used = field(default_factory=Used)
    memory: TierCounters = field(default_factory=TierCounters)
    disk: TierCounters = field(default_factory=TierCounters)
    shared: TierCounters = field(default_factory=TierCounters)
    store: TierCounters = field(default_factory=TierCounters)
    native_opens: int = 0
    fuse_reads: int = 0
    store_requests: int = 0
    waited_seconds: float = 0.0
    waiting: int = 0
    prefetched: int = 0
    prefetch_used: int = 0
    prefetch_wasted: int = 0
    retries: int = 0
    hedges: int = 0
    evictions: int = 0
    evicted_bytes: int = 0
    errors: dict[str, int] = field(
        default_factory=lambda: dict.fromkeys(("store", "damaged", "disk", "read", "gc", "internal"), 0)
    )
