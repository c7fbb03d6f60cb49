"""The Helm chart, against a real API server, scheduler and controllers."""

import base64
import json
import os
import subprocess
import time

import pytest
import yaml
from click.testing import CliRunner

from casfs import __version__
from casfs.cli.maintenance import gc
from casfs.csi.access import Access
from deploy.installer.__main__ import casfs_host, install
from deploy.installer.network import CA_BUNDLE, VARIABLES
from deploy.installer.plan import host_files, parse_plan
from indexer.format import keys
from indexer.format.checkpoint_keys import read_keys
from tests.deploy.cluster import REQUIRED, control_plane
from tests.deploy.conftest import self_signed
from tools.cluster import CHART
from tools.servers import wait_until

pytestmark = pytest.mark.conda

PUBLIC_KEY = keys.public_pem(keys.new_key()[1])
GPU = {"nvidia.com/gpu": 1}
GPU_TAINT = {"key": "nvidia.com/gpu", "effect": "NoSchedule"}
GPU_TOLERATIONS = [{**GPU_TAINT, "operator": "Exists"}]
EVERYTHING = {
    "image": {**REQUIRED["image"], "pullSecrets": ["pull"]},
    "store": 's3://images/a "b": $(HOME)',
    "startupTaint": "casfs/not-ready",
    "s3": {"region": "eu-west-1"},
    "credentialsSecret": "keys",
    "podRestore": True,
    "csi": {"allow": {"serving": ["models/", "base"]}},
    "daemon": {"lazy": False, "read-timeout": 600},
    "warm": [{"image": "registry.example/model:v3", "all": True}],
    "metrics": {"expose": True},
    "monitoring": {"dashboard": True},
    "buffer": {"replicas": 2, "resources": GPU, "tolerations": GPU_TOLERATIONS},
}


@pytest.fixture(scope="module")
def cluster(make_directory):
    with control_plane(make_directory()) as cluster:
        cluster.kubectl("label", "namespace", "default", "pod-security.kubernetes.io/enforce=privileged")
        for name in ("gpu-1", "gpu-2"):
            add_node(cluster, name)
        cluster.helm("install", "casfs", CHART, values=EVERYTHING)
        yield cluster


def add_node(cluster, name):
    room = {"cpu": 8, "memory": "32Gi", "pods": 20, **GPU}
    status = {"capacity": room, "allocatable": room, "conditions": [{"type": "Ready", "status": "True"}]}
    cluster.create("Node", name, labels={"kubernetes.io/os": "linux"}, spec={"taints": [GPU_TAINT]}, status=status)


def wait_for_nodes(cluster, component, nodes):
    """Wait until the component's pods are on exactly these nodes; "" stands for a pod that waits for one."""

    def placed():
        time.sleep(0.1)
        pods = cluster.get("pods", f"--selector=app.kubernetes.io/component={component}")["items"]
        return sorted(pod["spec"].get("nodeName", "") for pod in pods) == sorted(nodes)

    wait_until(placed, f"{component} pods on {nodes}")


def test_real_work_pre_empts_a_placeholder_which_then_asks_for_a_new_node(cluster):
    wait_for_nodes(cluster, "installer", ["gpu-1", "gpu-2"])
    wait_for_nodes(cluster, "buffer", ["gpu-1", "gpu-2"])

    container = {"name": "work", "image": "registry.example/model:v3", "resources": {"limits": GPU}}
    cluster.create("Pod", "work", spec={"containers": [container], "tolerations": GPU_TOLERATIONS})
    cluster.kubectl("wait", "pod/work", "--for=condition=PodScheduled", "--timeout=50s")
    (other,) = {"gpu-1", "gpu-2"} - {cluster.get("pod/work")["spec"]["nodeName"]}
    wait_for_nodes(cluster, "buffer", [other, ""])

    add_node(cluster, "gpu-3")  # as an autoscaler does for a pod that waits
    wait_for_nodes(cluster, "buffer", [other, "gpu-3"])
    wait_for_nodes(cluster, "installer", ["gpu-1", "gpu-2", "gpu-3"])


def test_the_installer_understands_what_the_pod_gives_it(cluster):
    (container,) = cluster.get("daemonset/casfs-installer")["spec"]["template"]["spec"]["containers"]
    assert container["image"] == f"registry.example/casfs:{__version__}"
    assert container["command"] == ["casfs-host", install.name]
    assert {argument.partition("=")[0] for argument in container["args"]} <= {p.opts[0] for p in install.params}
    environment = {variable["name"]: variable.get("value") for variable in container["env"]}
    assert set(environment) <= {parameter.envvar for parameter in install.params}

    plan = parse_plan(environment["CASFS_HOST_PLAN"].replace("$$", "$"))
    assert plan.store == EVERYTHING["store"]
    assert (plan.pod_restore, cluster.get("runtimeclass/casfs")["handler"]) == (True, "casfs")
    assert (plan.daemon["lazy"], plan.daemon["read-timeout"], plan.daemon["cache-size"]) == (False, 600, "50G")
    assert [(entry.image, entry.all) for entry in plan.warm] == [("registry.example/model:v3", True)]
    assert container["ports"][0]["containerPort"] == plan.metrics.port
    for name in ("models/a", "base"):
        Access(plan.csi.grants).check("serving", name)


