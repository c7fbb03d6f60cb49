"""casfs beside what users would pick instead: the same image, link and command, from pull to exit."""

import functools
from collections.abc import Callable

from tools import cri
from tools.bench.baselines import warm
from tools.bench.jobs import job
from tools.bench.node import empty_node
from tools.bench.peers.estargz import on_estargz
from tools.bench.peers.parallel_pull import on_containerd2
from tools.bench.peers.pulls import LAYERS, PullAndRun, pull_and_run
from tools.bench.peers.soci import on_soci
from tools.bench.programs import TORCH
from tools.bench.report import ESTARGZ, ESTARGZ_RECORDED, PARALLEL_PULL, SOCI, faster_than, pulled_against_warm
from tools.bench.results import MB, Result
from tools.bench.rig import Rig
from tools.bench.stores import APP, allow, plain_store, profiled_store

_PEERS: dict[str, Callable[[Rig], PullAndRun]] = {
    ESTARGZ: functools.partial(on_estargz, recorded=False),
    ESTARGZ_RECORDED: functools.partial(on_estargz, recorded=True),
    SOCI: on_soci,
    PARALLEL_PULL: on_containerd2,
}


def _on_casfs(rig: Rig, store: str) -> float:
    reference = rig.pushed("torch")
    with (
        rig.scratch() as scratch,
        empty_node(rig, store, *cri.daemon_options(scratch)) as node,
        cri.cri_containerd(scratch) as containerd,
    ):
        seconds = pull_and_run(rig, containerd, reference, lambda: containerd.pull(reference)).seconds
        if (counts := node.stats()["snapshotter"])["lazy"] != LAYERS:
            raise RuntimeError(f"casfs did not load the image's {LAYERS} layers lazily: {counts}")
    return seconds


@job("peers", "Pull and `ctr run` of `import torch`, beside eStargz, SOCI and containerd 2's parallel pull")
def peers(rig: Rig, result: Result) -> None:
    stores = {False: plain_store(rig), True: profiled_store(rig)}
    for store in stores.values():
        allow(store, APP, rig.pushed("torch"))
    ours: dict[bool, list[float]] = {profile: [] for profile in stores}
    theirs: dict[str, list[PullAndRun]] = {name: [] for name in _PEERS}
    warm_times = []
    for _ in range(rig.long_runs):
        for profile, store in stores.items():
            ours[profile].append(_on_casfs(rig, store))
        warm_times.append(warm(rig, "torch", TORCH))
        for name, peer in _PEERS.items():
            theirs[name].append(peer(rig))
    for profile, seconds in ours.items():
        result.ratio(pulled_against_warm(profile=profile), seconds, warm_times)
    for name, runs in theirs.items():
        seconds = [each.seconds for each in runs]
        result.ratio(faster_than(name, profile=False), seconds, ours[False], at_least=2)
        result.ratio(faster_than(name, profile=True), seconds, ours[True], at_least=3)
        result.figure(f"fetched by {name} by the time it exits", [each.traffic.bytes / MB for each in runs], "MB")
        result.figure(f"requests of {name} by then", [each.traffic.requests for each in runs])
