"""A real daemon's volumes through restarts, asked for as the kubelet does. tests/deploy has them under a kubelet."""

import contextlib
import errno
import os
import shutil
import tempfile
from pathlib import Path

import grpc
import psutil
import pytest

from cache_tiers.errors import Denied, Error, NotFound
from casfs.rpc.client import call
from casfs.rpc.protos import csi_pb2
from tests.support.indexing import noise
from tests.support.layers import file, layer, oci_image
from tools.cluster import csi_options
from tools.servers import wait_until

WEIGHTS = noise(17 << 20, 1)


class Kubelet:
    def __init__(self, node):
        self.node = node
        self.start_daemon()

    def start_daemon(self):
        self.node.start("daemon", *csi_options(self.node.directory))
        wait_until(self.is_served, "the driver")

    def is_served(self):
        with contextlib.suppress(Error):
            return self.call("Identity.GetPluginInfo").name == "casfs"

    def call(self, method, **fields):
        with grpc.insecure_channel(f"unix:{self.node.directory}/kubelet/plugins_registry/casfs.sock") as channel:
            return call(channel, csi_pb2, method, **fields)

    def publish(self, pod, image, volume="model"):
        target = self.node.directory / f"kubelet/pods/{pod}/volumes/kubernetes.io~csi/{volume}/mount"
        target.parent.mkdir(parents=True, exist_ok=True)
        context = {"csi.storage.k8s.io/pod.namespace": "serving", "csi.storage.k8s.io/pod.uid": pod, "image": image}
        self.call("Node.NodePublishVolume", target_path=str(target), readonly=True, volume_context=context)
        return target

    def unpublish(self, target):
        self.call("Node.NodeUnpublishVolume", target_path=str(target))


def index(node, name, files):
    folder = Path(tempfile.mkdtemp(dir=node.directory))
    for path, data in files.items():
        (folder / path).write_bytes(data)
    node("index", f"path:{folder}", name)
    return node.json("inspect", name)["digest"]


def test_a_volume_keeps_its_image_for_the_pods_life_whatever_happens_to_the_daemon(node):
    files = {"model.safetensors": WEIGHTS, "old.bin": noise(17 << 20, 2), "version": b"1"}
    first = index(node, "serving/model:1", files)
    kubelet = Kubelet(node)
    volume, doomed = (kubelet.publish(pod, "serving/model:1") for pod in ("a", "doomed"))
    node.settle()
    assert [path.stat().st_size for path in node.cached("files") if path.stat().st_size > 99] == [len(WEIGHTS)]
    assert os.statvfs(volume).f_flag & 7 == os.ST_RDONLY | os.ST_NOSUID | os.ST_NODEV

    index(node, "serving/model:1", {"version": b"2"})
    assert (kubelet.publish("a", "serving/model:1") / "version").read_text() == "1"
    assert (kubelet.publish("a", "serving/model:1", "second") / "version").read_text() == "1"
    assert (kubelet.publish("b", "serving/model:1") / "version").read_text() == "2"
    assert (kubelet.publish("c", f"serving/model@{first}") / "version").read_text() == "1"

    # As when the driver's pod is killed. `running` stands for a container's own copy of the mount.
    running = Path(f"/proc/self/fd/{(held := os.open(volume, os.O_PATH))}")
    processes = [node.supervisor, node.server]
    for process in processes:
        process.kill()
    psutil.wait_procs(processes, timeout=10)
    assert (running / "model.safetensors").read_bytes() == WEIGHTS
    with pytest.raises(OSError, match=os.strerror(errno.ENOTCONN)):
        (running / "old.bin").read_bytes()
    os.close(held)
    node.run("umount", "--lazy", doomed)
    shutil.rmtree(doomed.parent)

    kubelet.start_daemon()
    wait_until(lambda: len(node.call("mounts")) == len(list(node.state.glob("volumes/*"))) == 4, "the volumes")
    assert (volume / "old.bin").read_bytes() == noise(17 << 20, 2)
    assert not doomed.exists()
    assert "mounts are in use" in node.refused("shutdown")
    for target in [*node.directory.glob("kubelet/pods/*/volumes/*/*/mount"), volume]:
        kubelet.unpublish(target)
        assert not target.exists()
    assert (node.call("mounts"), list(node.state.glob("volumes/*"))) == ([], [])

    private = index(node, "other/model:1", {"secret": b""})
    with pytest.raises(Denied, match="no tag of serving/model has pointed to"):
        kubelet.publish("d", f"serving/model@{private}")
    with pytest.raises(NotFound, match="no image serving/model:2 in the store"):
        kubelet.publish("d", "serving/model:2")
    node("index", oci_image(node.directory / "images", layer(file("secret"))), "serving/app:1")
    with pytest.raises(Denied, match="was indexed from a saved image"):
        kubelet.publish("d", "serving/app:1")
    assert node.call("mounts") == []
