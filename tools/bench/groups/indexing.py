"""The indexer: its time and memory, and how little a store grows."""

import itertools
import json
import random
from collections.abc import Iterator

from tools.bench.baselines import containerd_pulls, under_runc
from tools.bench.commands import run
from tools.bench.jobs import job
from tools.bench.node import cold_start
from tools.bench.programs import TORCH, python
from tools.bench.results import MB, Result
from tools.bench.rig import Rig
from tools.bench.stores import (
    APP,
    REBUILT_APP,
    copy_store,
    fill_with_profiled_app,
    index,
    kept_store,
    plain_store,
    scratch_store,
    store_size,
)
from tools.bench.synthetic import GB, add_layer, copy_layout, noise, write_folder

_REBUILDS = 30
_FILES_A_REBUILD = 15
_LIST_BYTECODE = (
    "import sys, torch; print(*(vars(m).get('__cached__') for m in sys.modules.values() if type(m) is type(sys)))"
)


@job("index", "Indexing `torch` from the registry into an empty store, both behind the link")
def first_index(rig: Rig, result: Result) -> None:
    source = f"docker://{rig.pushed('torch')}"
    manifest = json.loads(run("skopeo", "inspect", "--raw", f"oci:{rig.image('torch')}").output)
    layers = [layer["size"] / MB for layer in manifest["layers"]]
    first, again, sizes, fetched = [], [], [], []
    for _ in range(rig.long_runs):
        with scratch_store(rig) as store:
            first.append(index(rig, store, source, APP, linked=True))
            sizes.append(store_size(rig, store) / MB)
            rig.registry_link.take_counts()
            again.append(index(rig, store, source, APP, linked=True))
            fetched.append(rig.registry_link.take_counts().bytes / 1000)
    times = [indexed.seconds for indexed in first]
    if pulls := containerd_pulls(rig):
        result.ratio("time against containerd's pull", times, [pull.pull for pull in pulls], at_most=0.7)
    else:
        result.figure("time", times, "s")
    result.ratio("store against the gzip layers", sizes, [sum(layers)], "MB", at_most=1.05)
    result.figure("memory peak", [indexed.peak for indexed in first], "MB", at_most=500)
    result.figure("the same image again: time", [indexed.seconds for indexed in again], "s", at_most=2)
    result.figure("the same image again: layers read", [indexed.summary["layers_read"] for indexed in again], at_most=0)
    result.figure("the same image again: fetched from the registry", fetched, "kB")


@job("index-rebuild", "Indexing `torch2` into a store that has `torch`")
def rebuild(rig: Rig, result: Result) -> None:
    source = f"docker://{rig.pushed('torch2')}"
    for name, image in (("under the same name", REBUILT_APP), ("under another name", "other")):
        with scratch_store(rig) as store:
            copy_store(rig, plain_store(rig), store)
            before = store_size(rig, store)
            seconds = index(rig, store, source, image, linked=True).seconds
            result.figure(f"{name}: added", [(store_size(rig, store) - before) / MB], "MB", at_most=12)
            result.figure(f"{name}: time", [seconds], "s")


@job("index-edit", "Indexing a 2 GB incompressible file again, after a change to 1% of it")
def edit(rig: Rig, result: Result) -> None:
    size = 2 * GB

    def edited(inserted: int, removed: int, seed: str) -> Iterator[bytes]:
        blocks = noise("edit", size)
        yield from itertools.islice(blocks, 77)
        yield from noise(seed, inserted)
        yield from itertools.islice(blocks, removed, None)

    with rig.scratch() as folder, scratch_store(rig) as store:
        write_folder(folder, noise("edit", size))
        index(rig, store, f"path:{folder}", "file:original")
        for name, inserted, removed in (("overwritten", size // 100, 2), ("inserted", size // 100 + 1, 0)):
            write_folder(folder, edited(inserted, removed, name))
            before = store_size(rig, store)
            index(rig, store, f"path:{folder}", f"file:{name}")
            result.figure(
                f"one stretch {name}: added", [(store_size(rig, store) - before) / size * 100], "%", at_most=3
            )


def _age(rig: Rig, store: str) -> None:
    """Each rebuild's top layer changes some more of the bytecode files that the start reads, and keeps the others."""
    fill_with_profiled_app(rig, store)
    root = rig.bundle("torch") / "rootfs"
    names = sorted(name[1:] for name in under_runc(rig, "torch", python(_LIST_BYTECODE)).output.split())
    names = [name for name in names if (root / name).is_file()]
    random.Random(0).shuffle(names)
    changed = {}
    with rig.scratch() as layout:
        copy_layout(rig.directory / "img", layout)
        for build in range(1, _REBUILDS + 1):
            for _ in range(_FILES_A_REBUILD):
                name = names.pop()
                changed[name] = (root / name).read_bytes() + b"%d" % build  # Python ignores what follows the code
            index(rig, store, add_layer(layout, "torch", str(build), sorted(changed.items())), f"app:{build}")


@job("aged-store", f"`import torch` after {_REBUILDS} rebuilds that each change {_FILES_A_REBUILD} files that it reads")
def aged_store(rig: Rig, result: Result) -> None:
    store = kept_store(rig, "aged", lambda store: _age(rig, store))
    for name, options in (("with the inherited profile", ()), ("with `--no-prefetch`", ("--no-prefetch",))):
        first, last = [], []
        for _ in range(rig.long_runs):
            first.append(cold_start(rig, store, APP, TORCH, *options).seconds)
            last.append(cold_start(rig, store, f"app:{_REBUILDS}", TORCH, *options).seconds)
        result.ratio(f"{name}: cold start against the first build's", last, first, at_most=1.2)
