"""The Helm chart, against a real API server, scheduler and controllers."""

import json
import time

import pytest
import yaml
from click.testing import CliRunner

from casfs import __version__
from casfs.cli.maintenance import gc
from deploy.installer.__main__ import casfs_host, install
from deploy.installer.network import CA_BUNDLE, VARIABLES
from deploy.installer.plan import host_files, parse_plan
from tests.deploy.cluster import REQUIRED, control_plane
from tests.deploy.conftest import self_signed
from tools.cluster import CHART
from tools.servers import wait_until

pytestmark = pytest.mark.conda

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


def test_the_installer_may_change_nodes_and_no_more(cluster):
    account = cluster.get("daemonset/casfs-installer")["spec"]["template"]["spec"]["serviceAccountName"]

    def may(*what):
        user = f"--as=system:serviceaccount:default:{account}"
        return cluster.kubectl("auth", "can-i", user, *what, check=False).stdout.strip()

    assert [may("patch", "nodes"), may("delete", "nodes"), may("get", "secrets")] == ["yes", "no", "no"]


def test_the_defaults_are_valid_and_are_the_installers(cluster):
    rendered = cluster.helm("template", "plain", CHART, values=REQUIRED).stdout
    (daemon_set,) = yaml.safe_load_all(rendered)
    cluster.kubectl("create", "--dry-run=server", "--validate=strict", "-f-", stdin=daemon_set)
    plan = parse_plan(daemon_set["spec"]["template"]["spec"]["containers"][0]["env"][0]["value"])
    assert plan == parse_plan(json.dumps({"store": plan.store, "daemon": plan.daemon}))
    assert "0 chart(s) failed" in cluster.helm("lint", "--strict", CHART, values=REQUIRED).stdout


def test_monitoring_objects_carry_the_rules_and_the_dashboard(cluster):
    assert (
        cluster.get("configmap/casfs-dashboard")["data"]["casfs.json"] == (CHART / "files/dashboard.json").read_text()
    )
    values = {**EVERYTHING, "monitoring": {"podMonitor": True, "rules": True, "labels": {"release": "prometheus"}}}
    found = {o["kind"]: o for o in yaml.safe_load_all(cluster.helm("template", "x", CHART, values=values).stdout)}
    assert found["PrometheusRule"]["spec"] == yaml.safe_load((CHART / "files/alerts.yaml").read_text())
    assert found["PodMonitor"]["metadata"]["labels"]["release"] == "prometheus"
    assert found["PodMonitor"]["spec"]["selector"] == found["DaemonSet"]["spec"]["selector"]


def test_gc_understands_what_its_cron_job_gives_it(cluster):
    rules = {"keepLast": 3, "keepWithin": "14d", "keepTags": ["prod"], "match": ['a"$(b)*', "c"]}
    values = {**EVERYTHING, "gc": {"schedule": "17 3 * * *", "credentialsSecret": "gc", **rules}}
    found = {o["kind"]: o for o in yaml.safe_load_all(cluster.helm("template", "x", CHART, values=values).stdout)}
    cluster.kubectl("create", "--dry-run=server", "--validate=strict", "-f-", stdin=found["CronJob"])
    (container,) = found["CronJob"]["spec"]["jobTemplate"]["spec"]["template"]["spec"]["containers"]
    name, *arguments = (word.replace("$$", "$") for word in container["args"])
    given = gc.make_context(name, arguments).params
    assert (name, given["store"], given["match"]) == (gc.name, EVERYTHING["store"], tuple(rules["match"]))
    assert (given["keep_last"], given["keep_within"], given["keep_tag"]) == (3, 14 * 86400, ("prod",))
    assert container["envFrom"] == [{"secretRef": {"name": "gc"}}]


def test_the_daemon_and_every_pod_that_uses_the_store_get_the_ca_and_the_proxy(cluster, tmp_path):
    ca = self_signed(tmp_path)[0].read_text()
    values = REQUIRED | {"ca": ca, "proxy": {"url": "http://proxy:3128", "noProxy": "minio, 10.0.0.0/8"}}
    values |= {"gc": {"schedule": "@daily"}, "indexer": {"namespaces": ["default"]}}
    found = {o["kind"]: o for o in yaml.safe_load_all(cluster.helm("template", "x", CHART, values=values).stdout)}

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
    cluster.helm("template", "x", CHART, "--set=ca=null,proxy=null", values=values)  # as --reuse-values leaves them


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"store": ""}, "set store to"),
        ({"image": {"repository": ""}}, "set image.repository to"),
        ({"monitoring": {"podMonitor": True}}, "needs metrics.expose"),
        ({"buffer": {"priority": 0}}, "priority"),
        ({"store": "/mnt/store", "gc": {"schedule": "@daily"}}, "needs an s3:// store"),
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
