"""Pods that are saved and restored under a real kubelet, on one cluster for the whole file.

Most of a pod's start is waiting, so the fixtures start many at once and the tests look at them afterwards.
"""

import contextlib
import hashlib
import http.client
import itertools
import json
import os
import re
import shutil
import time
from pathlib import Path
from unittest import mock

import psutil
import pytest
import requests
from msgspec.structs import replace

from cache_tiers.packs import pack_key
from cache_tiers.stores.opener import open_store
from casfs.cache_layout import EVENTS
from deploy.installer import api_server
from deploy.installer.events import post_events
from indexer.format import checkpoints
from indexer.format.checkpoint_keys import CheckpointKeys, read_keys
from indexer.format.metadata import load_index, load_locations
from tests.casfs.snapshotter.pushed import push_layers
from tests.support.indexing import noise
from tests.support.layers import busybox_layer, directory, file, layer, symlink
from tests.support.node import CHECKPOINT_KEY, Node
from tests.support.plain_text import files_showing, objects_showing
from tests.support.stand_in_nvidia import HOLD_GPU, UUIDS, StandInNvidia, moved
from tests.support.stock_servers import COMMANDS, ENV, USR, ask, check_replicas, servers_layer
from tools import cri, servers
from tools.cluster import CHART, add_csi_driver, csi_options, csi_volume, one_node
from tools.pod_runtime import add_runtime_class, casfs_runtime
from tools.sandbox import sandbox, shared

# The whole cluster is one control group, so beside other tests it gets no more of the processor than one process does.
STUCK_SECONDS = 400
pytestmark = [pytest.mark.conda, pytest.mark.timeout(STUCK_SECONDS + 60)]

PAUSE = "touch /tmp/ready; while [ -e /run/casfs/checkpointing ]; do sleep 0.05; done"
BORN = "born=$(cat /proc/sys/kernel/random/uuid)"
# It knows nothing of checkpoints, and listens before it has its page.
SERVER = f"""httpd -p 8000 -h /srv; sleep 1; {BORN}; key=$(cat /secret/key); rm /srv/gone; echo $born >/scratch/kept
echo $born >/dev/shm/kept; echo serving; echo $born $key >/srv/page; exec sleep 600"""
WAITER = f"""{BORN}; [ -e /tmp/written ] && echo dirty; touch /tmp/written; exec 3</models/weights
exec 4</csi/weights 5</part; {PAUSE}
echo $born $(ls /run/casfs) >/dev/stdout; md5sum <&3; cat - /part <&4 | md5sum; md5sum <&5
echo $born >>/out/runs; exec sleep 600"""
TOKEN = "/var/run/secrets/kubernetes.io/serviceaccount/token"
READY_FILE = {"casfs/ready-file": "/tmp/ready"}
PORT = {"casfs/ready-port": "8000", "casfs/ready-path": "/page", "casfs/ignore-env": "POD_*"}
POD_NAME = {"name": "POD_NAME", "valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}}
FROM_SECRET = {"name": "KEY", "valueFrom": {"secretKeyRef": {"name": "first", "key": "key"}}}
SECRET = "kept-from-the-store"
WAITERS = ["waiter-1", "waiter-2"]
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
    "writing": (f"exec 3>>/etc/hosts; {PAUSE}", "process 1 (busybox) has /etc/hosts as descriptor 3"),
    "connected": (f"httpd -p 80; sleep 600 | nc $(hostname -i) 80 & {PAUSE}", "no replica will have as its address"),
    "unrestorable": (f"exec 3</dev/termination-log; {PAUSE}; echo x >/dev/termination-log", "does not restore"),
}


