"""A node with an empty cache: a new cache directory and a new, idle daemon that has seen no image."""

import contextlib
import json
import subprocess
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from casfs.cache_layout import CacheLayout
from tools import old_kernel, servers
from tools.bench.commands import CASFS, Done, peaks_by_pid, run
from tools.bench.links import StoreLink
from tools.bench.programs import Command
from tools.bench.results import MB
from tools.bench.rig import Rig


class Start(NamedTuple):
    seconds: float
    requests: int
    megabytes: float
    """Like `requests`, with whatever the daemon went on to fetch in the background."""
    daemon_peak: float


class Node:
    def __init__(self, link: servers.Link, directory: Path, env: Mapping[str, str]) -> None:
        self.link = link
        self.directory = directory
        self.env = env

    def casfs(self, *args: object) -> Done:
        return run(*CASFS, *args, env=self.env)

    def stats(self) -> Any:
        return json.loads(self.casfs("stats", "--json").output)

    def processes(self) -> list[psutil.Process]:
        supervisor = psutil.Process(int(CacheLayout(self.directory / "cache").pid.read_text()))
        return [supervisor, *supervisor.children(recursive=True)]

    def peak(self) -> float:
        """Return the sum of the memory peaks of the daemon's processes, in MB."""
        return sum(peaks_by_pid(self.processes()).values())

    def cpu_seconds(self) -> float:
        total = 0.0
        for process in self.processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                total += sum(process.cpu_times()[:2])
        return total

    def settle(self) -> None:
        """Wait until the daemon has no background work left, and has stopped using the processor."""

        def idle() -> bool:
            before = self.cpu_seconds()
            time.sleep(0.15)
            return self.cpu_seconds() - before < 0.015 and not self.stats()["prefetching"]

        servers.wait_until(idle, "the daemon to go idle", 300)

    def with_later_work(self, done: Done) -> Done:
        """Add to the CPU time of a command that has just ended what the daemon goes on to use until it is idle."""
        before = self.cpu_seconds()
        self.settle()
        return done._replace(cpu=done.cpu + self.cpu_seconds() - before)

    def traffic(self) -> servers.Traffic:
        """Return what has crossed the link since the node started, or since the last call."""
        self.settle()
        return self.link.take_counts()

    def start(self, image: str, command: Command, *options: str) -> Start:
        seconds = self.casfs("run", *options, image, "--", *command).seconds
        traffic = self.traffic()
        return Start(seconds, traffic.requests, traffic.bytes / MB, self.peak())

    @contextlib.contextmanager
    def mounted(self, image: str, *options: str) -> Iterator[tuple[Path, float]]:
        """Give a fresh mount, and the seconds that `casfs mount` took."""
        target = self.directory / "mnt"
        target.mkdir(exist_ok=True)
        yield target, self.casfs("mount", image, target, *options).seconds
        self.casfs("umount", target)


@contextlib.contextmanager
def empty_node(
    rig: Rig,
    store: str,
    *daemon_options: str,
    linked: bool = True,
    link: StoreLink | None = None,
    daemon_env: Mapping[str, str] | None = None,
    kernel_lacks: Sequence[str] = (),
) -> Iterator[Node]:
    """The store is whatever `link` leads to, or else one of tools/bench/stores.py, behind the reference link.

    Unless `linked`, a kept store is opened as the directory that it is, for a node that has to write much to it.
    """
    if link is None and store.startswith("s3://"):
        counted, s3 = rig.minio_link, rig.minio_env(linked=linked)
    else:
        if link is None and linked:
            store = f"s3://{Path(store).relative_to(rig.buckets)}"
        counted = link = link or rig.reference_link
        s3 = link.env
    with rig.scratch() as scratch:
        cache = scratch / "cache"
        env = {
            **s3,
            "CASFS_STORE": store,
            "CASFS_CACHE_DIR": str(cache),
            "CASFS_MIN_FREE": "1G",  # Or results would depend on how full this machine's disk is.
            "CASFS_CHECKPOINT_KEY": str(rig.checkpoint_key),
        }
        node = Node(counted, scratch, env)
        daemon_env = {
            **env,
            **(daemon_env or {}),
            **(old_kernel.without(scratch, *kernel_lacks) if kernel_lacks else {}),
        }

        def started() -> bool:
            return (cache / "control.sock").exists() and CacheLayout(cache).pid.exists()

        with servers.running([*CASFS, "daemon", *daemon_options], scratch, started, daemon_env, grace=10):
            try:
                node.traffic()
                yield node
            except Exception as error:
                logs = [path for path in (scratch / "server.log", cache / "daemon.log") if path.exists()]
                error.add_note("The daemon's log ends:\n" + "".join(log.read_text()[-3000:] for log in logs))
                raise
            finally:
                with contextlib.suppress(RuntimeError, subprocess.TimeoutExpired):
                    node.casfs("shutdown", "--force")


def cold_start(rig: Rig, store: str, image: str, command: Command, *options: str) -> Start:
    """Time `casfs run` whole, on an empty cache, over HTTPS and the reference link."""
    with empty_node(rig, store) as node:
        return node.start(image, command, *options)
