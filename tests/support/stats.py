"""A made-up stats document in which no two figures are alike, and the HTTP port serving one."""

import contextlib
import socket

from casfs import __version__
from casfs.observe import http
from casfs.observe.report import (
    DaemonStats,
    FileWait,
    ImageStats,
    Interval,
    Latency,
    Moment,
    MountStats,
    Part,
    PrefetchStats,
    StartStats,
    Stats,
    TierStats,
    Usage,
    Used,
)

AWKWARD_NAME = '<img src=x onerror="document.title=1">[red]\\"\n\x1b[2J'


def _tier(hits, misses, size):
    return TierStats(hits, misses, size, hits / (hits + misses), Latency([0.001, 0.1], [hits - 3, 2, 1], 4.5))


def _image(name, digest, size, resident):
    return ImageStats(
        name=name,
        used=Used(10_000_000, 30_000_000, 60_000_000),
        digest=digest * 64,
        store="s3://images/casfs",
        size=size,
        resident=resident,
        fetched=60_000_000,
        waited_seconds=1.25,
        pinned=False,
        mounts=[MountStats("1", "/mnt/caf\udce9", "kernel", False, "mount")],
        started=1_700_000_000.0,
        moments=[Moment(0.25, "mounted")],
        intervals=[Interval(0.2, 1.5, "profile", 50_000_000), Interval(1, 2, "wait", 0), Interval(3, 4, "demand", 9)],
    )


def _start():
    return StartStats(
        image="job:1",
        digest="c" * 64,
        started=1_700_000_000.0,
        ended=True,
        seconds=4.5,
        mount_seconds=0.25,
        waited_seconds=2.75,
        used=Used(0, 1_000_000, 3_000_000),
        plans=["recorded"],
        waits=[FileWait("/usr/lib/libbig.so", 1.5), FileWait(AWKWARD_NAME, 0.5)],
        files_waited_for=31,
        missed=Part(2_000_000, 30, ["/usr/lib/libbig.so"]),
        unused=Part(700_000, 1, ["/old/module.pyc"]),
        fetched=21_000_000,
        link_rate=88_000_000.0,
        advice="Record it again.",
    )


def sample_stats():
    return Stats(
        used=Used(500_000_000, 375_000_000, 125_000_000),
        starts=[_start()],
        pods={},
        tiers={"memory": _tier(300, 700, 10**6), "disk": _tier(9999, 1, 10**9), "store": _tier(40, 0, 6 * 10**7)},
        native_opens=1484,
        fuse_reads=950,
        store_requests=57,
        waited_seconds=2.5,
        waiting=6,
        prefetch=PrefetchStats(55_000_000, 50_000_000, 4_000_000),
        prefetching=True,
        retries=7,
        hedges=8,
        evictions=9,
        evicted_bytes=11_000,
        errors={"store": 12, "damaged": 0, "disk": 0, "read": 0, "gc": 0, "internal": 0},
        cache=Usage(2 * 10**9, 50 * 10**9),
        memory=Usage(10**8, 256 * 10**6),
        snapshotter={
            "lazy": 13,
            "unindexed": 14,
            "not_allowed": 0,
            "untrusted": 0,
            "store_unreachable": 0,
            "disabled": 0,
        },
        images=[_image("torch:latest", "a", 14 * 10**8, 35 * 10**7), _image(AWKWARD_NAME, "b", 0, 0)],
        daemon=DaemonStats(__version__, 0, 0, 1_700_000_000.0, 0, True),
    )


@contextlib.contextmanager
def serving(stats=sample_stats, failures=list):
    """Yield the address of the port, as HOST:PORT."""
    with socket.create_server(("127.0.0.1", 0), backlog=512) as listener, http.serve(listener, stats, failures):
        yield f"127.0.0.1:{listener.getsockname()[1]}"
