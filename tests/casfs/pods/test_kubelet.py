"""Pods that are saved and restored under a real kubelet, on one cluster for the whole file.

Most of a pod's start is waiting, so the fixtures start many at once and the tests look at them afterwards.
"""

import contextlib
import http.client
import json
import re
import shutil
import time
from pathlib import Path

import pytest

from cache_tiers.digest import parse_digest
from cache_tiers.packs import pack_key
from cache_tiers.stores.opener import open_store
from indexer.format.metadata import load_index, load_locations
from tests.casfs.snapshotter.pushed import push_layers
from tests.support.indexing import noise
from tests.support.layers import busybox_layer, directory, file, layer
from tests.support.node import Node
from tools import cri, servers
from tools.cluster import one_node
from tools.pod_runtime import add_runtime_class, casfs_runtime
from tools.sandbox import sandbox, shared

pytestmark = pytest.mark.conda

PAUSE = "touch /tmp/ready; while [ -e /run/casfs/checkpointing ]; do sleep 0.05; done"
BORN = "born=$(cat /proc/sys/kernel/random/uuid)"
# It knows nothing of checkpoints.
SERVER = f"""{BORN}; key=$(cat /secret/key); echo $born $key >/srv/page; rm /srv/gone; echo $born >/scratch/kept
echo $born >/dev/shm/kept; echo serving; exec httpd -f -p 8000 -h /srv"""
WAITER = f"""{BORN}; [ -e /tmp/written ] && echo dirty; touch /tmp/written; exec 3</models/weights; {PAUSE}
echo $born $(ls /run/casfs) >/dev/stdout; md5sum <&3; exec sleep 600"""
TOKEN = "/var/run/secrets/kubernetes.io/serviceaccount/token"
READY_FILE = {"casfs/ready-file": "/tmp/ready"}
PORT = {"casfs/ready-port": "8000", "casfs/ignore-env": "POD_*"}
POD_NAME = {"name": "POD_NAME", "valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}}
WEIGHTS = noise(1 << 20, 1)
REFUSED = {
    "host-network": ({"hostNetwork": True}, "a pod that uses the host's network"),
    "user-namespace": ({"hostUsers": False}, "a pod that has a user namespace"),
    "shared-pids": ({"shareProcessNamespace": True}, "a pod that shares its process namespace"),
}
UNSAVED = {
    "token": (f"token=$(cat {TOKEN}); {PAUSE}", f"the container holds {TOKEN}"),
    "bound": (f"httpd -p $(hostname -i):80; {PAUSE}", "the pod's own address"),
    "unrestorable": (f"exec 3</dev/termination-log; {PAUSE}; echo x >/dev/termination-log", "does not restore"),
}


class Site:
    def __init__(self, cluster, box, node, images):
        self.cluster, self.box, self.node, self.images = cluster, box, node, images

    def pod(self, name, script, annotations=None, namespace="default", container=None, **spec):
        main = {"name": "main", "image": self.images["app"], "command": ["sh", "-c", script], **(container or {})}
        spec = {"runtimeClassName": "casfs", "terminationGracePeriodSeconds": 0, "containers": [main], **spec}
        metadata = {"name": name, "namespace": namespace, "annotations": annotations or {}}
        return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}

    def server(self, name, annotations=None, secret="first", container=None, **options):
        mounts = [{"name": "secret", "mountPath": "/secret"}, {"name": "scratch", "mountPath": "/scratch"}]
        volumes = [{"name": "secret", "secret": {"secretName": secret}}, {"name": "scratch", "emptyDir": {}}]
        probe = {"httpGet": {"port": 8000, "path": "/page"}, "periodSeconds": 1}
        fields = {"volumeMounts": mounts, "readinessProbe": probe, "env": [POD_NAME], **(container or {})}
        return self.pod(name, SERVER, annotations, container=fields, volumes=volumes, **options)

    def waiter(self, name, annotations=None, script=WAITER, **options):
        fields = {
            "volumeMounts": [{"name": "models", "mountPath": "/models"}],
            "securityContext": {"capabilities": {"drop": ["ALL"]}, "seccompProfile": {"type": "RuntimeDefault"}},
        }
        volumes = [{"name": "models", "image": {"reference": self.images["weights"]}}]
        return self.pod(name, script, annotations, container=fields, volumes=volumes, **options)

    def create(self, *items):
        self.cluster.kubectl("create", "-f-", stdin={"apiVersion": "v1", "kind": "List", "items": items})

    def log(self, pod, until, namespace="default", container="main"):
        """Return the first match of `until` in what `kubectl logs` shows, once there is one."""
        deadline = time.monotonic() + 90
        while True:
            text = self.cluster.kubectl("logs", "-n", namespace, pod, "-c", container, check=False).stdout
            if found := re.search(until, text):
                return found
            assert time.monotonic() < deadline, text or self.cluster.kubectl("describe", "pod", pod).stdout
            time.sleep(0.3)

    def choice(self, pod, **options):
        return self.log(pod, r"casfs: (restored|booting).*", **options)[0]

    def address(self, pod):
        self.cluster.kubectl("wait", f"pod/{pod}", "--for=condition=Ready", "--timeout=60s")
        return self.cluster.get(f"pod/{pod}")["status"]["podIP"]

    def page(self, pod):
        address = self.address(pod)
        with self.box.network(), contextlib.closing(http.client.HTTPConnection(address, 8000, timeout=10)) as server:
            server.request("GET", "/page")
            return server.getresponse().read().decode()


