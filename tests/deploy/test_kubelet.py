"""Pods under a real kubelet and containerd 2.x, on one cluster for the whole file."""

import contextlib
import hashlib
import json
import os
import signal
import subprocess
import time
from typing import NamedTuple

import pytest

from casfs.trees import disk_usage
from tests.casfs.snapshotter.pushed import push_layers
from tests.support.indexing import noise
from tests.support.layers import busybox_layer, file, layer
from tests.support.node import Node
from tools import cri, servers
from tools.cluster import Cluster, one_node
from tools.sandbox import sandbox, shared

pytestmark = pytest.mark.conda

IMAGE_DISK = 256 << 20
# Too far apart for one fetch to bring two.
DATA = {name: noise(5 << 20, seed) for seed, name in enumerate("amz")}
WEIGHTS = {name: noise(6 << 20, seed) for seed, name in enumerate(["used", "spare"], 10)}


def sha256(data):
    return hashlib.sha256(data).hexdigest()


def poll(ready, what, seconds=60):
    servers.wait_until(lambda: ready() or time.sleep(0.5), what, seconds)


class Site(NamedTuple):
    cluster: Cluster
    containerd: cri.Cri
    node: Node
    images: dict

    def summary(self):
        return json.loads(self.cluster.kubectl("get", "--raw=/api/v1/nodes/node/proxy/stats/summary").stdout)

    def downloaded(self, name):
        """Whether the registry was asked for each layer. containerd itself drops them once they are unpacked."""
        log = (self.containerd.directory / "registry/server.log").read_text()
        return [f"GET /v2/app/blobs/{digest}" in log for digest in self.images[name].blobs]


def make_images(directory, registry, node):
    def push(*layers):
        return push_layers(directory / "images", registry, *layers)

    images = {
        "app": push(busybox_layer(), layer(file("secret", "root's", mode=0o600), *map(file, DATA, DATA.values()))),
        "setup": push(busybox_layer(), layer(file("greeting", "from init"))),
        "weights": push(layer(*map(file, WEIGHTS, WEIGHTS.values()))),
        "plain": push(layer(file("note", "unindexed"), file("bulk", bytes(8 << 20))), busybox_layer() + bytes(512)),
    }
    for name in ("app", "setup", "weights"):
        node("index", images[name].source, name)
    with contextlib.closing(Node(directory / "registry", node.store)) as other:
        other("profile", "--mount", "type=image,src=weights,dst=/mnt", "setup", "--", "sha256sum", "/mnt/used")
    return images


def start_pods(cluster, images):
    """All at once: most of a start is waiting."""
    app, setup, weights, plain = (image.reference for image in images.values())
    serve = "echo started; head -c 3000000 /dev/zero >/written; sleep 600"
    cluster.start_pod("server", app, "sh", "-c", serve, priorityClassName="system-node-critical")  # never evicted
    cluster.start_pod("plain", plain, "cat", "/note")
    user = {"runAsUser": 1000, "runAsNonRoot": True}
    cluster.start_pod(
        "user", app, "sh", "-c", "id -un; cat /secret; touch /tmp/f; stat -c %u /tmp/f", securityContext=user
    )
    mounts = {"volumeMounts": [{"name": "v", "mountPath": "/mnt"}]}
    init = {"name": "init", "image": setup, "command": ["cp", "/greeting", "/mnt"], **mounts}
    scratch = {"name": "v", "emptyDir": {}}
    cluster.start_pod("init", app, "cat", "/mnt/greeting", container=mounts, initContainers=[init], volumes=[scratch])
    volume = {"name": "v", "image": {"reference": weights}}
    cluster.start_pod("model", app, "sleep", "600", container=mounts, volumes=[volume])


@pytest.fixture(scope="module")
def site(make_directory):
    with contextlib.ExitStack() as stack:
        directory = stack.enter_context(shared(make_directory()))
        # A disk of its own for images, small enough to fill.
        (directory / "root").mkdir()
        subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={IMAGE_DISK}", "tmpfs", directory / "root"], check=True)
        node = stack.enter_context(contextlib.closing(Node(directory)))
        with (directory / "casfs.log").open("wb") as log:
            node.start("daemon", *cri.daemon_options(directory), stderr=log)
        box = stack.enter_context(sandbox(directory / "sandbox"))
        with box.network():
            images = make_images(directory, stack.enter_context(servers.registry(directory / "registry")), node)
        cluster, containerd = stack.enter_context(one_node(box, directory))
        start_pods(cluster, images)
        yield Site(cluster, containerd, node, images)


def test_an_indexed_image_runs_without_its_layers_and_has_logs_and_exec(site):
    site.cluster.wait_for("server", "Running")
    assert site.cluster.execute("server", "cat", "/secret") == "root's"
    assert site.cluster.kubectl("logs", "server").stdout == "started\n"
    assert site.downloaded("app") == [False, False]


def test_an_unindexed_image_is_pulled_as_usual(site):
    assert site.cluster.output("plain") == "unindexed"
    assert site.downloaded("plain") == [True, True]


