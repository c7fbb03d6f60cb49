"""Pods under a real kubelet and containerd 2.x, on one cluster for the whole file, with a signed store in MinIO."""

import ast
import base64
import contextlib
import hashlib
import json
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import pytest
import requests
from msgspec.structs import replace

from casfs.snapshotter import origins
from casfs.trees import disk_usage
from indexer.format.chains import CHAIN, chain_key
from tests.casfs.snapshotter.pushed import push_layers
from tests.deploy.driver_pod import PYTHON, PYTHON_MOUNTS, PYTHON_VOLUMES, apply_chart, launchers_layer
from tests.indexer.sources.test_registry import HTPASSWD
from tests.support.indexing import noise
from tests.support.layers import busybox_layer, file, layer
from tests.support.node import Node
from tests.support.real_model import FILES, hub_folder, hub_tensors
from tests.support.walkthroughs import CHECKOUT, follow
from tools import cri, servers
from tools.cluster import Cluster, add_csi_driver, csi_options, csi_volume, one_node
from tools.sandbox import sandbox, shared

pytestmark = [pytest.mark.conda, pytest.mark.timeout(400)]  # The first test includes the start of the cluster.

IMAGE_DISK = 256 << 20
# Too far apart for one fetch to bring two.
DATA = {name: noise(5 << 20, seed) for seed, name in enumerate("amz")}
WEIGHTS = {name: noise(6 << 20, seed) for seed, name in enumerate(["used", "spare"], 10)}
MOUNTS = {"volumeMounts": [{"name": "v", "mountPath": "/mnt"}]}


def sha256(data):
    return hashlib.sha256(data).hexdigest()


def poll(ready, what, seconds=60):
    servers.wait_until(lambda: ready() or time.sleep(0.5), what, seconds)


class Site(NamedTuple):
    cluster: Cluster
    containerd: cri.Cri
    node: Node
    images: dict
    minio: servers.S3

    def summary(self):
        return json.loads(self.cluster.kubectl("get", "--raw=/api/v1/nodes/node/proxy/stats/summary").stdout)

    def downloaded(self, name, registry="registry"):
        """Whether the registry was asked for each layer. containerd itself drops them once they are unpacked."""
        log = (self.containerd.directory / registry / "server.log").read_text()
        log = "".join(line for line in log.splitlines() if "containerd/" in line)  # and not the indexer
        return [f"GET /v2/app/blobs/{digest}" in log for digest in self.images[name].blobs]

    def is_waiting(self, pod, reason):
        states = self.cluster.get(f"pod/{pod}")["status"].get("containerStatuses", [])
        return any(reason in each["state"].get("waiting", {}).get("reason", "") for each in states)

    def log(self):
        return (self.node.directory / "casfs.log").read_text()


def make_images(directory, registry, node):
    def push(*layers):
        return push_layers(directory / "images", registry, *layers)

    images = {
        "app": push(busybox_layer(), layer(file("secret", "root's", mode=0o600), *map(file, DATA, DATA.values()))),
        "setup": push(busybox_layer(), layer(file("greeting", "from init"))),
        "weights": push(layer(*map(file, WEIGHTS, WEIGHTS.values()))),
        "plain": push(layer(file("note", "unindexed"), file("bulk", bytes(8 << 20))), busybox_layer() + bytes(512)),
        "pinned": push(busybox_layer(), layer(file("greeting", "as built"))),
        "manual": push(busybox_layer() + bytes(1536)),
        "driver": push(busybox_layer() + bytes(1024), launchers_layer()),
    }
    for name in ("app", "setup", "weights", "pinned"):
        node("index", images[name].source, name)
    node("index", f"path:{hub_folder()}", "default/smol:1", "--dereference")
    node("tag", "weights", "other/weights:1")
    credentials = {name: value for name, value in node.env.items() if name.startswith("AWS_")}
    with contextlib.closing(Node(directory / "registry", node.store, credentials)) as other:
        other("profile", "--mount", "type=image,src=weights,dst=/mnt", "setup", "--", "sha256sum", "/mnt/used")
    return images


