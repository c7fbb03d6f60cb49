"""Pods under `casfs-runc` on a real kubelet, behind the fast link, from creating the pod to its first answer."""

import contextlib
import functools
import http.client
import json
import re
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from tools import servers
from tools.bench.answers import server_image
from tools.bench.commands import CASFS, run
from tools.bench.downloads import STORE, indexed, store_directory
from tools.bench.groups.kubernetes import NewNode, Site, pod_site
from tools.bench.jobs import job
from tools.bench.node import Node, empty_node
from tools.bench.results import MB, Result
from tools.bench.rig import Rig, note
from tools.namespace import network_of
from tools.pod_runtime import add_runtime_class, casfs_runtime

_SERVER = "text-server"
_REPLICAS = 5
_ANSWER_SECONDS = 240
_SETTINGS = {"UVICORN_HOST": "0.0.0.0"}


class _Answer(NamedTuple):
    seconds: float
    text: str


def _nodes(rig: Rig, cache: Path, store: str, *more: str) -> NewNode:
    """Each new node's cache is found by `casfs-runc` through the link `cache`."""

    @contextlib.contextmanager
    def new_node(*options: str) -> Iterator[Node]:
        with empty_node(rig, store, *options, *more, link=rig.fast_link) as node:
            cache.unlink(missing_ok=True)
            cache.symlink_to(node.directory / "cache")
            yield node

    return new_node


@contextlib.contextmanager
def _casfs_site(rig: Rig) -> Iterator[tuple[Site, NewNode]]:
    """Also give nodes that may save, to which the store is a directory: the fast link is read-only."""
    source = f"oci:{server_image(rig)}"
    indexed(rig, _SERVER, lambda: source)
    with rig.scratch() as scratch:
        cache = scratch / "cache"
        with pod_site(rig, "casfs", _SERVER, _nodes(rig, cache, STORE), casfs_runtime(scratch, cache)) as site:
            add_runtime_class(site.cluster)
            yield site, _nodes(rig, cache, str(store_directory(rig)), "--save-checkpoints")


def _template(site: Site) -> dict[str, Any]:
    env = [{"name": name, "value": value} for name, value in _SETTINGS.items()]
    runtime = {"runtimeClassName": "casfs"} if site.containerd.snapshotter == "casfs" else {}
    containers = [{"name": "main", "image": site.reference, "env": env}]
    return {
        "metadata": {"labels": {"app": _SERVER}, "annotations": {"casfs/ready-port": "8000"}},
        "spec": {"containers": containers, "terminationGracePeriodSeconds": 1, **runtime},
    }


def _create_pod(site: Site) -> str:
    pod = _template(site)
    pod["metadata"]["name"] = name = uuid.uuid4().hex
    site.cluster.kubectl("create", "-f-", stdin={"apiVersion": "v1", "kind": "Pod", **pod})
    return name


def _addresses(site: Site) -> set[str]:
    """From the network plugin's own files, since kubelet takes up to a second longer to report an address."""
    return {path.name for path in (site.containerd.directory / "private/ipam/pods").glob("10.*")}


def _answers(site: Site, started: float, known: set[str], count: int) -> list[_Answer]:
    """Return the first answer from each of `count` addresses that are not `known`."""
    answers: dict[str, _Answer] = {}
    with network_of(site.network):
        while len(answers) < count:
            if time.perf_counter() > started + _ANSWER_SECONDS:
                raise TimeoutError(f"only {len(answers)} of {count} pods have answered")
            time.sleep(0.02)
            for address in _addresses(site) - known - answers.keys():
                server = http.client.HTTPConnection(address, 8000, timeout=0.05)
                with contextlib.closing(server), contextlib.suppress(OSError):
                    server.connect()
                    server.sock.settimeout(_ANSWER_SECONDS)
                    server.request("GET", "/?text=The+quickest+way+to+start+a+container+is")
                    text = json.loads(server.getresponse().read())["text"]
                    answers[address] = _Answer(time.perf_counter() - started, text)
    return list(answers.values())


def _first_answer(site: Site, what: str) -> _Answer:
    known, started = _addresses(site), time.perf_counter()
    _create_pod(site)
    (answer,) = _answers(site, started, known, 1)
    note(f"  {site.containerd.snapshotter}, {what}: {answer.seconds:.2f} s")
    return answer


def _lines(site: Site) -> str:
    return site.cluster.kubectl("logs", f"--selector=app={_SERVER}", "--tail=-1", check=False).stdout


