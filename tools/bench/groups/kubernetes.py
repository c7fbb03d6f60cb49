"""Pods on a real kubelet and containerd 2.x, from creating the pod to the program's answer."""

import contextlib
import time
from collections.abc import Iterator
from dataclasses import dataclass

from tools import cri, servers
from tools.bench.commands import run
from tools.bench.jobs import job
from tools.bench.node import empty_node
from tools.bench.programs import TORCH
from tools.bench.results import MB, Result
from tools.bench.rig import Rig, note
from tools.bench.stores import profiled_store
from tools.cluster import PAUSE, Cluster, one_node
from tools.sandbox import sandbox, shared

# The pod shares our clock. kubelet would take up to a second longer to report the end.
_COMMAND = (*TORCH[:-1], f"{TORCH[-1]}; import time; print(time.time())")
_REPLICAS = 20


@dataclass(frozen=True)
class _Site:
    cluster: Cluster
    containerd: cri.Cri
    reference: str

    def start(self, name: str, **spec: bool) -> None:
        self.cluster.start_pod(name, self.reference, *_COMMAND, container=None, **spec)

    def timed(self, name: str, **spec: bool) -> float:
        started = time.time()
        self.start(name, **spec)
        seconds = float(self.cluster.output(name, 300)) - started
        note(f"  {self.containerd.snapshotter}, {name}: {seconds:.2f} s")
        return seconds

    def snapshotter_bytes(self) -> int:
        root = cri.snapshotter_root(self.containerd.directory)
        return int(run("du", "--summarize", "--one-file-system", "--block-size=1", root).output.split()[0])


@contextlib.contextmanager
def _site(rig: Rig, snapshotter: str = "casfs") -> Iterator[_Site]:
    """An empty node. casfs stays outside the cluster's network, where the store's link is."""
    name, store = rig.pushed("torch").partition("/")[2], profiled_store(rig)
    with contextlib.ExitStack() as stack:
        stack.enter_context(shared(rig.directory / "scratch"))
        scratch = stack.enter_context(rig.scratch())
        if snapshotter == "casfs":
            stack.enter_context(empty_node(rig, store, *cri.daemon_options(scratch)))
        box = stack.enter_context(sandbox(scratch / "sandbox"))
        with box.network():
            storage = {"filesystem": {"rootdirectory": str(rig.directory / "registry/data")}}
            registry = stack.enter_context(servers.registry(scratch / "registry", {"storage": storage}))
            link = stack.enter_context(servers.slowlink(scratch / "link", registry.port))
        cluster, containerd = stack.enter_context(one_node(box, scratch, snapshotter))
        # No real node runs a user's pod first: by then it has unpacked its pause image and read its own programs.
        cluster.start_pod("first", PAUSE, "/busybox", "true")
        cluster.output("first")
        run("sync")
        rig.store_link.take_counts()
        yield _Site(cluster, containerd, f"{link.address}/{name}")


@job("pod", "A pod that runs `import torch`, with a profile")
def pod(rig: Rig, result: Result) -> None:
    seconds, pulled, warm = [], [], []
    for number in range(max(rig.runs, rig.baseline_runs)):
        if number < rig.baseline_runs:
            with _site(rig, "overlayfs") as site:
                pulled.append(site.timed("pulled"))
                run("sync")
                warm += [site.timed(f"warm-{again}") for again in range(3)]
        with _site(rig) as site:
            seconds.append(site.timed("lazy"))
    result.figure("time", seconds, "s")
    if pulled:
        result.ratio("times faster than on overlayfs", pulled, seconds, at_least=4)
        result.ratio("time against the same pod on a warm node", seconds, warm, at_most=1.3)


@job("pod-user-namespace", "The same pod in a user namespace")
def user_namespace(rig: Rig, result: Result) -> None:
    seconds, ordinary, written = [], [], []
    for _ in range(rig.runs):
        with _site(rig) as site:
            ordinary.append(site.timed("lazy"))
        with _site(rig) as site:
            before = site.snapshotter_bytes()
            seconds.append(site.timed("user-namespace", hostUsers=False))
            written.append((site.snapshotter_bytes() - before) / MB)
    result.ratio("time against an ordinary pod", seconds, ordinary, at_most=1.2)
    result.figure("written to the snapshotter's root", written, "MB", at_most=5)


def _fetched_by(rig: Rig, replicas: int) -> float:
    names = [f"replica-{number}" for number in range(replicas)]
    with _site(rig) as site:
        for name in names:
            site.start(name)
        for name in names:
            site.cluster.wait_for(name, "Succeeded", 300)
        return rig.store_link.take_counts().bytes / MB


@job("pod-replicas", f"{_REPLICAS} such pods at once")
def replicas(rig: Rig, result: Result) -> None:
    many, one = ([_fetched_by(rig, count) for _ in range(rig.long_runs)] for count in (_REPLICAS, 1))
    result.ratio("fetched from the store, against one pod", many, one, "MB", at_most=1.05)