def push_forgery(registry, victim, claimed):
    """Push an image with the victim's config, over layers of two bytes, which claim to come from `claimed`."""
    source = f"{registry}/v2/app"
    media_type = "application/vnd.oci.image.manifest.v1+json"
    real = requests.get(f"{source}/manifests/{victim.reference.rpartition(':')[2]}", headers={"Accept": media_type})
    manifest = real.json()
    for number, entry in enumerate(manifest["layers"]):
        claims = {origins.REFERENCE: claimed, origins.BLOB: entry["digest"]}
        claims[origins.MANIFEST] = f"sha256:{sha256(real.content)}"
        entry |= {"digest": f"sha256:{sha256(dummy := b'%02d' % number)}", "size": 2, "annotations": claims}
        upload = requests.post(f"{source}/blobs/uploads/").headers["Location"]
        requests.put(upload, dummy, params={"digest": entry["digest"]}).raise_for_status()
    requests.put(f"{source}/manifests/forged", json=manifest, headers={"Content-Type": media_type}).raise_for_status()


def login(image):
    registry = image.reference.partition("/")[0]
    return json.dumps({"auths": {registry: {"auth": base64.b64encode(b"me:hunter2").decode()}}})


def start_registries(stack, directory):
    """Two registries show the same files, but only the second asks for a password."""
    (directory / "htpasswd").write_text(HTPASSWD)
    locked = {"auth": {"htpasswd": {"realm": "test", "path": str(directory / "htpasswd")}}}
    locked["storage"] = {"filesystem": {"rootdirectory": str(directory / "registry/data")}}
    public = stack.enter_context(servers.registry(directory / "registry"))
    return public, stack.enter_context(servers.registry(directory / "locked", locked))


def make_private_image(directory, public, locked, node):
    """casfs has it only from the locked registry. The public one gets a forgery of it."""
    image = push_layers(directory / "images", public, busybox_layer(), layer(file("secret", "the owner's")))
    private = image._replace(reference=image.reference.replace(public.address, locked.address))
    (directory / "auth.json").write_text(login(private))
    node("index", "--auth-file", directory / "auth.json", private.source, "private")
    push_forgery(public.url, image, private.reference)
    return {"private": private, "forged": image._replace(reference=f"{public.address}/app:forged")}


def point_record_at(minio, image, other):
    """As a writer of the bucket could. Return the image, pinned to its digest."""
    store = minio.client()
    places = [{"Bucket": minio.bucket, "Key": f"store/{chain_key(each.chain_ids[-1])}"} for each in (image, other)]
    record, planted = (CHAIN.decode(store.get_object(**place)["Body"].read(), "chain") for place in places)
    store.put_object(**places[0], Body=CHAIN.encode(replace(record, image=planted.image)))
    return image._replace(reference=f"{image.reference}@{record.origins[0].manifests[0]}")


def start_pods(cluster, images):
    """All at once: most of a start is waiting."""
    app, setup, weights, plain = (images[name].reference for name in ("app", "setup", "weights", "plain"))
    serve = "echo started; head -c 3000000 /dev/zero >/written; sleep 600"
    cluster.start_pod("server", app, "sh", "-c", serve, priorityClassName="system-node-critical")  # never evicted
    cluster.start_pod("plain", plain, "cat", "/note")
    user = {"runAsUser": 1000, "runAsNonRoot": True}
    cluster.start_pod(
        "user", app, "sh", "-c", "id -un; cat /secret; touch /tmp/f; stat -c %u /tmp/f", securityContext=user
    )
    init = {"name": "init", "image": setup, "command": ["cp", "/greeting", "/mnt"], **MOUNTS}
    scratch = {"name": "v", "emptyDir": {}}
    cluster.start_pod("init", app, "cat", "/mnt/greeting", container=MOUNTS, initContainers=[init], volumes=[scratch])
    volume = {"name": "v", "image": {"reference": weights}}
    cluster.start_pod("model", app, "sleep", "600", container=MOUNTS, volumes=[volume])
    part = {"name": "v", "mountPath": "/part.json", "subPath": "config.json"}
    both = {"volumeMounts": [*MOUNTS["volumeMounts"], part, *PYTHON_MOUNTS]}
    smol = [csi_volume("v", "default/smol:1"), *PYTHON_VOLUMES]
    cluster.start_pod("smol", app, "sleep", "600", container=both, volumes=smol, securityContext=user | {"fsGroup": 7})
    cluster.start_pod("nosy", app, "true", container=MOUNTS, volumes=[csi_volume("v", "other/weights:1")])
    cluster.start_pod("thief", images["forged"].reference, "cat", "/secret")
    cluster.start_pod("no-secret", images["private"].reference, "cat", "/secret")
    cluster.start_pod("pinned", images["pinned"].reference, "cat", "/greeting")


