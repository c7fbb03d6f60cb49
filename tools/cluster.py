"""A client of a Kubernetes cluster, and a real one-node cluster in a sandbox, for the tests and the benchmark."""

import contextlib
import json
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from deploy.installer.containerd_config import with_casfs
from tools import cri, servers
from tools.sandbox import Sandbox

CHART = Path(__file__).parents[1] / "deploy/chart"
KUBENODE = Path(__file__).with_name("kubenode")
PAUSE = "localhost/pause:1"


@dataclass(frozen=True)
class Cluster:
    directory: Path
    """Holds the kubeconfig."""
    prefix: Sequence[str] = ()
    """What comes before a client's command, to run it on the cluster's network."""

    def _run(self, program: str, *args: object, stdin: object, check: bool) -> subprocess.CompletedProcess[str]:
        """Every call names the kubeconfig, and has a home of its own, so that no other cluster can be reached."""
        words = ["env", f"HOME={self.directory}", program, "--kubeconfig", self.directory / "kubeconfig", *args]
        command = [*self.prefix, *map(str, words)]
        done = subprocess.run(command, input=json.dumps(stdin), capture_output=True, text=True, timeout=400)
        if check and done.returncode:
            raise RuntimeError(f"{program} {' '.join(map(str, args))} failed: {done.stderr}")
        return done

    def kubectl(self, *args: object, stdin: object = None, check: bool = True) -> subprocess.CompletedProcess[str]:
        return self._run("kubectl", *args, stdin=stdin, check=check)

    def helm(self, *args: object, values: object = None, check: bool = True) -> subprocess.CompletedProcess[str]:
        return self._run("helm", *args, *["--values=-"] * (values is not None), stdin=values, check=check)

    def create(
        self, kind: str, name: str, api: str = "v1", labels: Mapping[str, str] | None = None, **fields: object
    ) -> None:
        metadata = {"name": name, "labels": labels or {}}
        self.kubectl("create", "-f-", stdin={"apiVersion": api, "kind": kind, "metadata": metadata, **fields})

    def get(self, *args: str) -> Any:
        return json.loads(self.kubectl("get", *args, "-ojson").stdout)

    def start_pod(
        self, name: str, image: str, *command: str, container: Mapping[str, object] | None = None, **spec: object
    ) -> None:
        """Create a pod that runs one command once. `container` and `spec` are further fields of the two."""
        main = {"name": "main", "image": image, "command": command, **(container or {})}
        once = {"restartPolicy": "Never", "terminationGracePeriodSeconds": 0}
        self.create("Pod", name, spec={"containers": [main], **once, **spec})

    def wait_for(self, pod: str, phase: str, seconds: int = 60) -> None:
        condition = f"--for=jsonpath={{.status.phase}}={phase}"
        if self.kubectl("wait", f"pod/{pod}", condition, f"--timeout={seconds}s", check=False).returncode:
            found = [self.kubectl(verb, f"pod/{pod}", check=False).stdout for verb in ("describe", "logs")]
            raise TimeoutError(f"the pod {pod} is not {phase} after {seconds} s:\n{''.join(found)}")

    def output(self, pod: str, seconds: int = 60) -> str:
        """Wait until a pod has succeeded, and return its log."""
        self.wait_for(pod, "Succeeded", seconds)
        return self.kubectl("logs", pod).stdout

    def execute(self, pod: str, *command: str) -> str:
        return self.kubectl("exec", pod, "--", *command).stdout


def csi_options(directory: Path) -> list[str]:
    """What `casfs daemon` needs to serve the kubelet of a node in `directory`. The cluster needs `add_csi_driver`."""
    (directory / "kubelet").mkdir(exist_ok=True)
    return ["--csi", str(directory / "kubelet")]


def add_csi_driver(cluster: Cluster) -> None:
    """Create the chart's own CSIDriver."""
    values = {"image": {"repository": "unused"}, "store": "/unused"}
    found = cluster.helm("template", CHART, "--show-only=templates/csi-driver.yaml", values=values).stdout
    (path := cluster.directory / "csi-driver.yaml").write_text(found)
    cluster.kubectl("create", "-f", path)


def csi_volume(name: str, image: str) -> dict[str, object]:
    return {"name": name, "csi": {"driver": "casfs", "readOnly": True, "volumeAttributes": {"image": image}}}


def node_config(directory: Path, stats_seconds: int = 1) -> str:
    """containerd's settings for a kubenode in `directory`. It drops unpacked layers, as on EKS and GKE."""
    return f"""
[plugins."io.containerd.cri.v1.images"]
discard_unpacked_layers = true
stats_collect_period = {stats_seconds}
pinned_images.sandbox = "{PAUSE}"

[plugins."io.containerd.cri.v1.runtime"]
restrict_oom_score_adj = true
disable_apparmor = true
cni = {{ conf_dir = "{directory}/cni", bin_dirs = ["/usr/lib/cni"] }}
"""


@contextlib.contextmanager
def containerd2(box: Sandbox, directory: Path, settings: str, snapshotter: str = "casfs") -> Iterator[cri.Cri]:
    """Start containerd 2.x. For casfs, it gets the installer's settings: start that with `cri.daemon_options`."""
    server = cri.Cri(directory, snapshotter)
    config = (
        f'version = 3\nroot = "{server.root}"\nstate = "{directory}/state"\ngrpc.address = "{server.socket}"\n'
        f'disabled_plugins = ["io.containerd.internal.v1.opt", "io.containerd.nri.v1.nri"]\n{settings}'
    ).encode()
    if snapshotter == "casfs":
        config = with_casfs(config, str(cri.snapshotter_socket(directory)), str(cri.snapshotter_root(directory)))
    (directory / "containerd.toml").write_bytes(config)
    command = box.command("containerd", "--config", directory / "containerd.toml")
    with servers.running(command, directory / "containerd", lambda: server.socket.exists() and server.is_ready()):
        yield server


@contextlib.contextmanager
def one_node(
    box: Sandbox, directory: Path, snapshotter: str = "casfs", settings: str = "", stats_seconds: int = 1
) -> Iterator[tuple[Cluster, cri.Cri]]:
    """The cluster ends with the sandbox. `settings` are further tables for containerd.

    Every `stats_seconds`, containerd asks for the disk use of each snapshot, which with many pods keeps a core busy.
    """
    box.run(KUBENODE, "prepare", directory)
    with containerd2(box, directory, node_config(directory, stats_seconds) + settings, snapshotter) as containerd:
        box.run(KUBENODE, "up", directory, containerd.socket)
        yield Cluster(directory, ["nsenter", f"--target={box.pid}", "--net"]), containerd