def secret(name, key, namespace="default"):
    metadata = {"name": name, "namespace": namespace}
    return {"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "stringData": {"key": key}}


@pytest.fixture(scope="module")
def site(make_directory):
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(shared(make_directory()))
        node = stack.enter_context(contextlib.closing(Node(folder)))
        with (folder / "casfs.log").open("wb") as log:
            node.start("daemon", "--save-checkpoints", *cri.daemon_options(folder), stderr=log)
        box = stack.enter_context(sandbox(folder / "sandbox"))
        images = {}
        with box.network():
            registry = stack.enter_context(servers.registry(folder / "registry"))
            app = [busybox_layer(), layer(directory("srv"), file("srv/gone"))]
            for name, layers in {"app": app, "weights": [layer(file("weights", WEIGHTS))]}.items():
                pushed = push_layers(folder / "images", registry, *layers)
                node("index", pushed.source, name)
                images[name] = pushed.reference
        cluster, _ = stack.enter_context(one_node(box, folder, settings=casfs_runtime(folder, node.cache)))
        add_runtime_class(cluster)
        site = Site(cluster, box, node, images)
        other = {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "other"}}
        site.create(other, secret("first", "one"), secret("second", "two"), secret("first", "one", "other"))
        yield site


@pytest.fixture(scope="module")
def saved(site):
    """The IDs of the server's checkpoint and of the waiter's."""
    site.create(
        site.server("server", PORT),
        *(site.waiter(f"waiter-{number}", READY_FILE) for number in range(3)),
        *(site.pod(name, "sleep 600", READY_FILE, **spec) for name, (spec, _) in REFUSED.items()),
        *(site.pod(name, f"{script}; echo goes on; sleep 600", READY_FILE) for name, (script, _) in UNSAVED.items()),
    )
    (saver,) = (pod for pod in ("waiter-0", "waiter-1", "waiter-2") if "it will be saved" in site.choice(pod))
    return {name: site.log(pod, r"casfs: (saved checkpoint (\w+)|no checkpoint.*)") for name, pod in {"server": "server", "waiter": saver}.items()}


def test_debug(site, saved):
    import os
    print(saved)
    site.create(site.server("s2"), site.waiter("w2"))
    time.sleep(8)
    for pod in site.cluster.get("pods")["items"]:
        name = pod["metadata"]["name"]
        print("==", name, pod["status"]["phase"]); print(site.cluster.kubectl("logs", name, check=False).stdout)
    os.system(f"mkdir -p /var/tmp/scratch-pods/dbg; cd {site.node.directory}; for d in state/io.containerd.runtime.v2.task/k8s.io/*/criu; do cp -r $d /var/tmp/scratch-pods/dbg/$(basename $(dirname $d)|cut -c-8); done; cp casfs.log /var/tmp/scratch-pods/dbg")
    print(site.cluster.execute("s2", "sh", "-c", "hostname; cat /proc/1/cgroup /proc/self/cgroup /scratch/kept /dev/shm/kept; ls -l /run/casfs; true"))
    print(site.page("s2"), site.node("checkpoint","ls").stdout)
