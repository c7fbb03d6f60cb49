"""containerd as kubelet uses it, for the tests and the benchmark: its configuration, and a client of CRI's images."""

import contextlib
import shlex
import subprocess
import tempfile
import uuid
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import grpc

from cache_tiers.errors import Error
from casfs.rpc.client import call
from casfs.rpc.protos import cri_pb2
from casfs.snapshotter import DEFAULT_ROOT
from tools import servers
from tools.tree import Node, tree_dump

NAMESPACE = "k8s.io"


def snapshotter_socket(directory: Path) -> Path:
    return directory / "casfs.sock"


def snapshotter_root(directory: Path) -> Path:
    return servers.Containerd(directory).root / DEFAULT_ROOT.name


def daemon_options(directory: Path) -> list[str]:
    """What `casfs daemon` needs to serve the containerd in `directory`."""
    return ["--snapshotter", str(snapshotter_socket(directory)), "--snapshotter-root", str(snapshotter_root(directory))]


@dataclass(frozen=True)
class Cri(servers.Containerd):
    snapshotter: str

    def call(self, method: str, **fields: Any) -> Any:
        with grpc.insecure_channel(f"unix:{self.socket}") as channel:
            return call(channel, cri_pb2, method, timeout=600, **fields)

    def images(self) -> list[str]:
        return [tag for image in self.call("ImageService.ListImages").images for tag in image.repo_tags]

    def is_ready(self) -> bool:
        with contextlib.suppress(Error):
            self.images()
            return True
        return False

    def pull(self, reference: str) -> None:
        self.call("ImageService.PullImage", image={"image": reference})

    def remove(self, reference: str) -> None:
        self.call("ImageService.RemoveImage", image={"image": reference})

    def collect_garbage(self) -> None:
        """Remove what nothing uses now. Left alone, containerd waits 49 times as long as a collection takes."""
        lease = self.ctr("leases", "create").strip()
        self.ctr("leases", "delete", "--sync", lease)

    def image_filesystem(self) -> tuple[Path, int]:
        """Return where kubelet looks for free space, and the bytes that it takes the images to use."""
        usage = self.call("ImageService.ImageFsInfo").image_filesystems[0]
        return Path(usage.fs_id.mountpoint), usage.used_bytes.value

    def has_blob(self, digest: str) -> bool:
        return (self.root / "io.containerd.content.v1.content/blobs" / digest.replace(":", "/")).exists()

    def snapshots(self, *args: object, namespace: str = NAMESPACE) -> str:
        return self.ctr("-n", namespace, "snapshots", "--snapshotter", self.snapshotter, *args)

    def run(self, reference: str, *command: str, namespace: str = NAMESPACE, detached_as: str | None = None) -> str:
        """Run a container to its end and return what it prints, or start it under a name."""
        flags = ["--snapshotter", self.snapshotter, "--runc-root", self.directory / "runc"]
        flags += ["--detach", "--null-io"] if detached_as else ["--rm", "--fifo-dir", self.directory / "fifo"]
        name = detached_as or uuid.uuid4().hex
        return self.ctr("-n", namespace, "run", *flags, reference, name, *command, timeout=600)

    @contextlib.contextmanager
    def tree(self, chain_id: str) -> Iterator[Path]:
        """Mount a pulled image as a container would get it."""
        key = uuid.uuid4().hex
        with tempfile.TemporaryDirectory(dir=self.directory) as target, contextlib.ExitStack() as stack:
            self.snapshots("prepare", key, chain_id)
            stack.callback(self.snapshots, "rm", key)
            subprocess.run(shlex.split(self.snapshots("mounts", target, key)), check=True)
            stack.callback(subprocess.run, ["umount", target], check=True)
            yield Path(target)

    def dump(self, chain_id: str) -> dict[str, Node]:
        with self.tree(chain_id) as tree:
            nodes = tree_dump(tree)
        # The root is made with the snapshot, so its time is the clock's.
        return nodes | {".": replace(nodes["."], mtime_ns=0)}


@contextlib.contextmanager
def cri_containerd(
    directory: Path, snapshotter: str = "casfs", stats_seconds: int = 10, sandbox_image: str = "127.0.0.1:1/none:1"
) -> Iterator[Cri]:
    """Start containerd with CRI on `snapshotter`. For casfs, start that first, with `daemon_options(directory)`."""
    config = f"""
        [plugins."io.containerd.grpc.v1.cri"]
        sandbox_image = "{sandbox_image}"
        restrict_oom_score_adj = true
        disable_apparmor = true
        stats_collect_period = {stats_seconds}
        cni.conf_dir = "{directory / "cni"}"
        containerd.snapshotter = "{snapshotter}"
        containerd.disable_snapshot_annotations = false
        containerd.runtimes.runc.runtime_type = "io.containerd.runc.v2"
        containerd.runtimes.runc.options.Root = "{directory / "runc"}"
    """
    if snapshotter == "casfs":
        config += f'[proxy_plugins.casfs]\ntype = "snapshot"\naddress = "{snapshotter_socket(directory)}"'
    with servers.containerd(directory, config, cri=True):
        cri = Cri(directory, snapshotter)
        servers.wait_until(cri.is_ready, f"CRI (see {directory}/server.log)", 20)
        yield cri