def test_a_user_has_only_that_users_rights(site):
    assert sorted(site.cluster.output("user").splitlines()) == [
        "1000",
        "app",
        "cat: can't open '/secret': Permission denied",
    ]


def test_an_init_container_is_lazy_too(site):
    assert site.cluster.output("init") == "from init"
    assert site.downloaded("setup") == [False, False]


def test_an_image_volumes_profile_is_fetched_before_it_is_read(site):
    def store_reads():
        return site.node.stats()["tiers"]["store"]["hits"]

    site.cluster.wait_for("model", "Running")
    site.cluster.execute("model", "sha256sum", "/bin/busybox")
    site.node.settle()
    before = store_reads()
    assert site.cluster.execute("model", "sha256sum", "/mnt/used").split()[0] == sha256(WEIGHTS["used"])
    assert store_reads() == before
    assert site.cluster.execute("model", "sha256sum", "/mnt/spare").split()[0] == sha256(WEIGHTS["spare"])
    assert store_reads() > before
    assert site.downloaded("weights") == [False]


def test_a_pod_in_a_user_namespace_has_its_owners_and_copies_nothing(site):
    def written():
        root = cri.snapshotter_root(site.containerd.directory)
        return disk_usage(root / "snapshots")[0]

    site.cluster.wait_for("plain", "Succeeded")
    site.cluster.wait_for("server", "Running")
    before = written()
    script = """
        awk '{print ($2 > 0)}' /proc/self/uid_map
        echo ' own' >>/secret; cat /secret; touch /new; chown 7:8 /new
        stat -c '%n %u:%g' / /secret /a /new /mnt/used; sha256sum /mnt/used
    """
    volume = {"name": "v", "image": {"reference": site.images["weights"].reference}}
    mounts = {"volumeMounts": [{"name": "v", "mountPath": "/mnt"}]}
    app, plain = (site.images[name].reference for name in ("app", "plain"))
    site.cluster.start_pod("userns", app, "sh", "-ec", script, container=mounts, volumes=[volume], hostUsers=False)
    site.cluster.start_pod("userns-plain", plain, "stat", "-c", "%u:%g", "/", "/note", hostUsers=False)
    owners = ["/ 0:0", "/secret 0:0", "/a 0:0", "/new 7:8", "/mnt/used 0:0"]
    expected = ["1", "root's own", *owners, f"{sha256(WEIGHTS['used'])}  /mnt/used"]
    assert site.cluster.output("userns").splitlines() == expected
    assert site.cluster.output("userns-plain").split() == ["0:0", "0:0"]
    assert written() - before < 5_000_000
    site.cluster.kubectl("delete", "pod", "userns", "userns-plain", "--wait=false")


def test_a_pod_outlives_a_reload_and_a_kill_of_the_daemon(site):
    def reads(name):
        return site.cluster.execute("server", "sha256sum", name).split()[0] == sha256(DATA[name])

    site.cluster.wait_for("server", "Running")
    site.node("daemon", "--reload")
    assert reads("m")
    os.kill(site.node.stats()["daemon"]["pid"], signal.SIGKILL)
    assert reads("z")
    (status,) = site.cluster.get("pod/server")["status"]["containerStatuses"]
    assert (status["restartCount"], status["ready"]) == (0, True)


def test_kubelet_knows_the_image_disk_and_what_a_container_has_written(site):
    def written():
        (pod,) = (pod for pod in site.summary()["pods"] if pod["podRef"]["name"] == "server")
        return pod["containers"][0]["rootfs"].get("usedBytes", 0)

    site.cluster.wait_for("server", "Running")
    site.cluster.wait_for("plain", "Succeeded")
    poll(lambda: 3_000_000 <= written() < 3_200_000, "kubelet to count the writable layer")
    disk = site.summary()["node"]["runtime"]["imageFs"]
    assert disk["capacityBytes"] == IMAGE_DISK
    assert 11 << 20 < disk["usedBytes"] < 64 << 20


def test_kubelet_collects_unused_images_when_their_disk_is_full(site):
    site.cluster.wait_for("server", "Running")
    site.cluster.kubectl("delete", "pod", "plain", "init")
    root = cri.snapshotter_root(site.containerd.directory)
    assert list(root.glob("**/fs/bulk"))
    status = os.statvfs(root)
    with (site.containerd.root / "ballast").open("wb") as ballast:
        os.posix_fallocate(ballast.fileno(), 0, status.f_bavail * status.f_frsize - (2 << 20))

    unused = {site.images[name].reference for name in ("plain", "setup")}
    poll(lambda: not unused & set(site.containerd.images()), "kubelet to remove the unused images")
    poll(lambda: not list(root.glob("**/fs/bulk")), "the unpacked layer to go")
    # The lazy image that went shared a layer with this one.
    assert site.cluster.execute("server", "sha256sum", "a").split()[0] == sha256(DATA["a"])
