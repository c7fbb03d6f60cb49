"""From nothing to a lazy pod through the real chart and installer, then an upgrade, and the way back."""

import base64
import contextlib
import functools
import hashlib
import json
import random
import shutil
import signal
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import click

from tools import servers
from tools.bench.commands import CASFS, run
from tools.cluster import CHART, KUBENODE, PAUSE, Cluster, csi_volume, node_config
from tools.local_release import build_release
from tools.namespace import enter_private_mounts
from tools.sandbox import Sandbox, containerd2_programs, sandbox
from tools.tour.images import push_image

_TAINT = "casfs/not-ready"
_PROGRAMS = "/opt/casfs/current/bin"
# The registry listens on the node's loopback, and the node is small.
_INDEXER = {"namespaces": ["team"], "hostNetwork": True, "resources": {"requests": {"cpu": "10m"}}}
_VOLUMES, _MOUNTS = [csi_volume("v", "public/model")], {"volumeMounts": [{"name": "v", "mountPath": "/mnt"}]}
_STARTED = time.monotonic()


def say(text: str) -> None:
    click.echo(f"[{time.monotonic() - _STARTED:3.0f} s] {text}")


def expect(found: object, wanted: object, what: str) -> None:
    if found != wanted:
        raise RuntimeError(f"{what} should be {wanted!r}, but is {found!r}")