class Site:
    def __init__(self, cluster, box, node, images):
        self.cluster, self.box, self.node, self.images = cluster, box, node, images
        config = json.loads((cluster.directory / "kubeconfig").read_text())
        self.api_server, self.admin = config["clusters"][0]["cluster"], config["users"][0]["user"]["token"]

    def api(self, path, body=None, namespace="default"):
        """GET or POST. Each run of kubectl would cost a tenth of a second."""
        url, ca = (
            f"{self.api_server['server']}/api/v1/namespaces/{namespace}/{path}",
            self.api_server["certificate-authority"],
        )
        headers = {"Authorization": f"Bearer {self.admin}"}
        reply = requests.request("POST" if body else "GET", url, json=body, headers=headers, verify=ca, timeout=30)
        assert reply.ok, reply.text
        return reply.json()

    def pod(self, name, script, annotations=None, namespace="default", container=None, **spec):
        main = {"name": "main", "image": self.images["app"], "command": ["sh", "-c", script], **(container or {})}
        spec = {"runtimeClassName": "casfs", "terminationGracePeriodSeconds": 0, "containers": [main], **spec}
        metadata = {"name": name, "namespace": namespace, "annotations": annotations or {}}
        return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}

    def server(self, name, annotations=None, secret="first", container=None, **options):
        mounts = [{"name": "secret", "mountPath": "/secret"}, {"name": "scratch", "mountPath": "/scratch"}]
        volumes = [{"name": "secret", "secret": {"secretName": secret}}, {"name": "scratch", "emptyDir": {}}]
        probe = {"httpGet": {"port": 8000, "path": "/page"}, "periodSeconds": 1}
        fields = {"volumeMounts": mounts, "readinessProbe": probe, "env": [POD_NAME, FROM_SECRET], **(container or {})}
        return self.pod(name, SERVER, annotations, container=fields, volumes=volumes, **options)

    def waiter(self, name, annotations=None, **options):
        fields = {
            "volumeMounts": [{"name": "models", "mountPath": "/models"}, {"name": "out", "mountPath": "/out"}],
            "securityContext": {"capabilities": {"drop": ["ALL"]}, "seccompProfile": {"type": "RuntimeDefault"}},
        }
        out = {"name": "out", "hostPath": {"path": str(self.node.directory / "out"), "type": "DirectoryOrCreate"}}
        volumes = [{"name": "models", "image": {"reference": self.images["weights"]}}, out]
        volumes.append(csi_volume("csi", "public/weights"))
        part = {"name": "csi", "mountPath": "/part", "subPath": "weights"}
        fields["volumeMounts"] += [{"name": "csi", "mountPath": "/csi"}, part]
        return self.pod(name, WAITER, annotations, container=fields, volumes=volumes, **options)

    def stock(self, server, name, annotations=None):
        fields = {
            "image": self.images["stock"],
            "command": COMMANDS[server].format(host="0.0.0.0", port=8000, other_port=8001).split(),
            "env": [{"name": variable, "value": value} for variable, value in ENV.items()],
            "volumeMounts": [{"name": "usr", "mountPath": "/usr", "readOnly": True}],
        }
        return self.pod(
            name, "", annotations, container=fields, volumes=[{"name": "usr", "hostPath": {"path": str(USR)}}]
        )

    def with_gpu(self, name, script, card, annotations=None):
        """The variable is what NVIDIA's device plugin would set. /out is the node's folder `gpu`."""
        fields = {
            "env": [{"name": "NVIDIA_VISIBLE_DEVICES", "value": f"GPU-{UUIDS[card]}"}],
            "volumeMounts": [{"name": "out", "mountPath": "/out"}],
        }
        out = {"name": "out", "hostPath": {"path": str(self.node.directory / "gpu"), "type": "DirectoryOrCreate"}}
        return self.pod(name, f"{HOLD_GPU}; {script}", annotations, container=fields, volumes=[out])

    def create(self, *items):
        for item in items:
            self.api(f"{item['kind'].lower()}s", item, item["metadata"]["namespace"])

    def log(self, pod, until, namespace="default", container="main"):
        """Return the first match of `until` in the latest log, once there is one. Polling kubectl would cost a core."""
        deadline = time.monotonic() + STUCK_SECONDS
        while True:
            logs = self.node.directory.glob(f"private/var/log/pods/{namespace}_{pod}_*/{container}/*.log")
            lines = "".join(path.read_text() for path in sorted(logs)[-1:])
            text = re.sub(r"(?m)^\S+ std\w+ . ", "", lines)
            if found := re.search(until, text):
                return found
            assert time.monotonic() < deadline, text or self.cluster.kubectl("describe", "pod", pod).stdout
            time.sleep(0.1)

    def saved(self, pod):
        outcome = self.log(pod, r"casfs: (?:saved checkpoint (\w+)|no checkpoint was made.*|.*will not be saved.*)")
        assert outcome[1], outcome.string
        return outcome[1]

    def choice(self, pod, **options):
        return self.log(pod, r"casfs: (restored|booting).*", **options)[0]

    def address(self, pod):
        deadline = time.monotonic() + STUCK_SECONDS
        while True:
            status = self.api(f"pods/{pod}")["status"]
            if any((each["type"], each["status"]) == ("Ready", "True") for each in status.get("conditions", [])):
                return status["podIP"]
            assert time.monotonic() < deadline, status
            time.sleep(0.3)

    def bundle(self, pod):
        """Return the bundle of a pod's container, once that runs. The folder is named by the container's ID."""
        self.address(pod)
        container = self.api(f"pods/{pod}")["status"]["containerStatuses"][0]["containerID"].rpartition("/")[2]
        (bundle,) = self.node.directory.glob(f"state/*/k8s.io/{container}")
        return bundle

    def page(self, pod):
        with contextlib.closing(http.client.HTTPConnection(self.address(pod), 8000, timeout=10)) as server:
            server.request("GET", "/page")
            return server.getresponse().read().decode()