@pytest.fixture(scope="module")
def site(make_directory):
    with contextlib.ExitStack() as stack:
        hub_folder()  # The sandbox has no way to the hub.
        directory = stack.enter_context(shared(make_directory()))
        # A disk of its own for images, small enough to fill.
        (directory / "root").mkdir()
        subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={IMAGE_DISK}", "tmpfs", directory / "root"], check=True)
        box = stack.enter_context(sandbox(directory / "sandbox"))
        with box.network():
            minio = stack.enter_context(servers.minio(directory / "minio"))
            node = stack.enter_context(contextlib.closing(Node(directory, f"s3://{minio.bucket}/store", minio.env)))
            node("key", "create", directory / "ci")
            node.config.write_text(f'trust = "ci.pub"\ncsi = "{csi_options(directory)[1]}"')
            with (directory / "casfs.log").open("wb") as log:
                node.start("daemon", *cri.daemon_options(directory), stderr=log)
            node.env["CASFS_SIGNING_KEY"] = str(directory / "ci.key")
            public, locked = start_registries(stack, directory)

        def fill_store():
            with box.network():
                images = make_images(directory, public, node) | make_private_image(directory, public, locked, node)
                return images | {"pinned": point_record_at(minio, images["pinned"], images["setup"])}

        with ThreadPoolExecutor() as pool:  # Much of the cluster's start is waiting.
            filling = pool.submit(fill_store)
            cluster, containerd = stack.enter_context(one_node(box, directory, stats_seconds=5))
        images = filling.result()
        add_csi_driver(cluster)
        start_pods(cluster, images)
        yield Site(cluster, containerd, node, images, minio)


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


def test_a_user_loads_a_model_from_the_hub_and_reads_a_file_by_sub_path(site):
    site.cluster.wait_for("smol", "Running")
    load = "from tests.support.real_model import tensors; print(tensors(open('/mnt/model.safetensors', 'rb').read()))"
    assert ast.literal_eval(site.cluster.execute("smol", *PYTHON, "-c", load)) == hub_tensors()
    assert site.cluster.execute("smol", "ls", "/mnt").split() == sorted(FILES)
    assert site.cluster.execute("smol", "cat", "/part.json") == (hub_folder() / "config.json").read_text()


def test_a_pod_cannot_mount_another_namespaces_model(site):
    def events():
        return site.cluster.kubectl("events", "--for=pod/nosy").stdout

    poll(lambda: "a pod in the namespace default may not mount other/weights" in events(), "the pod's event")
    assert site.cluster.get("pod/nosy")["status"]["phase"] == "Pending"


def test_a_pod_that_lists_anothers_layers_gets_none_of_them(site):
    cluster, image = site.cluster, site.images["private"]
    poll(lambda: all(site.is_waiting(pod, "ImagePull") for pod in ("thief", "no-secret")), "the pulls to fail")
    repository = site.images["forged"].reference.rpartition(":")[0]
    assert f"the store has these layers, but not from {repository}" in site.log()
    assert site.node.stats()["snapshotter"]["not_allowed"] >= 1
    cluster.kubectl("delete", "pod", "thief", "no-secret")

    cluster.create(
        "Secret", "pull", type="kubernetes.io/dockerconfigjson", stringData={".dockerconfigjson": login(image)}
    )
    cluster.start_pod("owner", image.reference, "cat", "/secret", imagePullSecrets=[{"name": "pull"}])
    assert cluster.output("owner") == "the owner's"
    assert site.downloaded("private", "locked") == [False, False]


def test_a_changed_record_cannot_change_a_pinned_pods_files(site):
    assert site.cluster.output("pinned") == "as built"
    assert site.node.stats()["snapshotter"]["untrusted"] == 1
    assert "does not match its signature" in site.log()


def test_the_manuals_walk_through(site, pytestconfig):
    """This node has no systemd for the installer, which tools/try-kubernetes runs. Its daemon is set up already."""
    directory, image = site.node.directory, site.images["manual"].reference
    (directory / "deploy").symlink_to(CHECKOUT / "deploy")
    sign = "export CASFS_SIGNING_KEY=casfs.key"
    stand_ins = {
        "s3://my-bucket/casfs": site.node.store,
        "registry.example.com/app:1": image,
        "/opt/casfs/current/bin": os.path.dirname(sys.executable),
        "helm install": "helm install --set csi.enabled=false",  # The cluster has the CSIDriver already.
        sign: f"{sign}; casfs key public >>ci.pub",  # As the installer has the node trust the chart's key.
    }
    env = site.node.env | {"KUBECONFIG": str(directory / "kubeconfig"), "HOME": str(directory)}
    record, prefix = pytestconfig.option.record, site.cluster.prefix
    follow("first-cluster.md", directory, record, env=env, stand_ins=stand_ins, prefix=prefix)
    assert site.downloaded("manual") == [False]


