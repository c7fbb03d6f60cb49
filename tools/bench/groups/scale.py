"""Ten times the entries, and ten times the file. Each size is indexed once, into MinIO with no slow link."""

import functools
from pathlib import Path

from tools.bench.commands import run
from tools.bench.jobs import job
from tools.bench.node import empty_node
from tools.bench.results import Result
from tools.bench.rig import Rig
from tools.bench.stores import index, scratch_store
from tools.bench.synthetic import GB, add_layer, small_files, write_sparse_folder

_IMAGE = "scale"


def _compare(rig: Rig, result: Result, tenth: str, whole: str) -> None:
    with scratch_store(rig) as store:
        small = index(rig, store, tenth, _IMAGE)
    with scratch_store(rig) as store:
        large = index(rig, store, whole, _IMAGE)
        result.ratio("indexing time against a tenth of it", [large.seconds], [small.seconds], at_most=10)
        result.figure("indexer's memory peak", [large.peak], "MB", at_most=1000)
        with empty_node(rig, store) as node, node.mounted(_IMAGE) as (root, seconds):
            run("du", "--summarize", root)
            node.settle()
            result.figure("mount on an empty cache", [seconds], "s")
            result.figure("daemon's memory peak, after `du`", [node.peak()], "MB")


def _write_image(count: int, layout: Path) -> None:
    run("umoci", "init", "--layout", layout)
    run("umoci", "new", "--image", f"{layout}:empty")
    add_layer(layout, "empty", "latest", small_files(count))


@job("many-entries", "An image of 400,000 distinct text files, 1.2 kB on average")
def many_entries(rig: Rig, result: Result) -> None:
    tenth, whole = (rig.prepared(f"files/{n}-entries", functools.partial(_write_image, n)) for n in (40_000, 400_000))
    _compare(rig, result, f"oci:{tenth}:latest", f"oci:{whole}:latest")


@job("huge-file", "A sparse 20 GB file with 4 KiB of noise in every 256 KiB, which makes 76,000 distinct chunks")
def huge_file(rig: Rig, result: Result) -> None:
    tenth, whole = (
        rig.prepared(f"files/{size}-gb", functools.partial(write_sparse_folder, size=size * GB)) for size in (2, 20)
    )
    _compare(rig, result, f"path:{tenth}", f"path:{whole}")