def rendered(cluster, values):
    return {o["kind"]: o for o in yaml.safe_load_all(cluster.helm("template", "x", CHART, values=values).stdout)}


def plan_of(daemon_set):
    return parse_plan(daemon_set["spec"]["template"]["spec"]["containers"][0]["env"][0]["value"])


def test_the_chart_makes_its_keys_once_and_gives_nodes_no_signing_key(cluster, tmp_path):
    def secrets():
        return [cluster.get(f"secret/casfs-{name}-key")["data"] for name in ("signing", "checkpoint")]

    first, daemon_set = secrets(), cluster.get("daemonset/casfs-installer")
    notes = cluster.helm("upgrade", "casfs", CHART, values=EVERYTHING).stdout
    assert (secrets(), cluster.get("daemonset/casfs-installer")["spec"]) == (first, daemon_set["spec"])

    (fetch,) = (line for line in notes.splitlines() if "kubectl" in line)
    env = os.environ | {"KUBECONFIG": str(cluster.directory / "kubeconfig"), "HOME": str(tmp_path)}
    subprocess.run(fetch, shell=True, cwd=tmp_path, env=env, check=True)
    key = keys.load_signing_key(str(tmp_path / "casfs.key"), "the notes")
    assert plan_of(daemon_set).trust == keys.public_pem(keys.public_half(key))
    assert "signing-key" not in json.dumps(daemon_set)
    assert "casfs-checkpoint-key" in json.dumps(daemon_set["spec"]["template"]["spec"]["volumes"])
    (tmp_path / "checkpoint.key").write_bytes(base64.b64decode(first[1]["checkpoint.key"]))
    read_keys(tmp_path / "checkpoint.key")

    # What a tool that only renders the chart would apply.
    other = rendered(cluster, REQUIRED)["Secret"] | {"metadata": {"name": "casfs-signing-key"}}
    assert "immutable" in cluster.kubectl("apply", "-f-", stdin=other, check=False).stderr


def test_given_keys_are_used_and_only_writers_of_names_get_the_secret(cluster):
    values = REQUIRED | {"signing": {"trust": PUBLIC_KEY, "secret": "ours"}, "indexer": {"namespaces": ["a"]}}
    values |= {"podRestore": True, "checkpointKeySecret": "shared", "store": "az://images@account/casfs"}
    identity = {"azure.workload.identity/use": "true"}
    found = rendered(cluster, values | {"gc": {"schedule": "@daily", "podLabels": identity}})
    assert ("Secret" in found, plan_of(found["DaemonSet"]).trust) == (False, PUBLIC_KEY)
    assert [kind for kind, each in found.items() if "CASFS_SIGNING_KEY" in json.dumps(each)] == ["Deployment"]
    assert identity.items() < found["CronJob"]["spec"]["jobTemplate"]["spec"]["template"]["metadata"]["labels"].items()
    found = rendered(cluster, REQUIRED | {"signing": {"enabled": False}, "csi": {"enabled": False}})
    assert (list(found), plan_of(found["DaemonSet"]).trust) == (["DaemonSet"], "")


def test_the_installer_may_change_nodes_and_post_events_and_no_more(cluster):
    account = cluster.get("daemonset/casfs-installer")["spec"]["template"]["spec"]["serviceAccountName"]

    def may(*what):
        user = f"--as=system:serviceaccount:default:{account}"
        return cluster.kubectl("auth", "can-i", user, *what, check=False).stdout.strip()

    assert [may("patch", "nodes"), may("delete", "nodes"), may("get", "secrets")] == ["yes", "no", "no"]
    assert [may("create", "events"), may("list", "events")] == ["yes", "no"]


def test_the_defaults_are_valid_and_are_the_installers(cluster):
    found = rendered(cluster, REQUIRED)
    assert sorted(found) == ["CSIDriver", "DaemonSet", "Secret"]
    cluster.kubectl("create", "--dry-run=server", "--validate=strict", "-f-", stdin=found["DaemonSet"])
    plan = plan_of(found["DaemonSet"])
    given = {"store": plan.store, "daemon": plan.daemon, "trust": plan.trust, "csi": {"enabled": True}}
    assert plan == parse_plan(json.dumps(given))
    assert "0 chart(s) failed" in cluster.helm("lint", "--strict", CHART, values=REQUIRED).stdout


def test_monitoring_objects_carry_the_rules_and_the_dashboard(cluster):
    assert (
        cluster.get("configmap/casfs-dashboard")["data"]["casfs.json"] == (CHART / "files/dashboard.json").read_text()
    )
    values = {**EVERYTHING, "monitoring": {"podMonitor": True, "rules": True, "labels": {"release": "prometheus"}}}
    found = rendered(cluster, values)
    assert found["PrometheusRule"]["spec"] == yaml.safe_load((CHART / "files/alerts.yaml").read_text())
    assert found["PodMonitor"]["metadata"]["labels"]["release"] == "prometheus"
    assert found["PodMonitor"]["spec"]["selector"] == found["DaemonSet"]["spec"]["selector"]


