"""Pods on a real kubelet and containerd 2.x, from creating the pod to the program's answer."""

import contextlib
import functools
import time
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from deploy.installer.containerd_api import connect
from tools import cri, servers
from tools.bench.commands import run
from tools.bench.downloads import store_directory
from tools.bench.jobs import job
from tools.bench.node import Node, empty_node
from tools.bench.programs import TORCH
from tools.bench.results import MB, Result
from tools.bench.rig import Rig, note
from tools.bench.stores import APP, allow, profiled_store
from tools.cluster import PAUSE, Cluster, one_node
from tools.sandbox import sandbox, shared

# The pod shares our clock. kubelet would take up to a second longer to report the end.
_COMMAND = (*TORCH[:-1], f"{TORCH[-1]}; import time; print(time.time())")
_REPLICAS = 20
_WARM_RUNS = 3
_STATS_SECONDS = 10
"""How often containerd measures its snapshots, which is its default."""

NewNode = Callable[..., contextlib.AbstractContextManager[Node]]
"""Takes the daemon's options."""


@dataclass(frozen=True)
class Site:
    rig: Rig
    cluster: Cluster
    containerd: cri.Cri
    reference: str
    new_node: NewNode
    network: int
    """A process on the cluster's network."""

    def start(self, **spec: bool) -> str:
        self.cluster.start_pod(name := uuid.uuid4().hex, self.reference, *_COMMAND, container=None, **spec)
        return name

    def timed(self, what: str, **spec: bool) -> float:
        started = time.time()
        seconds = float(self.cluster.output(self.start(**spec), 300)) - started
        note(f"  {self.containerd.snapshotter}, {what}: {seconds:.2f} s")
        return seconds

    def snapshotter_bytes(self) -> int:
        root = cri.snapshotter_root(self.containerd.directory)
        return int(run("du", "--summarize", "--one-file-system", "--block-size=1", root).output.split()[0])

    def remove_pods(self) -> None:
        """kubelet would leave their containers for up to a minute, and these hold the image's layers."""
        self.cluster.kubectl("delete", "pods", "--all")
        with connect(self.containerd.socket) as api:
            for pod in api.call("RuntimeService.ListPodSandbox").items:
                api.call("RuntimeService.RemovePodSandbox", id=pod.id)

    def _has_snapshotter(self) -> bool:
        with contextlib.suppress(RuntimeError):
            self.containerd.snapshots("prepare", "trial")
            self.containerd.snapshots("rm", "trial")
            return True
        return False

    @contextlib.contextmanager
    def empty(self, new_node: NewNode | None = None) -> Iterator[Node | None]:
        """Give the node a new casfs daemon and cache, and afterwards take the image away.

        casfs stays outside the cluster's network, where the store's link is.
        """
        with contextlib.ExitStack() as stack:
            node = None
            if self.containerd.snapshotter == "casfs":
                options = cri.daemon_options(self.containerd.directory)
                node = stack.enter_context((new_node or self.new_node)(*options))
                servers.wait_until(self._has_snapshotter, "containerd to find casfs")
            # No real node runs a user's pod first: by then it has unpacked its pause image and read its own programs.
            self.cluster.start_pod("first", PAUSE, "/busybox", "true")
            self.cluster.output("first")
            self.remove_pods()
            run("sync")
            yield node
            self.remove_pods()
            self.containerd.remove(self.reference)


@contextlib.contextmanager
def pod_site(
    rig: Rig, snapshotter: str = "casfs", tag: str = "torch", new_node: NewNode | None = None, settings: str = ""
) -> Iterator[Site]:
    """With `new_node`, the image is the one named `tag` in the store of tools/bench/downloads.py."""
    name = rig.pushed(tag).partition("/")[2]
    store, image = (str(store_directory(rig)), tag) if new_node else (profiled_store(rig), APP)
    new_node = new_node or functools.partial(empty_node, rig, store)
    with contextlib.ExitStack() as stack:
        stack.enter_context(shared(rig.directory / "scratch"))
        scratch = stack.enter_context(rig.scratch())
        scratch.chmod(0o755)  # The root of a user namespace must reach its files under this.
        box = stack.enter_context(sandbox(scratch / "sandbox"))
        with box.network():
            storage = {"filesystem": {"rootdirectory": str(rig.directory / "registry/data")}}
            registry = stack.enter_context(servers.registry(scratch / "registry", {"storage": storage}))
            link = stack.enter_context(servers.slowlink(scratch / "link", registry.port))
        if snapshotter == "casfs":
            allow(store, image, f"{link.address}/{name}")
        with new_node(*cri.daemon_options(scratch)):
            cluster, containerd = stack.enter_context(one_node(box, scratch, snapshotter, settings, _STATS_SECONDS))
        yield Site(rig, cluster, containerd, f"{link.address}/{name}", new_node, box.pid)


@job("pod", "A pod that runs `import torch`, with a profile")
def pod(rig: Rig, result: Result) -> None:
    seconds, pulled, warm = [], [], []
    with pod_site(rig) as site:
        for _ in range(rig.runs):
            with site.empty():
                seconds.append(site.timed("lazy"))
    result.figure("time", seconds, "s")
    if not rig.baseline_runs:
        return
    with pod_site(rig, "overlayfs") as site:
        for _ in range(rig.baseline_runs):
            with site.empty():
                pulled.append(site.timed("pulled"))
                run("sync")
                for _ in range(_WARM_RUNS):
                    site.remove_pods()  # or the next pod would share the processors with their teardown
                    warm.append(site.timed("warm"))
    result.ratio("times faster than on overlayfs", pulled, seconds, at_least=4)
    result.ratio("time against the same pod on a warm node", seconds, warm, at_most=1.3)


@job("pod-user-namespace", "The same pod in a user namespace")
def user_namespace(rig: Rig, result: Result) -> None:
    seconds, ordinary, written = [], [], []
    with pod_site(rig) as site:
        for _ in range(rig.runs):
            with site.empty():
                ordinary.append(site.timed("lazy"))
            with site.empty():
                before = site.snapshotter_bytes()
                seconds.append(site.timed("in a user namespace", hostUsers=False))
                written.append((site.snapshotter_bytes() - before) / MB)
    result.ratio("time against an ordinary pod", seconds, ordinary, at_most=1.2)
    result.figure("written to the snapshotter's root", written, "MB", at_most=5)


def _fetched_by(site: Site, replicas: int) -> float:
    with site.empty():
        site.rig.reference_link.take_counts()
        for name in [site.start() for _ in range(replicas)]:
            site.cluster.wait_for(name, "Succeeded", 300)
        return site.rig.reference_link.take_counts().bytes / MB


@job("pod-replicas", f"{_REPLICAS} such pods at once")
def replicas(rig: Rig, result: Result) -> None:
    with pod_site(rig) as site:
        many, one = ([_fetched_by(site, count)] for count in (_REPLICAS, 1))  # Bytes need no median.
    result.ratio("fetched from the store, against one pod", many, one, "MB", at_most=1.05)
