"""A mount of `torch`: how soon it is there, whether it is right, and its speed once the node holds everything."""

from cache_tiers.digest import parse_digest
from cache_tiers.stores.opener import open_store
from indexer.format.metadata import decode_erofs, image_key, load_index
from tools.bench.baselines import under_runc, warm, warm_and_writable
from tools.bench.commands import run
from tools.bench.jobs import job
from tools.bench.node import Node, empty_node
from tools.bench.programs import READ_ALL, READ_SMALL, TORCH
from tools.bench.results import MB, Result
from tools.bench.rig import Rig, note
from tools.bench.stores import APP, index, plain_store, scratch_store
from tools.tree import tree_differences, tree_dump

_MODES = ("kernel", "fuse")


@job("mount", "`casfs mount` of `torch`, on an empty cache")
def mount(rig: Rig, result: Result) -> None:
    for mode in _MODES:
        times = []
        for _ in range(rig.runs):
            with empty_node(rig, plain_store(rig)) as node, node.mounted(APP, "--mode", mode) as (_, seconds):
                times.append(seconds)
        result.figure(f"{mode} mode", times, "s", at_most=0.5)


def _fuse_reads(node: Node) -> int:
    return int(node.stats()["fuse_reads"])


@job("full-cache", "A fresh kernel-mode mount of `torch`, on a node that holds all of it")
def full_cache(rig: Rig, result: Result) -> None:
    # The requests that keep connections open would be counted as the mount's.
    with empty_node(rig, plain_store(rig), "--warm-connections=0") as node:
        result.figure("`casfs warm --all`, before", [node.casfs("warm", APP, "--all").seconds], "s")
        node.traffic()
        reads_before, requests = _fuse_reads(node), 0
        for name, command, limit in (("`import torch`", TORCH, 1.1), ("reading files up to 64 KiB", READ_SMALL, 1.25)):
            warms, overlaid, times = [], [], []
            for _ in range(rig.runs):
                warms.append(warm(rig, "torch", command))
                overlaid.append(warm_and_writable(rig, "torch", command))
                with node.mounted(APP, "--mode", "kernel") as (root, _):
                    node.traffic()  # mounting asks the store where the tag points now
                    times.append(under_runc(rig, "torch", command, root).seconds)
                    requests += node.traffic().requests
            result.ratio(f"{name} under runc against warm", times, warms, at_most=limit)
            result.ratio(f"{name} under runc against warm under a fresh overlay", times, overlaid)
        result.figure("FUSE reads in all those runs", [_fuse_reads(node) - reads_before], at_most=0)
        result.figure("requests to the store once mounted", [requests], at_most=0)
        warms, times = [], []
        for _ in range(rig.runs):
            warms.append(warm(rig, "torch", TORCH))
            times.append(node.start(APP, TORCH).seconds)
        result.ratio("`import torch` by `casfs run`, timed whole, against warm", times, warms)


@job("daemon-memory", "The daemon's memory, while every byte of `torch` is read on an empty cache")
def daemon_memory(rig: Rig, result: Result) -> None:
    # A small tier, so that what it leaves unused cannot hide the rest.
    with empty_node(rig, plain_store(rig), "--memory-size", "32M") as node:
        node.start(APP, TORCH)
        peak = node.start(APP, READ_ALL).daemon_peak
        tier = node.stats()["memory"]["limit"] / MB
    result.figure(f"peak of all its processes, less a memory tier of {tier:.0f} MB", [peak - tier], "MB", at_most=150)


@job("same-tree", "`torch` against `umoci unpack`: content, type, mode, owner, times, links, devices, xattrs")
def same_tree(rig: Rig, result: Result) -> None:
    expected = tree_dump(rig.bundle("torch") / "rootfs")
    for mode in _MODES:
        with empty_node(rig, plain_store(rig), linked=False) as node, node.mounted(APP, "--mode", mode) as (root, _):
            differences = tree_differences(expected, tree_dump(root))
        for line in differences[:10]:
            note(f"  {mode} mode: {line}")
        result.figure(f"differences in {len(expected):,} entries, {mode} mode", [len(differences)], at_most=0)


@job("same-index", "The index of `torch`")
def same_index(rig: Rig, result: Result) -> None:
    with rig.scratch() as scratch, scratch_store(rig) as bucket:
        directory, source = str(scratch / "store"), f"oci:{rig.image('torch')}"
        digest = index(rig, directory, source, APP).summary["digest"]
        in_s3 = index(rig, bucket, source, APP).summary["digest"]
        result.figure("distinct index digests in a directory and in S3", [len({digest, in_s3})], at_most=1)

        store = open_store(directory)
        loaded = load_index(store, parse_digest(digest))
        (scratch / "erofs").write_bytes(decode_erofs(store.get(image_key(loaded.digest, "erofs")), loaded))
        refusals = 0
        try:
            run("fsck.erofs", scratch / "erofs")
        except RuntimeError as error:
            note(str(error))
            refusals = 1
        result.figure("refusals of its metadata image by `fsck.erofs`", [refusals], at_most=0)
