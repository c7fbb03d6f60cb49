"""casfs beside what users would pick instead: the same image, link and command, from pull to exit."""

import functools
from collections.abc import Callable, Mapping

from tools import cri
from tools.bench.jobs import job
from tools.bench.node import empty_node
from tools.bench.peers.estargz import on_estargz
from tools.bench.peers.parallel_pull import on_containerd2
from tools.bench.peers.pulls import LAYERS, PullAndRun, pull_and_run
from tools.bench.peers.soci import on_soci
from tools.bench.report import ESTARGZ, ESTARGZ_RECORDED, PARALLEL_PULL, SOCI, faster_than
from tools.bench.results import MB, Result
from tools.bench.rig import Rig
from tools.bench.stores import APP, allow, plain_store, profiled_store


def _on_casfs(rig: Rig, store: str) -> float:
    allow(store, APP, reference := rig.pushed("torch"))
    with (
        rig.scratch() as scratch,
        empty_node(rig, store, *cri.daemon_options(scratch)) as node,
        cri.cri_containerd(scratch) as containerd,
    ):
        seconds = pull_and_run(rig, containerd, reference, lambda: containerd.pull(reference)).seconds
        if (counts := node.stats()["snapshotter"])["lazy"] != LAYERS:
            raise RuntimeError(f"casfs did not load the image's {LAYERS} layers lazily: {counts}")
    return seconds


def _beside(rig: Rig, result: Result, peers: Mapping[str, Callable[[Rig], PullAndRun]]) -> None:
    theirs: dict[str, list[PullAndRun]] = {name: [] for name in peers}
    plain, profiled = [], []
    for _ in range(rig.long_runs):
        for name, peer in peers.items():
            theirs[name].append(peer(rig))
        plain.append(_on_casfs(rig, plain_store(rig)))
        profiled.append(_on_casfs(rig, profiled_store(rig)))
    for name, runs in theirs.items():
        seconds = [each.seconds for each in runs]
        result.ratio(faster_than(name, profile=False), seconds, plain, at_least=2)
        result.ratio(faster_than(name, profile=True), seconds, profiled, at_least=3)
        result.figure(f"fetched by {name} by the time it exits", [each.traffic.bytes / MB for each in runs], "MB")


@job("soci", "Pull and `ctr run` of `import torch`, beside SOCI 0.4 with its defaults")
def soci(rig: Rig, result: Result) -> None:
    _beside(rig, result, {SOCI: on_soci})


@job("estargz", "The same beside eStargz, with and without its recorded start")
def estargz(rig: Rig, result: Result) -> None:
    plain, recorded = (functools.partial(on_estargz, recorded=each) for each in (False, True))
    _beside(rig, result, {ESTARGZ: plain, ESTARGZ_RECORDED: recorded})


@job("parallel-pull", "The same beside containerd 2's parallel download")
def parallel_pull(rig: Rig, result: Result) -> None:
    _beside(rig, result, {PARALLEL_PULL: on_containerd2})
