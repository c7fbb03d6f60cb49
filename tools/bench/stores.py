"""Stores in the benchmark's MinIO: those that are kept between runs, and those that a job fills and drops."""

import contextlib
import json
import shutil
import uuid
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from tools.bench.commands import CASFS, run_for_peak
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
    env = rig.store_env(linked=linked)
    done, peak = run_for_peak(*CASFS, "index", "--store", store, "--json", source, image, env=env)
    return Indexed(done.seconds, peak, json.loads(done.output))


def object_sizes(rig: Rig, store: str) -> dict[str, int]:
    prefix = f"{store.removeprefix(_ROOT)}/"
    pages = rig.minio.client().get_paginator("list_objects_v2").paginate(Bucket=BUCKET, Prefix=prefix)
    return {item["Key"].removeprefix(prefix): item["Size"] for page in pages for item in page.get("Contents", [])}


def store_size(rig: Rig, store: str) -> int:
    return sum(object_sizes(rig, store).values())


def copy_store(rig: Rig, source: str, target: str) -> None:
    client = rig.minio.client()
    for key in object_sizes(rig, source):
        origin = f"{source.removeprefix('s3://')}/{key}"
        client.copy_object(Bucket=BUCKET, Key=f"{target.removeprefix(_ROOT)}/{key}", CopySource=origin)


def _drop(rig: Rig, store: str) -> None:
    # Behind MinIO's back: it keeps what is deleted through S3 in its trash for minutes, and the disk fills.
    shutil.rmtree(rig.directory / "stores/data" / store.removeprefix("s3://"), ignore_errors=True)


@contextlib.contextmanager
def scratch_store(rig: Rig) -> Iterator[str]:
    store = f"{_ROOT}scratch/{uuid.uuid4().hex}"
    try:
        yield store
    finally:
        _drop(rig, store)


def kept_store(rig: Rig, name: str, fill: Callable[[str], object]) -> str:
    """Return a store's URL, after calling `fill` on it unless an earlier run has. --reindex drops these."""
    store = _ROOT + name

    def refill(_: object) -> None:
        _drop(rig, store)
        fill(store)

    rig.prepared(f"stores/{name}", refill)
    return store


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
