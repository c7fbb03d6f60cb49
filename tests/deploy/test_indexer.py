"""The chart's indexer against a real API server, with the rights that the chart gives it.

This cluster has no kubelet, so the test runs each pod's command. tools/try-kubernetes runs them as pods.
"""

import base64
import json
import os
import sys
import time

import pytest

from cache_tiers.stores.opener import open_store
from deploy.indexing.jobs import Jobs
from deploy.indexing.pods import Wanted, auth_file, images_of
from indexer.format.names import parse_image, publish_name
from tests.casfs.snapshotter.pushed import push_layers
from tests.deploy.cluster import REQUIRED, control_plane
from tests.support.layers import busybox_layer
from tools import servers
from tools.bench.commands import run
from tools.cluster import CHART

DIGEST = "sha256:" + "ab" * 32


def encoded(value):
    return base64.b64encode(json.dumps(value).encode()).decode()


def test_a_pods_images_are_wanted_by_digest_once_they_are_pulled():
    containers = {"a": "python:3", "b": "quay.io/team/app:1", "c": "team/app", "not pulled": "app", "odd": "--help"}
    pod = {
        "metadata": {"namespace": "team"},
        "spec": {
            "containers": [{"name": name, "image": image} for name, image in containers.items()],
            "volumes": [{"name": "v", "image": {"reference": "quay.io/team/model:2"}}, {"name": "w"}],
        },
        "status": {
            "containerStatuses": [{"name": name, "imageID": f"mirror/x@{DIGEST}"} for name in ("a", "b", "c", "odd")]
        },
    }
    assert [image[:2] for image in images_of(pod)] == [
        (f"docker.io/library/python@{DIGEST}", "python:sha256-abababababab"),
        (f"quay.io/team/app@{DIGEST}", "quay.io/team/app:sha256-abababababab"),
        (f"docker.io/team/app@{DIGEST}", "docker.io/team/app:sha256-abababababab"),  # not the namespace team's
        ("quay.io/team/model:2", "quay.io/team/model:2"),
    ]
    assert not list(images_of({**pod, "status": {}}))


def test_a_pull_secret_whose_name_no_secret_can_have_is_passed_over():
    names = [{"name": "pull-1.a"}, {}, {"name": ""}, {"name": "team/pull"}, {"name": ".."}, {"name": "pull\n"}]
    pod = {
        "metadata": {"namespace": "team"},
        "spec": {"containers": [{"name": "a", "image": "app"}], "imagePullSecrets": names},
        "status": {"containerStatuses": [{"name": "a", "imageID": f"x@{DIGEST}"}]},
    }
    assert [image.secrets for image in images_of(pod)] == [("pull-1.a",)]


def test_only_the_logins_of_pull_secrets_are_passed_on():
    secrets = [
        {".dockerconfigjson": encoded({"auths": {"a": {"auth": "1"}}, "credsStore": "a-program"})},
        {".dockerconfigjson": "rot"},
        {"other": ""},
        {".dockercfg": encoded({"a": {"auth": "2"}, "b": {"auth": "3"}})},
    ]
    assert json.loads(auth_file(secrets)) == {"auths": {"a": {"auth": "1"}, "b": {"auth": "3"}}}


def test_an_image_with_no_recorded_source_is_indexed_again_once(tmp_path):
    store = open_store(str(tmp_path))
    publish_name(store, parse_image("old"), {"linux/amd64": bytes(32)})
    publish_name(store, parse_image("new"), {"linux/amd64": bytes(32)}, sources={"linux/amd64": "docker://new"})
    jobs, (old, new) = Jobs(None, store, {}, [], 1), (Wanted(name, name, "team", ()) for name in ("old", "new"))
    assert list(jobs._work(new, {})) == []
    [work] = jobs._work(old, {})
    for ending, later in ("Failed", [work]), ("Complete", []):
        list(jobs._work(old, {work.name: {"status": {"conditions": [{"type": ending, "status": "True"}]}}}))
        assert list(jobs._work(old, {})) == later  # The cluster has removed the Job.