class Tour:
    def __init__(self, directory: Path, box: Sandbox, registry: str) -> None:
        self.directory, self.box, self.registry = directory, box, registry
        self.cluster = Cluster(directory, box.command())
        self.app = f"{registry}/app:1"
        self.data = random.Random(0).randbytes(64 << 20)
        self.weights = random.Random(1).randbytes(1 << 20)
        self.config = directory / "node/etc/containerd/config.toml"
        self.node_config = f"version = 3\n{node_config(directory)}"

    def build(self) -> None:
        say("building two releases of casfs, and an application of 64 MiB")
        release, files = build_release(self.directory), self.directory / "files"
        files.mkdir()
        (files / "data").write_bytes(self.data)
        with self.box.network():
            for tag in ("1", "2"):
                (release / "NAME").write_text(f"tour-{tag}")
                push_image(self.directory, f"{self.registry}/casfs:{tag}", (release, "/usr/local/lib/casfs"))
            push_image(self.directory, self.app, (files, "/app"))
            run(*CASFS, "index", "--store", self.directory / "store", f"docker://{self.app}", "app")
        (model := self.directory / "model").mkdir()
        (model / "weights").write_bytes(self.weights)
        run(*CASFS, "index", "--store", self.directory / "store", f"path:{model}", "public/model")

    def start_cluster(self) -> None:
        say(f"starting a node: systemd, containerd on overlayfs, and a kubelet with the taint {_TAINT}")
        self.box.run(KUBENODE, "prepare", self.directory)
        self.restart_containerd()
        up = (KUBENODE, "up", self.directory, "/run/containerd/containerd.sock")
        self.box.run("env", f"KUBENODE_TAINTS={_TAINT}:NoSchedule", *up)

    def restart_containerd(self) -> None:
        """As some nodes do at each boot: with a configuration that is written anew."""
        self.config.write_text(self.node_config)
        self.box.run("systemctl", "restart", "containerd.service")

    def helm(self, verb: str, tag: str) -> None:
        image = {"repository": f"{self.registry}/casfs", "tag": tag}
        values: dict[str, object] = {"image": image, "store": str(self.directory / "store"), "startupTaint": _TAINT}
        values |= {"daemon": {"learn": True, "save-checkpoints": True}, "indexer": _INDEXER, "podRestore": True}
        values["csi"] = {"kubeletDir": str(self.directory / "kubelet")}
        say(f"helm {verb} casfs deploy/chart, with {json.dumps(values)}")
        self.cluster.helm(verb, "casfs", CHART, values=values)
        self.cluster.kubectl("rollout", "status", "daemonset/casfs-installer", "--timeout=120s")
        click.echo(self.cluster.kubectl("logs", "daemonset/casfs-installer").stdout, nl=False)
        expect(self.box.run("cat", "/opt/casfs/current/NAME"), f"tour-{tag}", "the node's release")

    def install(self) -> None:
        self.cluster.kubectl("create", "namespace", "team")
        self.helm("install", "1")
        say("signing the store with the key that the chart has made, and creating the application's pod")
        key = base64.b64decode(self.cluster.get("secret/casfs-signing-key")["data"]["signing.key"]).decode()
        run(*CASFS, "sign", "--store", self.directory / "store", env={"CASFS_SIGNING_KEY": key})
        self.cluster.start_pod("app", self.app, "sleep", "inf", container=_MOUNTS, volumes=_VOLUMES)
        self.cluster.wait_for("app", "Running")
        stats = self.stats()
        expect(stats["snapshotter"]["lazy"], 1, "the number of lazy layers")
        say(f"the pod runs, and the node has fetched {stats['tiers']['store']['bytes'] / 2**20:.1f} MiB for it")

    def index_by_itself(self) -> None:
        say("pushing an image that nobody indexes, and running it in a namespace that the chart watches")
        image, kubectl = f"{self.registry}/new:1", functools.partial(self.cluster.kubectl, "--namespace=team")
        (self.directory / "files/new").write_text("new")
        with self.box.network():
            push_image(self.directory, image, (self.directory / "files", "/new"))

        def lazy_layers_of_a_pod() -> int:
            before = self.stats()["snapshotter"]["lazy"]
            kubectl("run", "new", f"--image={image}", "--restart=Never", "--command", "--", "cat", "/new/new")
            kubectl("wait", "pod/new", "--for=jsonpath={.status.phase}=Succeeded", "--timeout=90s")
            expect(kubectl("logs", "new").stdout, "new", "the pod's output")
            return int(self.stats()["snapshotter"]["lazy"] - before)

        def ctr(*words: str) -> str:
            return self.box.run("ctr", "--namespace", "k8s.io", *words)

        expect(lazy_layers_of_a_pod(), 0, "the number of lazy layers at first")
        servers.wait_until(lambda: self.cluster.get("jobs")["items"], "the indexer's Job")
        self.cluster.kubectl("wait", "jobs", "--all", "--for=condition=Complete", "--timeout=90s")
        kubectl("delete", "pod/new")
        servers.wait_until(lambda: image not in ctr("containers", "list"), "the pod's container to go")
        rows = [row.split() for row in ctr("images", "list").splitlines()]
        digest = next(row[2] for row in rows if row[0] == image)
        ctr("images", "remove", "--sync", *(row[0] for row in rows if row[2] == digest))
        expect(lazy_layers_of_a_pod(), 1, "the number of lazy layers after the image was removed from the node")
        learned = self.directory / "store/learned"
        servers.wait_until(lambda: len(list(learned.glob("*"))) >= 2, "the node to publish the images' starts")
        kubectl("delete", "pod/new")
        say("a Job has indexed it, its second pull was lazy, and the node has learned its start")

    def post_event(self) -> None:
        say("starting a pod that cannot be saved, since its casfs/ready-file is in the image already")
        container = {"name": "main", "image": self.app, "command": ["true"]}
        spec = {"runtimeClassName": "casfs", "restartPolicy": "Never", "containers": [container]}
        metadata = {"name": "unsaved", "annotations": {"casfs/ready-file": "/app/data"}}
        self.cluster.kubectl(
            "create", "-f-", stdin={"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}
        )
        self.cluster.output("unsaved")

        def events() -> Any:
            return self.cluster.get("events", "--field-selector=involvedObject.name=unsaved,source=casfs")["items"]

        servers.wait_until(events, "the installer to post the pod's Event", 20)
        (event,) = events()
        expect(event["reason"], "CheckpointRefused", "the Event's reason")
        say(f"the installer has posted its Event: {event['message']}")

    def stats(self) -> Any:
        return json.loads(self.box.run(f"{_PROGRAMS}/casfs", "stats", "--json"))

    def upgrade(self) -> None:
        self.helm("upgrade", "2")
        for path, data in (("/app/data", self.data), ("/mnt/weights", self.weights)):
            found = self.cluster.execute("app", "sha256sum", path).split()[0]
            expect(found, hashlib.sha256(data).hexdigest(), f"the digest of the pod's {path}")
        say("the same pod has read all of its file from the new release, in its image and in a volume")
        self.restart_containerd()
        self.run_once("after-rewrite", self.app, "ls", "/app/data")
        say("containerd has restarted with casfs taken out of its configuration, and new pods still run from casfs")

    def run_once(self, name: str, image: str, *command: str) -> None:
        self.cluster.start_pod(name, image, *command)
        self.cluster.output(name)

    def uninstall(self) -> None:
        say("helm uninstall casfs; draining the node; casfs-host uninstall")
        self.cluster.helm("uninstall", "casfs")
        self.cluster.kubectl("delete", "pods", "--all")
        tasks = ("ctr", "--namespace", "k8s.io", "tasks", "list", "--quiet")
        servers.wait_until(lambda: not self.box.run(*tasks), "the pods to end")
        self.box.run(f"{_PROGRAMS}/casfs-host", "uninstall", "--root", "/")
        expect(self.config.read_text(), self.node_config, "containerd's configuration")
        self.run_once("old-image", PAUSE, "/busybox", "true")
        self.run_once("pulled-again", self.app, "ls", "/app/data")
        say("the node is as it was, and runs the application on overlayfs")

    def only_volumes(self) -> None:
        say("installing the chart again with csi.only, which puts nothing on the host and finds the old key")
        values: dict[str, object] = {"image": {"repository": f"{self.registry}/casfs", "tag": "2"}}
        values["store"] = str(self.directory / "store")
        values["csi"] = {"only": True, "kubeletDir": str(self.directory / "kubelet")}
        self.cluster.helm("install", "casfs", CHART, values=values)
        self.cluster.kubectl("rollout", "status", "daemonset/casfs-csi", "--timeout=120s")
        command = ("/busybox", "sha256sum", "/mnt/weights")
        self.cluster.start_pod("reader", PAUSE, *command, container=_MOUNTS, volumes=_VOLUMES)
        found = self.cluster.output("reader").split()[0]
        expect(found, hashlib.sha256(self.weights).hexdigest(), "the volume's digest")
        say("a pod on overlayfs has read a volume from the driver's pod")

    def pause(self) -> None:
        enter = f"nsenter --target {self.box.pid} --net --mount --pid"
        click.echo(f"To look around, as root:\n  {enter} {_PROGRAMS}/casfs stats")
        click.echo(f"  {enter} {shutil.which('kubectl')} --kubeconfig {self.directory}/kubeconfig get pods")
        click.pause("Press a key to upgrade and uninstall.")


@click.command()
@click.option("--pause", is_flag=True, help="Wait for a key once the lazy pod runs.")
def main(pause: bool) -> None:
    """Install, upgrade and uninstall casfs on a one-node Kubernetes, in namespaces of its own."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))  # so that the node is stopped
    enter_private_mounts()
    directory = Path(tempfile.mkdtemp(prefix="casfs-tour-", dir="/var/tmp"))
    say(f"working in {directory}, which stays if a step fails")
    boot = (Path(__file__).with_name("boot"), directory, KUBENODE.parents[1], containerd2_programs().parent)
    with contextlib.ExitStack() as stack:
        box = stack.enter_context(sandbox(directory / "sandbox", boot))
        servers.wait_until(Path(f"/proc/{box.pid}/root/run/containerd/containerd.sock").exists, "the node to boot", 20)
        with box.network():
            registry = stack.enter_context(servers.registry(directory / "registry"))
        tour = Tour(directory, box, registry.address)
        tour.build()
        tour.start_cluster()
        tour.install()
        tour.post_event()
        tour.index_by_itself()
        if pause:
            tour.pause()
        tour.upgrade()
        tour.uninstall()
        tour.only_volumes()
    run("rm", "-rf", "--one-file-system", directory)


main(prog_name="tools/try-kubernetes")
