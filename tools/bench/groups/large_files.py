"""Model weights and other large files."""

import mmap
import os
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tools.bench.commands import run
from tools.bench.jobs import job
from tools.bench.node import empty_node
from tools.bench.results import MB, Result
from tools.bench.rig import Rig
from tools.bench.stores import index, kept_store, object_sizes
from tools.bench.synthetic import GB, noise, write_folder
from tools.servers import BUCKET, S3

_LINK_RATE = 250.0
_IMAGE = "large"
_WEIGHTS = "model.safetensors"
_LOAD = "import sys, safetensors.numpy as s; print(sum(float(t.sum()) for t in s.load_file(sys.argv[1]).values()))"


def _read(path: Path) -> None:
    buffer = bytearray(1 << 20)
    with path.open("rb", buffering=0) as file:
        while file.readinto(buffer):
            pass


def _touch_every_page(path: Path) -> None:
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as pages:
        pages[:: mmap.PAGESIZE]


def _rate(reader: Callable[[Path], None], path: Path) -> float:
    started = time.perf_counter()
    reader(path)
    return path.stat().st_size / MB / (time.perf_counter() - started)


def _forget_pages(path: Path) -> None:
    with path.open("rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _large_file(rig: Rig) -> tuple[Path, str]:
    folder = rig.prepared("files/large", lambda path: write_folder(path, noise("large", 2 * GB)))
    return folder / "data", kept_store(rig, "large", lambda store: index(rig, store, f"path:{folder}", _IMAGE))


def _discarding_rate(rig: Rig, store: str) -> float:
    """Return what these cores let through the link when nothing is checked, kept or read."""
    client, sizes = S3(rig.store_link.port).client(), object_sizes(rig, store)

    def discard(key: str) -> None:
        body = client.get_object(Bucket=BUCKET, Key=f"{store.rpartition('/')[2]}/{key}")["Body"]
        while body.read(1 << 20):
            pass

    packs = [key for key in sizes if key.startswith("packs/")]
    started = time.perf_counter()
    with ThreadPoolExecutor(5) as pool:
        list(pool.map(discard, packs))
    return sum(sizes[key] for key in packs) / MB / (time.perf_counter() - started)


@job("large-file", "A 2 GB incompressible file, on an empty cache")
def large_file(rig: Rig, result: Result) -> None:
    _, store = _large_file(rig)

    def cold_rate(reader: Callable[[Path], None], linked: bool) -> float:
        with empty_node(rig, store, linked=linked) as node, node.mounted(_IMAGE) as (root, _):
            return _rate(reader, root / "data")

    for name, reader in (("`read()`", _read), ("`mmap`", _touch_every_page)):
        rates = [cold_rate(reader, linked=True) for _ in range(rig.long_runs)]
        result.ratio(f"{name} against the link's rate", rates, [_LINK_RATE], "MB/s", at_least=0.85)
        result.figure(f"{name} with no slow link", [cold_rate(reader, linked=False)], "MB/s")
    rates = [_discarding_rate(rig, store) for _ in range(rig.long_runs)]
    result.ratio("a client that only downloads and discards, against the link's rate", rates, [_LINK_RATE], "MB/s")


@job("large-file-cached", "The same file from the disk tier, against a plain file")
def large_file_cached(rig: Rig, result: Result) -> None:
    plain, store = _large_file(rig)
    with empty_node(rig, store, linked=False) as node:
        node.casfs("warm", _IMAGE, "--all")
        node.settle()
        os.sync()
        with node.mounted(_IMAGE) as (root, _):
            from_disk: dict[Path, list[float]] = {root / "data": [], plain: []}
            from_memory: dict[Path, list[float]] = {path: [] for path in from_disk}
            for path in list(from_disk) * rig.long_runs:
                _forget_pages(path)
                from_disk[path].append(_rate(_read, path))
                from_memory[path].append(_rate(_read, path))
            run("cmp", root / "data", plain)
    for name, rates in (("from the disk", from_disk), ("from the page cache", from_memory)):
        result.ratio(f"`read()` {name}", rates[root / "data"], rates[plain], "MB/s")


def _download_gpt2(folder: Path) -> None:
    import huggingface_hub

    huggingface_hub.hf_hub_download("openai-community/gpt2", _WEIGHTS, local_dir=folder)


@job("weights", "Loading the weights of openai-community/gpt2 (548 MB of safetensors), on an empty node")
def weights(rig: Rig, result: Result) -> None:
    folder = rig.prepared("files/gpt2", _download_gpt2)
    key = f"downloads/{_WEIGHTS}"

    def fill(store: str) -> None:
        index(rig, store, f"path:{folder}", "gpt2")
        rig.minio.client().upload_file(str(folder / _WEIGHTS), BUCKET, key)

    store = kept_store(rig, "gpt2", fill)
    client = S3(rig.store_link.port).client()
    lazy, eager = [], []
    for _ in range(rig.long_runs):
        with rig.scratch() as scratch:
            started = time.perf_counter()
            client.download_file(BUCKET, key, str(scratch / _WEIGHTS))
            expected = run(sys.executable, "-c", _LOAD, scratch / _WEIGHTS).output
            eager.append(time.perf_counter() - started)
        with empty_node(rig, store) as node, node.mounted("gpt2") as (root, mounting):
            loaded = run(sys.executable, "-c", _LOAD, root / _WEIGHTS)
            lazy.append(mounting + loaded.seconds)
        if loaded.output != expected:
            raise RuntimeError(f"the weights sum to {loaded.output.strip()}, not {expected.strip()}")
    result.ratio("mount and load against boto3's parallel download and load", lazy, eager)
