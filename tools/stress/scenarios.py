"""What the chaos run does to a node, and the figures that it takes."""

import contextlib
import os
import random
import signal
import sys
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from tools import servers
from tools.bench.results import MB, Result
from tools.faults import Fault
from tools.stress.reader import OpenFile
from tools.stress.readers import READERS, Readers
from tools.stress.site import Site, index_noise, log_tail, new_site
from tools.stress.stage import Stage
from tools.stress.upsets import UPSETS

_FAULTS = (Fault.ERROR, Fault.THROTTLE, Fault.RESET, Fault.CUT, Fault.CORRUPT)


class Scale(NamedTuple):
    cache_size: int
    kills: int
    failing_seconds: float
    outage_seconds: float
    mounts: int
    cycles: int
    upsets: int


FULL = Scale(100_000_000, kills=200, failing_seconds=15, outage_seconds=30, mounts=200, cycles=1000, upsets=300)
SHORT = Scale(20_000_000, kills=3, failing_seconds=1, outage_seconds=1, mounts=12, cycles=45, upsets=len(UPSETS))


@dataclass
class Run:
    """The image is three times the size of the cache."""

    directory: Path
    s3: servers.S3
    scale: Scale
    seed: int

    def __post_init__(self) -> None:
        self._store = index_noise(self.directory, self.s3, 3 * self.scale.cache_size)

    def site(self, kind: str = "ext4", cache_size: int = 0) -> contextlib.AbstractContextManager[Site]:
        return new_site(self.directory, self.s3, self._store, cache_size or self.scale.cache_size, self.seed, kind)


def _fail(site: Site, share: float) -> None:
    site.proxy.rates = dict.fromkeys(_FAULTS, share / len(_FAULTS))


def _faults_met(site: Site) -> int:
    return sum(request.fault is not None for request in site.proxy.requests)


def kills(run: Run, result: Result) -> None:
    """Each kill comes as soon as every reader has got past the last one, so that a stall is of one kill."""
    dice, evictions, recoveries = random.Random(run.seed), 0, []
    with run.site() as site, Readers(site.directory, site.mount_in_both_modes(), run.seed) as readers:
        _fail(site, 0.1)
        servers.wait_until(lambda: site.stats()["evictions"], "the cache to fill")
        for _ in range(run.scale.kills):
            time.sleep(dice.uniform(0, 0.1))
            stats = site.stats()
            evictions += stats["evictions"]
            killed = time.monotonic()
            os.kill(stats["daemon"]["pid"], signal.SIGKILL)
            site.client.call("ping")
            recoveries.append(time.monotonic() - killed)
            readers.await_progress()
        result.figure("kills", [site.stats()["daemon"]["restarts"]], at_least=run.scale.kills)
        result.figure("faults injected", [_faults_met(site)], at_least=1)
        result.figure("evictions", [evictions], at_least=1)
        readers.finish(result)
        result.figure("from a kill until the daemon answers", recoveries, "s")
        result.figure("longest stall", [readers.longest], "s", at_most=2)


def store_faults(run: Run, result: Result) -> None:
    with run.site() as site, Readers(site.directory, site.mount_in_both_modes(), run.seed) as readers:
        _fail(site, 0.2)
        readers.await_progress()
        time.sleep(run.scale.failing_seconds)
        result.figure("requests that met a fault", [100 * _faults_met(site) / len(site.proxy.requests)], "%")
        site.proxy.down = True
        time.sleep(run.scale.outage_seconds)
        result.figure("chunk reads waiting when the outage ends", [site.stats()["waiting"]])
        site.proxy.down = False
        back = time.monotonic()
        readers.await_progress()
        result.figure("from then until every reader has gone on", [time.monotonic() - back], "s")
        result.figure("retries", [site.stats()["retries"]], at_least=1)
        readers.finish(result)


def upsets(run: Run, result: Result) -> None:
    """Every kind of upset comes once, and then they are drawn by weight. The first that a reader notices ends it."""
    done: Counter[str] = Counter()
    # The image fits, but not with both its segments and its whole files, so there are evictions too.
    with run.site(cache_size=run.scale.cache_size * 5) as site, Stage(site, run.seed) as stage:
        _fail(site, 0.05)
        first, weights = stage.dice.sample(list(UPSETS), len(UPSETS)), [weight for weight, _ in UPSETS.values()]
        with stage.reading(turns=20):
            pass
        while done.total() < run.scale.upsets and not stage.failed:
            name = first.pop() if first else stage.dice.choices(list(UPSETS), weights)[0]
            site.note(name)
            stage.keep_stocked()
            done[name] += UPSETS[name][1](stage) is not False
        result.figure("upsets", [done.total()], at_least=run.scale.upsets)
        for name in UPSETS:
            result.figure(name, [done[name]])
        result.figure("faults injected", [_faults_met(site)], at_least=1)
        if stage.failed:
            print(log_tail(site.directory), file=sys.stderr)
        stage.finish(result)


