"""Pulls through CRI, as kubelet makes them: the casfs snapshotter beside containerd's overlayfs."""

import contextlib
import json
import time
from collections.abc import Iterator
from typing import Any

from indexer.format.chains import chain_ids
from tools import cri
from tools.bench.commands import run
from tools.bench.jobs import job
from tools.bench.node import Node, empty_node
from tools.bench.programs import TORCH, Command
from tools.bench.results import MB, Result
from tools.bench.rig import Rig, note
from tools.bench.stores import APP, allow, profiled_store, scratch_store
from tools.tree import tree_differences


@contextlib.contextmanager
def _on_overlayfs(rig: Rig) -> Iterator[cri.Cri]:
    with rig.scratch() as scratch, cri.cri_containerd(scratch, "overlayfs") as containerd:
        yield containerd


@contextlib.contextmanager
def _on_casfs(rig: Rig, store: str) -> Iterator[tuple[cri.Cri, Node]]:
    with (
        rig.scratch() as scratch,
        empty_node(rig, store, *cri.daemon_options(scratch)) as node,
        cri.cri_containerd(scratch) as containerd,
    ):
        yield containerd, node


def _timed(containerd: cri.Cri, reference: str, command: Command = ()) -> float:
    started = time.perf_counter()
    containerd.pull(reference)
    pulled = time.perf_counter()
    if command:
        containerd.run(reference, *command)
    seconds = time.perf_counter() - started
    note(f"  {containerd.snapshotter}: {seconds:.2f} s, of which the pull took {pulled - started:.2f} s")
    return seconds


def _inspect(rig: Rig, tag: str, *flags: str) -> Any:
    return json.loads(run("skopeo", "inspect", "--raw", *flags, f"oci:{rig.image(tag)}").output)


@job("cri-lazy", "CRI pull and `ctr run` of `import torch`, with a profile")
def lazy(rig: Rig, result: Result) -> None:
    reference, store = rig.pushed("torch"), profiled_store(rig)
    allow(store, APP, reference)
    layers = _inspect(rig, "torch")["layers"]
    top = chain_ids(_inspect(rig, "torch", "--config")["rootfs"]["diff_ids"])[-1]
    seconds, baseline, layer_bytes, registry_bytes, fetched = [], [], [], [], []
    expected = found = None
    for number in range(max(rig.runs, rig.baseline_runs)):
        if number < rig.baseline_runs:
            with _on_overlayfs(rig) as containerd:
                baseline.append(_timed(containerd, reference, TORCH))
                expected = expected or containerd.dump(top)
        with _on_casfs(rig, store) as (containerd, _):
            rig.registry_link.take_counts()
            seconds.append(_timed(containerd, reference, TORCH))
            registry_bytes.append(rig.registry_link.take_counts().bytes)
            layer_bytes.append(sum(layer["size"] for layer in layers if containerd.has_blob(layer["digest"])))
            fetched.append(rig.reference_link.take_counts().bytes / MB)
            if expected and not found:
                found = containerd.dump(top)

    result.figure("time", seconds, "s")
    result.figure("fetched from the store by the time it exits", fetched, "MB")
    result.figure("all that the registry sent, headers included", registry_bytes, "bytes")
    result.figure("layers pulled from the registry, in the worst run", [max(layer_bytes)], "bytes", at_most=0)
    if expected and found:
        result.ratio("times faster than the overlayfs snapshotter", baseline, seconds, at_least=5)
        differences = tree_differences(expected, found)
        for line in differences[:20]:
            note(f"  {line}")
        result.figure(f"differences from its tree of {len(expected):,} entries", [len(differences)], at_most=0)


@job("cri-unindexed", "CRI pull of `python` when the store does not have it")
def unindexed(rig: Rig, result: Result) -> None:
    # The smaller image is the harder case: what casfs adds is a fixed cost.
    reference = rig.pushed("python")
    seconds, baseline = [], []
    with scratch_store(rig) as store:
        for _ in range(rig.runs):
            with _on_overlayfs(rig) as containerd:
                baseline.append(_timed(containerd, reference))
            with _on_casfs(rig, store) as (containerd, node):
                seconds.append(_timed(containerd, reference))
                counts = node.stats()["snapshotter"]
                if counts["unindexed"] != sum(counts.values()):
                    raise RuntimeError(f"the pull should have found no layer in the store, but counted {counts}")
    result.ratio("time against the overlayfs snapshotter", seconds, baseline, at_most=1.1)
