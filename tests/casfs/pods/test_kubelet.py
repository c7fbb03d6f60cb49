"""Pods that are saved and restored under a real kubelet, on one cluster for the whole file.

Most of a pod's start is waiting, so the fixtures start many at once and the tests look at them afterwards.
"""

import contextlib
import hashlib
import http.client
import json
import re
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
echo $born $(ls /run/casfs) >/dev/stdout; md5sum <&3; echo $born >>/out/runs; exec sleep 600"""
TOKEN = "/var/run/secrets/kubernetes.io/serviceaccount/token"
READY_FILE = {"casfs/ready-file": "/tmp/ready"}
PORT = {"casfs/ready-port": "8000", "casfs/ignore-env": "POD_*"}
POD_NAME = {"name": "POD_NAME", "valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}}
WAITERS = ["waiter-1", "waiter-2", "waiter-3"]
WEIGHTS = noise(1 << 20, 1)
REFUSED = {
    "host-network": ({"hostNetwork": True}, "a pod that uses the host's network"),
    "user-namespace": ({"hostUsers": False}, "a pod that has a user namespace"),
    "shared-pids": ({"shareProcessNamespace": True}, "a pod that shares its process namespace"),
}
FRAGILE = f"{PAUSE}; [ -e /run/casfs/restored ] && exit 3; sleep 600"
UNSAVED = {
    "token": (f"token=$(cat {TOKEN}); {PAUSE}", f"the container holds {TOKEN}"),
    "bound": (f"httpd -p $(hostname -i):80; {PAUSE}", "the pod's own address"),
    "connected": (f"httpd -p 80; sleep 600 | nc 127.0.0.1 80 & {PAUSE}", "established TCP connection to 127.0.0.1:80"),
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

    def waiter(self, name, annotations=None, **options):
        fields = {
            "volumeMounts": [{"name": "models", "mountPath": "/models"}, {"name": "out", "mountPath": "/out"}],
            "securityContext": {"capabilities": {"drop": ["ALL"]}, "seccompProfile": {"type": "RuntimeDefault"}},
        }
        out = {"name": "out", "hostPath": {"path": str(self.node.directory / "out"), "type": "DirectoryOrCreate"}}
        volumes = [{"name": "models", "image": {"reference": self.images["weights"]}}, out]
        return self.pod(name, WAITER, annotations, container=fields, volumes=volumes, **options)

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

    def pods(self, which):
        return json.loads(self.cluster.kubectl("get", f"--raw=/api/v1/namespaces/default/pods{which}").stdout)

    def address(self, pod):
        self.cluster.kubectl("wait", f"pod/{pod}", "--for=condition=Ready", "--timeout=60s")
        return self.pods(f"/{pod}")["status"]["podIP"]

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
            others = {"rebuilt": [*app, layer(file("new"))], "weights": [layer(file("weights", WEIGHTS))]}
            for name, layers in {"app": app, **others}.items():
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
    """The IDs of the checkpoints that the first pods make, and the waiter that was saved."""
    server = site.server("server", PORT | {"casfs/container": "main"})
    server["spec"]["containers"].append({"name": "sidecar", "image": site.images["app"], "command": ["sleep", "600"]})
    site.create(
        server,
        *(site.waiter(name, READY_FILE) for name in WAITERS),
        site.pod("fragile", FRAGILE, READY_FILE),
        site.pod("unseen", f"{PAUSE}; echo goes on; sleep 600", {"casfs/ready-file": "/dev/ready"}),
        *(site.pod(name, f"{script}; echo goes on; sleep 600", READY_FILE) for name, (script, _) in UNSAVED.items()),
        *(site.pod(name, "sleep 600", READY_FILE, **spec) for name, (spec, _) in REFUSED.items()),
    )
    (waiter,) = (pod for pod in WAITERS if "it will be saved" in site.choice(pod))
    ids = {}
    for name, pod in {"server": "server", "waiter": waiter, "fragile": "fragile"}.items():
        outcome = site.log(pod, r"casfs: (?:saved checkpoint (\w+)|no checkpoint was made.*)")
        assert outcome[1], outcome[0]
        ids[name] = outcome[1]
    return ids | {"saved waiter": waiter}


@pytest.fixture(scope="module")
def later(site, saved):
    replica = site.server("")
    template = {"metadata": {"labels": {"app": "replica"}}, "spec": replica["spec"]}
    spec = {"replicas": 2, "selector": {"matchLabels": {"app": "replica"}}, "template": template}
    privileged = {"securityContext": {"capabilities": {"add": ["SYS_PTRACE"]}}}
    site.create(
        {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": "replica"}, "spec": spec},
        site.waiter("restored"),
        site.pod("crashing", FRAGILE),
        site.server("elsewhere", namespace="other"),
        site.server("changed-secret", PORT, secret="second"),
        site.server("rebuilt", container={"image": site.images["rebuilt"]}),
        site.server("opted-out", {"casfs/restore": "never"}),
        site.server("more-rights", {"casfs/ready-port": "8000"}, container=privileged),
    )


def test_a_saved_server_runs_on_beside_its_sidecar(site, saved):
    assert site.page("server").split()[1] == "one"
    assert site.choice("server", container="sidecar") == (
        "casfs: booting, as the image has no checkpoint; it will not be saved, as casfs/container names 'main'"
    )
    listed = {each["id"]: each for each in site.node.json("checkpoint", "ls")}
    assert listed.keys() == {saved["server"], saved["waiter"], saved["fragile"]}
    assert listed[saved["server"]]["namespace"] == "default"


def test_one_of_the_replicas_that_boot_together_is_saved(site, saved):
    for pod in set(WAITERS) - {saved["saved waiter"]}:
        assert re.search("not be saved, as (another replica|.* less than an hour old)", site.choice(pod))


@pytest.mark.parametrize("pod", REFUSED)
def test_a_pod_that_can_have_no_checkpoint_boots_and_is_told_why(site, saved, pod):
    assert REFUSED[pod][1] in site.choice(pod)
    site.cluster.wait_for(pod, "Running")


def test_a_deployments_replicas_are_the_saved_server_each_in_its_own_pod(site, saved, later):
    site.cluster.kubectl("rollout", "status", "deployment/replica", "--timeout=90s")
    first, second = (pod["metadata"]["name"] for pod in site.pods("?labelSelector=app=replica")["items"])
    page = site.page("server")
    for pod in (first, second):
        assert site.cluster.kubectl("logs", pod).stdout == f"casfs: restored checkpoint {saved['server']}\n"
        assert site.page(pod) == page
    script = f"""hostname; cat /run/casfs/hostname; tr '\\0' '\\n' </run/casfs/environ | grep POD_NAME
        cat /scratch/kept /dev/shm/kept; ls /srv; wget -qO- {site.address(second)}:8000/page
        cmp /proc/1/cgroup /proc/self/cgroup
        [ $(readlink /proc/1/ns/net) = $(readlink /proc/self/ns/net) ]"""
    born = page.split()[0]
    expected = [first, first, f"POD_NAME={first}", born, born, "page", page.strip()]
    assert site.cluster.execute(first, "sh", "-ec", script).splitlines() == expected
    site.cluster.kubectl("delete", "deployment/replica")
    site.cluster.kubectl("delete", "pods", "-l", "app=replica", "--timeout=60s")


def test_a_waiting_program_goes_on_with_its_image_volume_and_the_trial_never_ran(site, saved, later):
    born = site.log(saved["saved waiter"], r"(\S+) environ hostname\n")[1]
    site.log("restored", f"{born} environ hostname restored\n(casfs: .*\n)?{hashlib.md5(WEIGHTS).hexdigest()}")
    runs = site.node.directory / "out/runs"
    servers.wait_until(lambda: len(runs.read_text().split()) > len(WAITERS), "the restored program's line")
    assert runs.read_text().split().count(born) == 2


@pytest.mark.parametrize(
    ("pod", "namespace", "words"),
    [
        ("elsewhere", "other", "the image has no checkpoint of the namespace other"),
        ("changed-secret", "default", "had read /secret/key, which has changed; it will not be saved"),
        ("rebuilt", "default", "the image has no checkpoint, though another of its name has"),
        ("opted-out", "default", "casfs/restore: never"),
        (
            "more-rights",
            "default",
            "settings (capabilities); it will not be saved, as no other pod could have the same",
        ),
    ],
)
def test_a_pod_that_differs_boots_and_is_told_in_what(site, later, pod, namespace, words):
    choice = site.choice(pod, namespace=namespace)
    assert choice.startswith("casfs: booting, as ")
    assert words in choice
    site.log(pod, "serving", namespace)
    assert f"container={namespace}/{pod}/main outcome=booted" in (site.node.directory / "casfs.log").read_text()


def test_a_changed_secret_is_what_the_pod_serves(site, later):
    assert site.page("changed-secret").split()[1] == "two"


@pytest.mark.parametrize("pod", UNSAVED)
def test_what_cannot_be_saved_is_named_and_runs_on(site, saved, pod):
    assert UNSAVED[pod][1] in site.log(pod, "casfs: no checkpoint was made.*")[0]
    site.log(pod, "goes on")
    assert len(site.node.json("checkpoint", "ls")) == 3


def test_a_ready_file_that_the_node_cannot_see_is_not_waited_for(site, saved):
    assert "it will not be saved, as casfs cannot see /dev/ready" in site.choice("unseen")
    site.log("unseen", "goes on")


def test_a_container_that_ends_after_its_restore_boots_the_next_time(site, later):
    site.log("crashing", "casfs: booting, as the container ended soon after its last restore")


def test_a_damaged_checkpoint_ends_in_a_clean_boot_and_is_given_up(site, saved, later):
    site.choice("restored")
    (checkpoint,) = (each for each in site.node.json("checkpoint", "ls") if each["id"] == saved["waiter"])
    store = open_store(site.node.store)
    index = load_index(store, parse_digest(checkpoint["files"]))
    location = load_locations(store, index)[max(range(len(index.chunks)), key=index.chunks.sizes.__getitem__)]
    with Path(store.url, pack_key(location.pack)).open("r+b") as pack:
        pack.seek(location.offset + location.length // 2)
        pack.write(b"damage")
    site.node.settle()
    site.node("cache", "prune")
    site.node("daemon", "--reload")  # for an empty memory tier

    site.create(site.waiter("damaged-1"), site.waiter("damaged-2"))
    for pod in ("damaged-1", "damaged-2"):
        assert f"booting, as checkpoint {saved['waiter']} did not restore: " in site.choice(pod)
        assert "dirty" not in site.log(pod, r"(?s).*\S+ environ hostname\n")[0]
    assert site.node.stats()["pods"]["restore_failed"] == 2
    site.create(site.waiter("given-up"))
    assert site.choice("given-up") == f"casfs: booting, as checkpoint {saved['waiter']} has failed twice on this node"


def test_a_store_that_is_down_means_a_boot(site, saved):
    store = Path(site.node.store)
    away = store.rename(store.with_name("away"))
    try:
        site.create(site.server("no-store"))
        assert "booting, as the store cannot be asked for checkpoints" in site.choice("no-store")
        assert site.page("no-store").split()[1] == "one"
    finally:
        away.rename(store)