def hung_store(run: Run, result: Result) -> None:
    """The two stores have the same chunks, so that a read could be made to wait for the other store's request."""
    twin = index_noise(run.directory, run.s3, 3 * run.scale.cache_size)
    with run.site() as site:
        scores = site.directory / "hung"
        mounts = [site.mount(f"hung-{mode}", mode, store=twin) for mode in ("kernel", "fuse")]
        site.proxy.only, site.proxy.stall, site.proxy.rates = twin.rpartition("/")[2], 3600, {Fault.STALL: 1}
        with Readers(scores, mounts, run.seed) as waiting:
            servers.wait_until(lambda: site.stats()["waiting"] >= READERS // 2, "readers to wait for the hung store")
            with Readers(site.directory, site.mount_in_both_modes(), run.seed) as readers:
                readers.await_progress()
                time.sleep(run.scale.failing_seconds)
                readers.finish(result)
                result.figure("longest stall on the healthy store", [readers.longest], "s", at_most=2)
            site.proxy.rates = {}
            site.kill()  # The next serving process asks again at once.
            rows = len(result.rows)
            waiting.finish(result)
            for row in result.rows[rows:]:
                row.label += ", on the store that hung"


def overflow(run: Run, result: Result) -> None:
    """The second pass is on fresh mounts, which hold on to the whole files that the first has left."""
    limit, peak = run.scale.cache_size, 0
    with run.site() as site:
        for which in ("first", "second"):
            mounts = site.mount_in_both_modes()
            with Readers(site.directory, mounts, run.seed, sweep=True) as readers:
                deadline = time.monotonic() + 120
                while readers.running and time.monotonic() < deadline:
                    peak = max(peak, site.disk_use())
                    time.sleep(0.002)
                rows = len(result.rows)
                readers.finish(result)
            for row in result.rows[rows:]:
                row.label += f", {which} pass"
            while site.stats()["prefetching"]:
                peak = max(peak, site.disk_use())
                time.sleep(0.01)
            for mount in mounts:
                site.umount(mount)
        result.ratio("peak disk use by statvfs against the limit", [peak / MB], [limit / MB], "MB", at_most=1.1)


class _Usage(NamedTuple):
    megabytes: float
    descriptors: int
    loop_devices: int


def _loop_devices(site: Site) -> int:
    loops = 0
    for backing in Path("/sys/block").glob("loop*/loop/backing_file"):
        with contextlib.suppress(OSError):
            loops += backing.read_text().startswith(f"{site.client.layout.root}/")
    return loops


def _usage(site: Site, mounted: bool = False) -> _Usage:
    servers.wait_until(lambda: not site.stats()["prefetching"], "the daemon to go idle")
    processes = [site.supervisor, *site.supervisor.children()]
    # The kernel frees a loop device a moment after its last user has gone.
    deadline = time.monotonic() + (0 if mounted else 10)
    while (loops := _loop_devices(site)) and time.monotonic() < deadline:
        time.sleep(0.05)
    return _Usage(sum(p.memory_info().rss for p in processes) / MB, sum(p.num_fds() for p in processes), loops)


def _mount_and_read(site: Site, name: str, number: int) -> Path:
    """Both modes in turn, with and without a writable layer."""
    mount = site.mount(name, ("kernel", "fuse")[number % 2], rw=number % 4 > 1)
    with contextlib.closing(OpenFile(mount / f"file{number % 5}")) as file:
        # Not by mmap: a page fault keeps the GIL, and the proxy that must answer it runs in this process.
        if not file.is_right(0, 65536, mapped=False):
            raise RuntimeError(f"{file.name} in {mount} has a wrong byte")
    return mount


def _growth(result: Result, what: str, before: _Usage, after: _Usage) -> None:
    # The slack is for connections to the store and from clients, which come and go.
    result.ratio(f"memory {what}", [after.megabytes], [before.megabytes], "MB", at_most=1.1)
    result.figure(f"more descriptors {what}", [after.descriptors - before.descriptors], at_most=8)
    result.figure(f"loop devices {what.partition(', ')[0]}", [after.loop_devices], at_most=0)


def many_mounts(run: Run, result: Result) -> None:
    scale, marks = run.scale, []
    with run.site() as site:
        for _ in range(2):
            mounts = [_mount_and_read(site, f"mount{number}", number) for number in range(scale.mounts)]
            full = _usage(site, mounted=True)
            for mount in mounts:
                site.umount(mount)
            marks.append(_usage(site))
        result.figure(f"memory with {scale.mounts} mounts at once", [full.megabytes], "MB")
        result.figure(f"descriptors with {scale.mounts} mounts at once", [full.descriptors])
        _growth(result, "after a second such round, against the first", *marks)
    # EROFS cannot mount a file on tmpfs directly, so here every kernel-mode mount takes a loop device.
    with run.site("tmpfs") as site:
        for number in range(scale.cycles):
            if number == scale.cycles // 3:
                before = _usage(site)
            site.umount(_mount_and_read(site, "mount", number))
        _growth(result, f"after {scale.cycles:,} cycles, against a third of the way", before, _usage(site))


SCENARIOS: dict[str, tuple[str, Callable[[Run, Result], None]]] = {
    "kills": ("`kill -9` of the serving process under 16 readers, with 10% of requests failing, and eviction", kills),
    "store-faults": ("16 readers with 20% of requests failing, and through an outage", store_faults),
    "upsets": ("Readers and a container while the cache is damaged, wiped, filled up or detached", upsets),
    "hung-store": ("16 readers of a healthy store beside 16 that wait for a hung one", hung_store),
    "overflow": ("16 readers read an image of three times the cache's size, twice", overflow),
    "many-mounts": ("Many mounts at once, and many cycles of mounting, reading and unmounting", many_mounts),
}
