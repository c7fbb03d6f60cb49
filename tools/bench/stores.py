"""The stores of the reference images.

Those that are kept between runs are directories, which nodes read from tools/sendstore. Those that a job fills and
drops are in MinIO.
"""

import contextlib
import json
import os
import shutil
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from tools.bench.commands import CASFS, run, run_for_peak
from tools.bench.downloads import size_of
from tools.bench.node import empty_node
from tools.bench.programs import TORCH
from tools.bench.rig import Rig
from tools.servers import BUCKET

APP = "app:torch"
REBUILT_APP = "app:torch2"
_ROOT = f"s3://{BUCKET}/"


class Indexed(NamedTuple):
    seconds: float
    peak: float
    summary: Any


def index(rig: Rig, store: str, source: str, image: str, *, linked: bool = False) -> Indexed:
    env = rig.minio_env(linked=linked) if store.startswith(_ROOT) else {}
    done, peak = run_for_peak(*CASFS, "index", "--store", store, "--json", source, image, env=env)
    return Indexed(done.seconds, peak, json.loads(done.output))


def store_size(rig: Rig, store: str) -> int:
    if not store.startswith(_ROOT):
        return size_of(Path(store))
    prefix = f"{store.removeprefix(_ROOT)}/"
    pages = rig.minio.client().get_paginator("list_objects_v2").paginate(Bucket=BUCKET, Prefix=prefix)
    return sum(item["Size"] for page in pages for item in page.get("Contents", []))


def copy_store(rig: Rig, kept: str, target: str) -> None:
    if not target.startswith(_ROOT):
        shutil.copytree(kept, target, copy_function=os.link)  # An object is only ever replaced whole.
        return
    client = rig.minio.client()
    for path in filter(Path.is_file, Path(kept).rglob("*")):
        key = f"{target.removeprefix(_ROOT)}/{path.relative_to(kept)}"
        client.put_object(Bucket=BUCKET, Key=key, Body=path.read_bytes())


@contextlib.contextmanager
def scratch_store(rig: Rig) -> Iterator[str]:
    store = f"{_ROOT}scratch/{uuid.uuid4().hex}"
    try:
        yield store
    finally:
        # Behind MinIO's back: it keeps what is deleted through S3 in its trash for minutes, and the disk fills.
        shutil.rmtree(rig.directory / "stores/data" / store.removeprefix("s3://"), ignore_errors=True)


def kept_store(rig: Rig, name: str, fill: Callable[[str], object]) -> str:
    """Return a store's directory, after calling `fill` on it unless an earlier run has. --reindex drops these."""
    return str(rig.prepared(f"stores/buckets/{BUCKET}/{name}", lambda path: fill(str(path))))


def allow(store: str | Path, image: str, reference: str) -> None:
    """Let pods pull a kept store's image lazily by this reference, whose port differs from run to run."""
    run(*CASFS, "tag", "--store", store, image, image, "--repository", reference)


def plain_store(rig: Rig) -> str:
    """`APP` with no profile."""
    return kept_store(rig, "plain", lambda store: index(rig, store, f"oci:{rig.image('torch')}", APP))


def fill_with_profiled_app(rig: Rig, store: str) -> None:
    copy_store(rig, plain_store(rig), store)
    with empty_node(rig, store, linked=False) as node:
        node.casfs("profile", APP, "--", *TORCH)


def profiled_store(rig: Rig) -> str:
    """`APP` with a profile of `import torch`, and `REBUILT_APP`, which has inherited it."""

    def fill(store: str) -> None:
        fill_with_profiled_app(rig, store)
        index(rig, store, f"oci:{rig.image('torch2')}", REBUILT_APP)

    return kept_store(rig, "profiled", fill)