def _check_restored(site: Site, count: int) -> None:
    site.cluster.kubectl("wait", "pods", "--all", "--for=condition=Ready")
    if (lines := _lines(site)).count("casfs: restored checkpoint") != count:
        raise RuntimeError(f"not all of {count} pods were restored:\n{lines}")


def _save(site: Site, saving_node: NewNode) -> None:
    """Each time, as a checkpoint belongs to its cluster's certificate and to these versions of runc and criu."""
    store = ("--store", store_directory(site.rig))
    for each in json.loads(run(*CASFS, "checkpoint", "ls", _SERVER, "--json", *store).output):
        if each["namespace"]:
            run(*CASFS, "checkpoint", "rm", each["id"], *store)

    def outcome() -> str:
        time.sleep(1)
        return "".join(re.findall("casfs: (?:saved|no checkpoint was made).*", _lines(site)))

    with site.empty(saving_node):
        started = time.perf_counter()
        _create_pod(site)
        servers.wait_until(outcome, "the pod to be saved", _ANSWER_SECONDS)
        note(f"  booted and saved in {time.perf_counter() - started:.0f} s")
        if "casfs: saved" not in (line := outcome()):
            raise RuntimeError(line)


def _fetched(node: Node | None) -> float:
    assert node
    return node.traffic().bytes / MB


def _deploy(site: Site) -> list[_Answer]:
    known, started = _addresses(site), time.perf_counter()
    spec = {"replicas": _REPLICAS, "selector": {"matchLabels": {"app": _SERVER}}, "template": _template(site)}
    site.cluster.create("Deployment", _SERVER, "apps/v1", spec=spec)
    answers = _answers(site, started, known, _REPLICAS)
    _check_restored(site, _REPLICAS)
    site.cluster.kubectl("delete", "deployment", _SERVER)
    return answers


def _boots(rig: Rig) -> tuple[list[_Answer], list[_Answer]]:
    """Return the answers of pods on overlayfs: those that had to pull the image, and those on the node once warm."""
    pulled, warm = [], []
    with pod_site(rig, "overlayfs", _SERVER, functools.partial(empty_node, rig, STORE, link=rig.fast_link)) as site:
        for turn in range(rig.baseline_runs):
            with site.empty():
                pulled.append(_first_answer(site, "pulled"))
                for _ in range(turn, rig.runs, rig.baseline_runs):
                    site.remove_pods()
                    run("sync")
                    warm.append(_first_answer(site, "warm"))
    return pulled, warm


@job("pod-restore", "The text server as a pod, restored on an empty node")
def pod_restore(rig: Rig, result: Result) -> None:
    restored, fetched = [], []
    with _casfs_site(rig) as (site, saving_node):
        _save(site, saving_node)
        for _ in range(rig.runs):
            with site.empty() as node:
                restored.append(_first_answer(site, "restored"))
                _check_restored(site, 1)
                fetched.append(_fetched(node))
        with site.empty() as node:
            replicas = _deploy(site)
            fetched_by_all = _fetched(node)
    pulled, warm = _boots(rig) if rig.baseline_runs else ([], [])
    if len(texts := {answer.text for answer in [*restored, *replicas, *pulled, *warm]}) != 1:
        raise RuntimeError(f"a restored pod answered differently from a booted one: {texts}")
    seconds = [answer.seconds for answer in restored]
    result.figure("first answer", seconds, "s")
    if warm:
        label = "first answer against the same pod's boot on a warm node"
        result.ratio(label, seconds, [answer.seconds for answer in warm], at_most=0.5)
        result.ratio("times faster than on overlayfs", [answer.seconds for answer in pulled], seconds)
    result.figure(f"a Deployment of {_REPLICAS}: the last first answer", [replicas[-1].seconds], "s")
    label = f"a Deployment of {_REPLICAS}: fetched, against one pod"
    result.ratio(label, [fetched_by_all], fetched, "MB", at_most=1.05)


@job("pod-no-checkpoint", "What `casfs-runc` costs a pod that has no checkpoint")
def no_checkpoint(rig: Rig, result: Result) -> None:
    def start(**spec: str) -> float:
        """The pod shares our clock. kubelet would take up to a second longer to report the end."""
        started = time.time()
        site.cluster.start_pod(name := uuid.uuid4().hex, site.reference, "date", "+%s.%N", container=None, **spec)
        seconds = float(site.cluster.output(name).split()[-1]) - started
        site.remove_pods()
        return seconds

    with _casfs_site(rig) as (site, _), site.empty():
        start(runtimeClassName="casfs")
        later = [start(runtimeClassName="casfs") - start() for _ in range(rig.runs)]
    result.figure("later than under plain runc", later, "s", at_most=0.3)
