"""The stats document: what `/stats` serves and `casfs stats --json` prints.

Counts start at zero when the serving process starts. Tier hits and misses count what containers asked for, once for
each chunk of each FUSE read, and never prefetch. A read that waited for a prefetch under way is a miss in memory and on
disk.
"""

import msgspec

from cache_tiers import counters


class Used(msgspec.Struct, frozen=True):
    """What containers used, in bytes. A chunk counts once in each start, and a native open as its whole file."""

    cached: int
    """The node had them before the start."""
    prefetched: int
    """Fetched for the start, and there before they were asked for."""
    waited: int

    @classmethod
    def of(cls, used: counters.Used) -> "Used":
        return cls(used.cached, used.prefetched, used.waited)


class Latency(msgspec.Struct):
    """How long the chunk reads that this tier answered took."""

    bounds: list[float]
    """Upper bounds in seconds."""
    counts: list[int]
    """For each bound, not cumulative; one more at the end for what lay above them all."""
    sum: float


class TierStats(msgspec.Struct):
    hits: int
    """For `disk`, native opens are included. For `store`, chunk reads that waited for it and got their bytes."""
    misses: int
    """Passed on to the next tier; for `store`, chunk reads that ended in EIO."""
    bytes: int
    """For `memory` and `disk`, the size of the chunks (and natively opened files) that hit. For `shared` and `store`,
    all that was downloaded from them, prefetch and indexes included."""
    hit_rate: float
    """hits / (hits + misses), or 0 when there were none."""
    latency: Latency


class PrefetchStats(msgspec.Struct):
    """Stored (compressed) bytes fetched for a profile, by read-ahead or by guessing; not by `warm` or `--fill`."""

    bytes: int
    used: int
    wasted: int
    """Still unread when the image's last mount went."""


class Usage(msgspec.Struct):
    used: int
    limit: int


class MountStats(msgspec.Struct):
    id: str
    target: str
    mode: str
    """`kernel` or `fuse`."""
    writable: bool
    purpose: str
    """`mount`, `container` (from `casfs run`) or `snapshot`."""


class Moment(msgspec.Struct):
    at: float
    """Seconds since the image was asked for."""
    what: str


class Interval(msgspec.Struct):
    start: float
    end: float
    what: str
    """`wait` when a container waited; for a fetch, why: `demand`, `profile`, `readahead`, `guess`, `warm`, `fill`."""
    bytes: int


class ImageStats(msgspec.Struct):
    name: str
    """The name by which the image was last requested, for display."""
    digest: str
    store: str
    size: int
    resident: int
    """How much of `size` can be read without the network."""
    fetched: int
    """Bytes of packs downloaded for it."""
    waited_seconds: float
    pinned: bool
    mounts: list[MountStats]
    started: float
    """When the image was requested, in seconds since 1970."""
    moments: list[Moment]
    intervals: list[Interval]
    """The first 500 waits and fetches in the image's first two minutes."""
    used: Used


class FileWait(msgspec.Struct):
    path: str
    seconds: float


class Part(msgspec.Struct):
    """A selection of an image's bytes, with the files that they lie in."""

    bytes: int
    files: int
    paths: list[str]
    """The paths of the ten files that have most of these bytes."""


class StartStats(msgspec.Struct):
    image: str
    digest: str
    started: float
    """When its first mount was asked for, in seconds since 1970."""
    ended: bool
    seconds: float
    """The time until the last read of data that this start had not read before."""
    mount_seconds: float
    waited_seconds: float
    """For how long at least one read waited for the network."""
    used: Used
    plans: list[str]
    """What prefetch went by: `recorded` (the profile), `learned` (records not yet merged into it), both or neither."""
    waits: list[FileWait]
    """The ten files that were waited for longest."""
    files_waited_for: int
    missed: Part
    """Needed from the network, and in no plan. Empty when there was no plan."""
    unused: Part
    """Fetched for a plan, and not used."""
    fetched: int
    link_rate: float
    """Bytes a second, while any request was under way."""
    advice: str


class DaemonStats(msgspec.Struct):
    version: str
    pid: int
    holder_pid: int
    """The supervisor's process ID, under its released name."""
    started: float
    restarts: int
    """How often the serving process has died. Reloads do not count."""
    resend: bool | None
    """True with root, where a new serving process takes over unanswered reads, and otherwise None."""
    failures: list[str] = []
    """What does not work now, and why. With any, /healthz answers 503."""
    warnings: list[str] = []
    """Settings that could not be applied, such as a port that is taken. The daemon goes on without them."""


class Stats(msgspec.Struct):
    tiers: dict[str, TierStats]
    """`memory`, `disk`, `shared` (only with a shared cache) and `store`."""
    native_opens: int
    """Opens of whole cached files that the kernel served by itself. Back-to-back opens of one file may count once."""
    fuse_reads: int
    store_requests: int
    waited_seconds: float
    """The sum over chunk reads of the time spent waiting for the network."""
    waiting: int
    """Chunk reads that are waiting now."""
    prefetch: PrefetchStats
    prefetching: bool
    """Whether any background work is left."""
    retries: int
    hedges: int
    """Second requests, sent because the first was unusually slow."""
    evictions: int
    evicted_bytes: int
    errors: dict[str, int]
    """Always `store` (failed requests), `damaged` (chunks or files that failed their check), `disk` (failed cache
    writes), `read` (reads answered with EIO), `gc` (gc removes an image in use) and `internal`."""
    cache: Usage
    memory: Usage
    snapshotter: dict[str, int]
    """Always `lazy`, `unindexed`, `not_allowed`, `untrusted`, `store_unreachable` and `disabled`."""
    images: list[ImageStats]
    """The mounted images."""
    daemon: DaemonStats
    used: Used
    starts: list[StartStats]
    """The starts under way and the last 20 that have ended, newest first."""
    pods: dict[str, int]
    """Containers under `casfs-runc`: `restored`, `booted`, `restore_failed`, `saved`, `save_skipped`, `save_failed`."""