def record_key(store, checkpoint_id):
    (key,) = (checkpoints.record_key(*each) for each in checkpoints.record_keys(store) if each[1] == checkpoint_id)
    return key


def secret(name, key, namespace="default"):
    metadata = {"name": name, "namespace": namespace}
    return {"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "stringData": {"key": key}}


@pytest.fixture(scope="module")
def nvidia(make_directory):
    return StandInNvidia(make_directory())


@pytest.fixture(scope="module")
def site(make_directory, nvidia):
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(shared(make_directory()))
        box = stack.enter_context(sandbox(folder / "sandbox"))
        # For all of this file's tests, as both the daemon and the pods' savers must reach the store.
        stack.enter_context(box.network())
        minio = stack.enter_context(servers.minio(folder / "minio"))
        env = minio.env | {"CASFS_CHECKPOINT_KEY": str(shutil.copy(CHECKPOINT_KEY, folder))}
        stack.enter_context(mock.patch.dict(os.environ, minio.env))
        node = stack.enter_context(contextlib.closing(Node(folder, f"s3://{minio.bucket}/store", env)))
        with (folder / "casfs.log").open("wb") as log:
            node.start("daemon", "--save-checkpoints", *cri.daemon_options(folder), *csi_options(folder), stderr=log)
        images = {}
        registry = stack.enter_context(servers.registry(folder / "registry"))
        app = [busybox_layer(), layer(directory("srv"), file("srv/gone"), directory("var"), symlink("var/run", "/run"))]
        others = {"rebuilt": [*app, layer(file("new"))], "weights": [layer(file("weights", WEIGHTS))]}
        others["stock"] = [busybox_layer(), servers_layer()]
        for name, layers in {"app": app, **others}.items():
            pushed = push_layers(folder / "images", registry, *layers)
            node("index", pushed.source, name)
            images[name] = pushed.reference
        with mock.patch.dict(os.environ, nvidia.env):
            settings = casfs_runtime(folder, node.cache)
            cluster, _ = stack.enter_context(one_node(box, folder, settings=settings, stats_seconds=3600))
        node.cache.joinpath(EVENTS).mkdir()  # as the installer's pod does
        add_runtime_class(cluster)
        add_csi_driver(cluster)
        node("tag", "weights", "public/weights")
        site = Site(cluster, box, node, images)
        cluster.create("Namespace", "other")
        site.create(secret("first", SECRET), secret("second", "two"), secret("first", SECRET, "other"))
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
    ids = {name: site.saved(pod) for name, pod in {"server": "server", "waiter": waiter, "fragile": "fragile"}.items()}
    return ids | {"saved waiter": waiter}


@pytest.fixture(scope="module")
def later(site, saved):
    replica = site.server("")
    template = {"metadata": {"labels": {"app": "replica"}}, "spec": replica["spec"]}
    spec = {"replicas": 2, "selector": {"matchLabels": {"app": "replica"}}, "template": template}
    privileged = {"securityContext": {"capabilities": {"add": ["SYS_PTRACE"]}}}
    site.cluster.create("Deployment", "replica", "apps/v1", spec=spec)
    site.create(
        site.waiter("restored"),
        site.pod("crashing", FRAGILE),
        site.server("elsewhere", namespace="other"),
        site.server("changed-secret", PORT, secret="second"),
        site.server("rebuilt", container={"image": site.images["rebuilt"]}),
        site.server("opted-out", {"casfs/restore": "never"}),
        site.server("more-rights", {"casfs/ready-port": "8000"}, container=privileged),
    )


def test_a_saved_server_runs_on_beside_its_sidecar(site, saved):
    assert site.page("server").split()[1] == SECRET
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
    first, second = (pod["metadata"]["name"] for pod in site.api("pods?labelSelector=app=replica")["items"])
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


def test_a_waiting_program_goes_on_with_its_volumes_and_the_trial_never_ran(site, saved, later):
    born = site.log(saved["saved waiter"], r"(\S+) environ hostname\n")[1]
    site.log("restored", f"{born} environ hostname restored\n(casfs: .*\n)?{hashlib.md5(WEIGHTS).hexdigest()}")
    site.log("restored", "".join(f"{hashlib.md5(data).hexdigest()}  -\n" for data in (WEIGHTS * 2, WEIGHTS)))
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
    assert len(list(checkpoints.record_keys(open_store(site.node.store)))) == 3


def test_a_ready_file_that_the_node_cannot_see_is_not_waited_for(site, saved):
    assert "it will not be saved, as casfs cannot see /dev/ready" in site.choice("unseen")
    site.log("unseen", "goes on")


def test_a_container_that_ends_after_its_restore_boots_the_next_time(site, later):
    site.log("crashing", "casfs: booting, as the container ended soon after its last restore")


def test_a_damaged_checkpoint_ends_in_a_clean_boot_and_is_given_up(site, saved, later):
    site.choice("restored")
    store = open_store(site.node.store)
    index = load_index(store, checkpoints.load_record(store, record_key(store, saved["waiter"])).files)
    location = load_locations(store, index)[max(range(len(index.chunks)), key=index.chunks.sizes.__getitem__)]
    pack = bytearray(store.get(key := pack_key(location.pack)))
    pack[location.offset + location.length // 2] ^= 1
    store.put(key, bytes(pack))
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


def test_refusals_and_failures_become_events_with_the_rights_that_the_chart_gives(site, saved, tmp_path, monkeypatch):
    for pod in UNSAVED:
        site.log(pod, "casfs: no checkpoint was made")
    values = {"image": {"repository": "unused"}, "store": "/unused", "podRestore": True}
    account = site.cluster.helm("template", "x", CHART, "-s", "templates/installer-account.yaml", values=values).stdout
    (tmp_path / "account.yaml").write_text(account)
    site.cluster.kubectl("create", "-f", tmp_path / "account.yaml")
    shutil.copy(site.api_server["certificate-authority"], tmp_path / "ca.crt")
    monkeypatch.setattr(api_server, "ACCOUNT", tmp_path)
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", site.api_server["server"].removeprefix("https://"))
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", "443")
    (tmp_path / "token").write_text("expired")
    with pytest.raises(requests.HTTPError, match="401"):
        post_events(site.node.cache / EVENTS, "node")
    (tmp_path / "token").write_text(site.api("serviceaccounts/x-installer/token", {"spec": {}})["status"]["token"])
    post_events(site.node.cache / EVENTS, "node")
    assert not os.listdir(site.node.cache / EVENTS)

    events = {each["involvedObject"]["name"]: each for each in site.api("events?fieldSelector=source=casfs")["items"]}
    for pod, (_, words) in (UNSAVED | REFUSED | {"unseen": (None, "cannot see /dev/ready")}).items():
        assert (events[pod]["reason"], words in events[pod]["message"]) == ("CheckpointRefused", True)
    assert not events.keys() & {"server", "restored", "rebuilt", "opted-out", "changed-secret", *WAITERS}
    described = site.cluster.kubectl("describe", "pod", "writing").stdout
    assert re.search(f"Warning +CheckpointRefused .* casfs .*{re.escape(UNSAVED['writing'][1])}", described)


def test_a_store_that_is_down_means_a_boot(site, saved):
    (minio,) = (each for each in psutil.Process().children() if each.cwd() == str(site.node.directory / "minio"))
    minio.suspend()
    try:
        site.create(site.server("no-store"))
        assert "booting, as the store cannot be asked for checkpoints" in site.choice("no-store")
    finally:
        minio.resume()
    assert site.page("no-store").split()[1] == SECRET


def test_a_secrets_value_is_nowhere_in_the_store(site, saved):
    assert not objects_showing(open_store(site.node.store), SECRET.encode())


def boots(site, name):
    """Start another server, see that it is not the saved one, and return why."""
    site.create(site.server(name))
    assert site.page(name) != site.page("server")
    return site.choice(name)


def test_a_node_without_the_key_boots_and_says_why(site, saved):
    key = Path(site.node.env["CASFS_CHECKPOINT_KEY"])
    key.unlink()
    try:
        assert f"cannot be used, since this node has no checkpoint key in {key}" in boots(site, "keyless")
    finally:
        shutil.copy(CHECKPOINT_KEY, key)


def test_a_checkpoint_whose_replicas_would_share_random_state_waits_for_consent(site, saved):
    """The record is as `casfs checkpoint encrypt` leaves an earlier release's. A later test restores it."""
    store, keys = open_store(site.node.store), read_keys(CHECKPOINT_KEY)
    known = keys.decrypt(checkpoints.load_record(store, record_key(store, saved["server"])))
    assert known.random_state == "reseeded"
    checkpoints.write_record(store, keys.encrypt(replace(known, random_state="unchecked")))
    assert "its replicas would draw the same random values" in boots(site, "unchecked")
    assert "will be restored" in site.node("checkpoint", "encrypt", "--shared-random-state", saved["server"]).stdout


def test_a_planted_checkpoint_changes_nothing(site, saved):
    """Each is a way for a writer of the store to offer the server's pods the files of another checkpoint."""
    store = open_store(site.node.store)
    records = {
        id: checkpoints.load_record(store, checkpoints.record_key(image, id))
        for image, id in checkpoints.record_keys(store)
    }
    server, other = records[saved["server"]], records[saved["fragile"]]
    known, others = map(read_keys(CHECKPOINT_KEY).decrypt, (server, other))
    forged = replace(known, files=others.files, key=others.key)
    planted = [
        replace(server, files=other.files),
        replace(server, encrypted=other.encrypted),
        replace(CheckpointKeys([bytes(32)]).encrypt(forged), key_name=server.key_name),
        checkpoints.public_part(forged),
    ]
    genuine = store.get(key := checkpoints.catalog_key(server.image))
    store.put(key, checkpoints.CATALOG.encode(planted))
    try:
        assert f"checkpoint {server.id} cannot be used, since it fails authentication" in boots(site, "planted")
    finally:
        store.put(key, genuine)


def test_a_removed_checkpoint_is_unreadable_at_once(site, saved):
    store = open_store(site.node.store)
    site.create(site.server("last"))
    assert site.choice("last") == f"casfs: restored checkpoint {saved['server']}"
    assert files_showing(site.node.cache / "data", SECRET.encode())
    wrapped = checkpoints.load_record(store, record_key(store, saved["server"])).encrypted
    assert len(objects_showing(store, wrapped)) == 2
    site.node("checkpoint", "rm", saved["server"])
    assert not objects_showing(store, wrapped)
    assert not files_showing(site.node.cache / "data", SECRET.encode())
    assert boots(site, "after-rm").startswith("casfs: booting, as ")


@pytest.fixture(scope="module")
def stock(site, saved):
    """The IDs of the stock servers' checkpoints. Two replicas of each are on their way."""
    site.create(*(site.stock(server, server, {"casfs/ready-port": "8000"}) for server in COMMANDS))
    ids = {server: site.saved(server) for server in COMMANDS}
    site.create(*(site.stock(server, f"{server}-{number}") for server in COMMANDS for number in (1, 2)))
    return ids


@pytest.mark.parametrize("server", COMMANDS)
def test_a_stock_servers_replicas_answer_with_their_own_random_values_and_names(site, stock, server):
    answers = {}
    for pod in (server, f"{server}-1", f"{server}-2"):
        assert pod == server or site.choice(pod) == f"casfs: restored checkpoint {stock[server]}"
        answers[pod] = ask(server, site.address(pod), 8000)
        assert answers[pod].get("host", pod) == pod
    for pair in itertools.combinations(answers.values(), 2):
        check_replicas(*pair)


@pytest.fixture(scope="module")
def driver(site, saved, nvidia):
    """Not sooner, since a pod in a user namespace cannot start while part of /proc is covered."""
    with nvidia.loaded(site.box.run):
        yield nvidia


def test_a_gpu_pod_gets_its_card_from_the_nodes_runtime_and_is_restored_onto_another(site, driver):
    script = f"{PAUSE}; echo has /dev/nvidia*; while sleep 600; do :; done"
    site.create(site.with_gpu("gpu", script, 0, READY_FILE))
    made = site.saved("gpu")
    site.log("gpu", "has /dev/nvidia0\n")
    assert driver.take_calls() == ["Lock", "Checkpoint", "Restore", "Unlock"]
    site.create(site.with_gpu("same-model", script, 1), site.with_gpu("other-model", script, 2))
    assert site.choice("same-model") == f"casfs: restored checkpoint {made}"
    site.log("same-model", "has /dev/nvidia1\n")
    assert driver.take_calls() == [moved(0, 1), "Unlock"]
    assert "needs other GPUs (H100)" in site.choice("other-model")
    site.log("other-model", "has /dev/nvidia2\n")


def wait_for_the_dump(bundle):
    """runc makes this folder just before it starts criu."""
    servers.wait_until((bundle / "criu").exists, "the dump to begin", STUCK_SECONDS, longest_pause=0.002)


def test_a_pod_that_is_told_to_stop_during_its_save_leaves_no_checkpoint(site, driver):
    script = f"trap 'echo stopping' TERM; echo up; {PAUSE}; while sleep 600; do :; done"
    site.create(site.with_gpu("stopped", script, 0, {"casfs/ready-file": "/out/stop"}))
    site.log("stopped", "up\n")
    bundle = site.bundle("stopped")
    shells = [each for each in psutil.process_iter(["cmdline"]) if script in " ".join(each.info["cmdline"] or ())]
    first = next(each for each in shells if each.parent() not in shells)
    (site.node.directory / "gpu/stop").touch()
    wait_for_the_dump(bundle)
    first.terminate()
    site.log("stopped", "no checkpoint was made, as the container was told to stop during the save\n")
    assert driver.take_calls() == ["Lock", "Checkpoint", "Restore", "Unlock"]


def test_a_pod_whose_saver_is_killed_in_the_middle_runs_on_with_its_gpu(site, driver):
    script = f"echo up; {PAUSE}; echo goes on; while sleep 600; do :; done"
    site.create(site.with_gpu("orphan", script, 0, {"casfs/ready-file": "/out/ready"}))
    site.log("orphan", "up\n")
    bundle = site.bundle("orphan")
    processes = psutil.process_iter(["cmdline"])
    (saver,) = (each for each in processes if {"casfs.pods", bundle.name} <= set(each.info["cmdline"] or ()))
    (site.node.directory / "gpu/ready").touch()
    wait_for_the_dump(bundle)
    saver.kill()
    site.log("orphan", "no checkpoint was made, as the process that saves it was killed\n")
    site.log("orphan", "goes on")
    assert driver.take_calls() == ["Lock", "Checkpoint", "Restore", "Unlock"]