def test_gc_understands_what_its_cron_job_gives_it(cluster):
    rules = {"keepLast": 3, "keepWithin": "14d", "keepTags": ["prod"], "match": ['a"$(b)*', "c"]}
    values = {**EVERYTHING, "gc": {"schedule": "17 3 * * *", "credentialsSecret": "gc", **rules}}
    found = rendered(cluster, values)
    cluster.kubectl("create", "--dry-run=server", "--validate=strict", "-f-", stdin=found["CronJob"])
    (container,) = found["CronJob"]["spec"]["jobTemplate"]["spec"]["template"]["spec"]["containers"]
    name, *arguments = (word.replace("$$", "$") for word in container["args"])
    given = gc.make_context(name, arguments).params
    assert (name, given["store"], given["match"]) == (gc.name, EVERYTHING["store"], tuple(rules["match"]))
    assert (given["keep_last"], given["keep_within"], given["keep_tag"]) == (3, 14 * 86400, ("prod",))
    assert container["envFrom"] == [{"secretRef": {"name": "gc"}}]
    assert container["env"][-1]["valueFrom"]["secretKeyRef"]["name"] == found["Secret"]["metadata"]["name"]


def test_the_daemon_and_every_pod_that_uses_the_store_get_the_ca_and_the_proxy(cluster, tmp_path):
    ca = self_signed(tmp_path)[0].read_text()
    values = REQUIRED | {"ca": ca, "proxy": {"url": "http://proxy:3128", "noProxy": "minio, 10.0.0.0/8"}}
    values |= {"gc": {"schedule": "@daily"}, "indexer": {"namespaces": ["default"]}}
    found = rendered(cluster, values)

    def environment(container):
        return {each["name"]: each.get("value") for each in container["env"]}

    def pod(workload):
        return workload["spec"]["template"]["spec"]

    plan = parse_plan(environment(pod(found["DaemonSet"])["containers"][0])["CASFS_HOST_PLAN"])
    on_nodes = host_files(plan, {}, "")
    job = json.loads(environment(pod(found["Deployment"])["containers"][0])["CASFS_JOB"])
    for workload in found["Deployment"], found["CronJob"]:
        cluster.kubectl("create", "--dry-run=server", "--validate=strict", "-f-", stdin=workload)
    for spec in map(pod, [found["Deployment"], job, found["CronJob"]["spec"]["jobTemplate"]]):
        [init], [container] = spec["initContainers"], spec["containers"]
        _, verb, path = init["command"]
        given = environment(container)
        for line in on_nodes[VARIABLES].decode().replace(CA_BUNDLE, path).splitlines():
            name, _, value = line.removeprefix("export ").partition("=")
            assert given[name] == value
        assert init["volumeMounts"][0] in container["volumeMounts"]
        CliRunner().invoke(casfs_host, [verb, str(tmp_path / "bundle")], env=environment(init), catch_exceptions=False)
        assert (tmp_path / "bundle").read_bytes() == on_nodes[CA_BUNDLE]
    assert on_nodes[CA_BUNDLE].decode().endswith(ca)
    # As --reuse-values leaves them.
    cluster.helm("template", "x", CHART, "--set=ca=null,proxy=null,signing=null,csi=null", values=values)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"store": ""}, "set store to"),
        ({"image": {"repository": ""}}, "set image.repository to"),
        ({"monitoring": {"podMonitor": True}}, "needs metrics.expose"),
        ({"buffer": {"priority": 0}}, "priority"),
        ({"store": "/mnt/store", "gc": {"schedule": "@daily"}}, "needs an s3://, az:// or gs:// store"),
        ({"signing": {"trust": keys.new_key()[0]}}, "trust"),
        ({"signing": {"secret": "ours"}}, "needs its public half"),
        ({"signing": {"trust": PUBLIC_KEY}, "indexer": {"namespaces": ["a"]}}, "set signing.secret"),
        ({"csi": {"allow": {"a": ["b,*=c"]}}}, "allow"),
        ({"csi": {"only": True}, "podRestore": True}, "podRestore needs casfs on the host"),
        ({"store": "s3://b", "gc": {"schedule": "@daily", "keepLast": 3}}, "need gc.match"),
        ({"startupTaint": "a=b:NoSchedule"}, "startupTaint"),
        ({"ca": "ca.pem"}, "ca"),
        ({"proxy": {"url": "http://me:secret@proxy"}}, "url"),
        ({"bufer": {"replicas": 1}}, "bufer"),
        ({"warm": [{"image": "--all"}]}, "warm"),
    ],
)
def test_wrong_values_are_refused_by_name(cluster, values, message):
    done = cluster.helm("template", "x", CHART, values=REQUIRED | values, check=False)
    assert done.returncode
    assert message in done.stderr
