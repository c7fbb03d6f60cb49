"""A store over time: rebuilds, promotion and retention."""

import json
import random
import sys
from pathlib import Path

from tools.bench.commands import CASFS, run
from tools.bench.downloads import size_of
from tools.bench.jobs import job
from tools.bench.node import cold_start, empty_node
from tools.bench.programs import python
from tools.bench.results import MB, Result
from tools.bench.rig import Rig
from tools.bench.stores import copy_store, index, kept_store, plain_store, scratch_store, store_size
from tools.bench.synthetic import add_layer, copy_layout, noise

_REBUILDS = 30
_KEPT = 3
_START = python("import torch; exec(open('/app/main.py').read())")
_DATA_FILES, _DATA_SIZE = 100, 500_000


def _rebuild(rig: Rig, store: str) -> None:
    """Build 0 is profiled, and each later one changes a line. What each added is kept beside the store."""
    copy_store(rig, plain_store(rig), store)
    added = []
    with rig.scratch() as layout:
        copy_layout(rig.directory / "img", layout)
        for build in range(_REBUILDS + 1):
            before = store_size(rig, store)
            source = add_layer(layout, "torch", "top", [("app/main.py", b"print(%d)" % build)])
            index(rig, store, source, f"service:{build}")
            added.append((store_size(rig, store) - before) / MB)
            if not build:
                with empty_node(rig, store, linked=False) as node:
                    node.casfs("profile", "service:0", "--", *_START)
    (rig.directory / "stores/rebuilds.json").write_text(json.dumps(added[1:]))


@job("rebuilds", f"{_REBUILDS} rebuilds of `torch`, with a profile, that each change one small file")
def rebuilds(rig: Rig, result: Result) -> None:
    store = kept_store(rig, "rebuilt", lambda store: _rebuild(rig, store))
    added = json.loads((rig.directory / "stores/rebuilds.json").read_text())
    result.figure("added to the store", added, "MB")
    result.figure("added to the store, at worst", [max(added)], "MB", at_most=4)
    with empty_node(rig, store) as node:
        node.start(f"service:{_REBUILDS - 1}", _START)
        fetched = node.start(f"service:{_REBUILDS}", _START).megabytes
    result.figure("fetched by a node that has run the build before", [fetched], "MB", at_most=4)
    first, last = [], []
    for _ in range(rig.runs):
        first.append(cold_start(rig, store, "service:0", _START).seconds)
        last.append(cold_start(rig, store, f"service:{_REBUILDS}", _START).seconds)
    result.ratio("the last build's cold start against the first's", last, first, at_most=1.1)


@job("promotion", "`casfs copy` of those builds to another store")
def promotion(rig: Rig, result: Result) -> None:
    with scratch_store(rig) as store, scratch_store(rig) as target:
        copy_store(rig, kept_store(rig, "rebuilt", lambda store: _rebuild(rig, store)), store)
        for name, build in ("into an empty store", _REBUILDS - 1), ("the next build", _REBUILDS):
            before = store_size(rig, target)
            done = run(
                *CASFS, "copy", "--store", store, f"service:{build}", target, "service:prod", env=rig.minio_env()
            )
            result.figure(f"{name}: added", [(store_size(rig, target) - before) / MB], "MB")
            result.figure(f"{name}: time", [done.seconds], "s")


def _size(store: Path) -> float:
    return size_of(store) / MB


@job("retention", f"{_REBUILDS} builds that each replace a tenth of a 50 MB folder, of which gc keeps {_KEPT}")
def retention(rig: Rig, result: Result) -> None:
    """Files change at different rates, as packages do, so that every pack ends up partly used."""
    with rig.scratch() as scratch:
        folder, aged, fresh = scratch / "folder", scratch / "aged", scratch / "fresh"
        folder.mkdir()
        chance = random.Random(0)
        for build in range(_REBUILDS + 1):
            weights = [1 / (number % 25 + 1) for number in range(_DATA_FILES)]
            changed = chance.choices(range(_DATA_FILES), weights, k=_DATA_FILES // 10) if build else range(_DATA_FILES)
            for number in changed:
                (folder / str(number)).write_bytes(b"".join(noise(f"{build} {number}", _DATA_SIZE)))
            for store in [aged, fresh] if build > _REBUILDS - _KEPT else [aged]:
                run(*CASFS, "index", "--store", store, f"path:{folder}", f"app:{build}")
        result.ratio("before gc, against a fresh store of those", [_size(aged)], [_size(fresh)], "MB")
        for _ in range(2):
            run(*CASFS, "gc", "--store", aged, "--keep-last", _KEPT, "--match", "*", "--grace", 0)
        run(*CASFS, "verify", "--store", aged)
        result.ratio("after two runs of gc", [_size(aged)], [_size(fresh)], "MB", at_most=1.2)


@job("import", "`import casfs`")
def import_time(rig: Rig, result: Result) -> None:
    script = "import time; began = time.perf_counter(); import casfs; print(time.perf_counter() - began)"
    times = [float(run(sys.executable, "-c", script).output) * 1000 for _ in range(rig.runs)]
    result.figure("time", times, "ms", at_most=50)