@pytest.mark.conda
def test_a_pods_image_is_indexed_once_and_what_is_learned_of_it_is_merged(make_directory, registry, node, tmp_path):
    image = push_layers(tmp_path / "images", registry, busybox_layer())
    inspect = ("skopeo", "inspect", "--tls-verify=false", "--format={{.Digest}}", f"docker://{image.reference}")
    digest = run(*inspect).output.strip()
    logins = {"auths": {registry.address: {"username": "team", "password": "secret"}}}
    with control_plane(directory := make_directory()) as cluster:
        cluster.kubectl("create", "namespace", "team")
        cluster.helm("install", "casfs", CHART, values=REQUIRED | {"indexer": {"namespaces": ["team"]}})
        secret = ("secret", "generic", "pull", "--type=kubernetes.io/dockerconfigjson")
        cluster.kubectl("create", "-nteam", *secret, f"--from-literal=.dockerconfigjson={json.dumps(logins)}")
        spec = json.dumps({"spec": {"imagePullSecrets": [{"name": "pull"}]}})
        state = {"name": "one", "image": image.reference, "imageID": f"x@{digest}", "ready": True, "restartCount": 0}
        cluster.kubectl("run", "-nteam", "one", f"--image={image.reference}", f"--overrides={spec}")
        status = json.dumps({"status": {"containerStatuses": [state]}})
        cluster.kubectl("patch", "-nteam", "pod/one", "--subresource=status", "-p", status)

        config = json.loads((directory / "kubeconfig").read_text())
        config["users"][0]["user"]["token"] = cluster.kubectl("create", "token", "casfs-indexer").stdout.strip()
        (tmp_path / "kubeconfig").write_text(json.dumps(config))
        [watcher] = cluster.get("deployment/casfs-indexer")["spec"]["template"]["spec"]["containers"]
        env = {each["name"]: each["value"] for each in watcher["env"]} | node.env
        env |= {"KUBECONFIG": str(tmp_path / "kubeconfig"), "KUBERNETES_SERVICE_HOST": ""}
        env["PYTHONPATH"] = os.pathsep.join(sys.path)
        command = [sys.executable, *watcher["command"][1:], *watcher["args"], "--every=0.3"]

        def arguments_of_jobs(count):
            servers.wait_until(lambda: time.sleep(0.2) or len(cluster.get("jobs")["items"]) >= count, f"{count} Jobs")
            return {
                job["metadata"]["name"]: job["spec"]["template"]["spec"]["containers"][0]["args"]
                for job in cluster.get("jobs")["items"]
            }

        def was_refused():
            return "will try again" in (tmp_path / "watcher/server.log").read_text()

        # It starts without its right to list Jobs, and must carry on when that comes.
        role = cluster.get("role/casfs-indexer") | {"metadata": {"name": "casfs-indexer"}}
        (tmp_path / "role").write_text(json.dumps(role))
        cluster.kubectl("delete", "role/casfs-indexer")
        with servers.running(command, tmp_path / "watcher", was_refused, env):
            cluster.kubectl("create", "-f", tmp_path / "role")
            [(job, (verb, _, source, name))] = arguments_of_jobs(1).items()
            assert (verb, source) == ("index", f"docker://{image.reference.rpartition(':')[0]}@{digest}")
            cluster.kubectl("wait", "--for=create", f"secret/{job}")
            copied = cluster.get(f"secret/{job}")
            assert json.loads(base64.b64decode(copied["data"]["config.json"])) == logins
            assert copied["metadata"]["ownerReferences"][0]["name"] == job
            [container] = cluster.get(f"job/{job}")["spec"]["template"]["spec"]["containers"]
            [key] = [each["valueFrom"]["secretKeyRef"] for each in container["env"] if "valueFrom" in each]
            signer = {"CASFS_SIGNING_KEY": base64.b64decode(cluster.get(f"secret/{key['name']}")["data"][key["key"]])}
            node(verb, source, name, env=signer)
            node("run", name, "true", env={"CASFS_LEARN": "true", "CASFS_TRUST": env["CASFS_TRUST"]})
            [merge] = [arguments for other, arguments in arguments_of_jobs(2).items() if other != job]
            assert node.json(*merge, env=signer)["starts_merged"] == 1
        assert len(cluster.get("jobs")["items"]) == 2
        elsewhere = ("auth", "can-i", "get", "secrets", "--as=system:serviceaccount:default:casfs-indexer")
        assert cluster.kubectl(*elsewhere, check=False).stdout.strip() == "no"