def test_images_go_by_the_names_in_the_pods_specs(site):
    site.cluster.wait_for("smol", "Running")
    site.cluster.wait_for("init", "Succeeded")
    app, setup = (site.images[name].reference for name in ("app", "setup"))
    assert {app, "default/smol:1"} <= {image["name"] for image in site.node.stats()["images"]}
    assert [setup] in [image["names"] for image in site.node.json("cache", "ls")["images"]]
    assert site.node.json("explain", app)["image"] == app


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
    app, plain = (site.images[name].reference for name in ("app", "plain"))
    site.cluster.start_pod("userns", app, "sh", "-ec", script, container=MOUNTS, volumes=[volume], hostUsers=False)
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
    assert site.node.json("explain", site.images["setup"].reference)["ended"]
    os.kill(site.node.stats()["daemon"]["pid"], signal.SIGKILL)
    assert reads("z")
    (status,) = site.cluster.get("pod/server")["status"]["containerStatuses"]
    assert (status["restartCount"], status["ready"]) == (0, True)

    tokenizer = (hub_folder() / "tokenizer.json").read_bytes()
    assert site.cluster.execute("smol", "sha256sum", "/mnt/tokenizer.json").split()[0] == sha256(tokenizer)
    site.cluster.kubectl("delete", "pod", "smol", "nosy", "--wait=false")
    poll(lambda: not list(site.node.state.glob("volumes/*")), "the kubelet to find the new driver, and unmount")


def test_a_driver_in_a_pod_takes_new_grants_at_once_and_an_upgrade_waits_for_its_readers(site):
    cluster, directory = site.cluster, site.node.directory
    site.node.config.write_text('trust = "ci.pub"')
    site.node("daemon", "--reload")
    repository, _, tag = site.images["driver"].reference.rpartition(":")
    keys = {name: site.minio.env[name] for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY")}
    cluster.create("Secret", "store", stringData=keys)
    values = {
        "image": {"repository": repository, "tag": tag},
        "store": site.node.store,
        "s3": {"endpoint": site.minio.env["AWS_ENDPOINT_URL"], "region": "us-east-1"},
        "credentialsSecret": "store",
        "signing": {"trust": (directory / "ci.pub").read_text()},
        "daemon": {"cache-dir": str(directory / "in-pod")},
        "csi": {"only": True, "kubeletDir": str(directory / "kubelet")},
    }

    def drivers():
        pods = cluster.get("pods", "--selector=app.kubernetes.io/component=csi")["items"]
        return [pod["metadata"]["name"] for pod in pods]

    def wait_for_log(words):
        poll(lambda: words in cluster.kubectl("logs", first, check=False).stdout, f"the driver to say {words!r}")

    assert apply_chart(cluster, values) == ["CSIDriver", "ConfigMap", "DaemonSet"]
    poll(drivers, "the driver's pod")
    (first,) = drivers()
    wait_for_log("the kubelet has registered")
    values["csi"]["allow"] = {"default": ["other/"]}
    apply_chart(cluster, values)
    cluster.kubectl("annotate", "pod", first, "refresh=now")  # Or the kubelet takes a minute to update its files.
    wait_for_log("the driver has new settings")
    volumes = [csi_volume("v", "other/weights:1")]
    cluster.start_pod("reader", site.images["app"].reference, "sleep", "600", container=MOUNTS, volumes=volumes)
    cluster.wait_for("reader", "Running")
    cluster.execute(first, "test", "-e", "/tmp/ready")

    apply_chart(cluster, values | {"installer": {"priorityClassName": "system-cluster-critical"}})
    wait_for_log("waiting to stop")
    assert cluster.execute("reader", "sha256sum", "/mnt/spare").split()[0] == sha256(WEIGHTS["spare"])
    assert drivers() == [first]
    cluster.kubectl("delete", "pod", "reader", "--wait=false")
    poll(lambda: drivers() not in ([first], []), "the next driver")
    cluster.kubectl("delete", "daemonset", "casfs-csi", "--wait=false")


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
