"""A model's download on links from slow to fast: what it costs a small read beside it, and the daemon in memory."""

import contextlib
import functools
import statistics
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tools.bench.downloads import STORE, fill_page_cache, served_folder, sharded_model, store_directory
from tools.bench.jobs import job
from tools.bench.links import RATES, REFERENCE, StoreLink
from tools.bench.node import Node, empty_node
from tools.bench.results import MB, Result
from tools.bench.rig import Rig, note
from tools.bench.synthetic import noise, write_folder

_SMALL_FILE = 20_000
_ALONE, _BESIDE = 3, 4
_WATCH_SECONDS = 30
"""How much of a slow download is watched."""
_GIVE_UP_SECONDS = 20
"""A small read that takes longer is recorded as taking this long."""


def _small_images(rig: Rig) -> list[str]:
    """Each small file is an image of its own, so that reading one cannot prefetch another."""
    names = [f"small-{number}" for number in range(_ALONE + _BESIDE)]
    return [
        served_folder(rig, name, functools.partial(write_folder, blocks=noise(name, _SMALL_FILE))).image
        for name in names
    ]


def _mount(node: Node, image: str) -> Path:
    (target := node.directory / image).mkdir()
    node.casfs("mount", image, target)
    return target


def _one_round(rig: Rig, link: StoreLink, rate: int) -> tuple[float, float]:
    """Return the longest extra wait of a small read, and the daemon's peak memory."""
    model, small_images = sharded_model(rig), _small_images(rig)
    fill_page_cache(store_directory(rig))
    # Even with the weights compressed, the download lasts this long.
    watched = min(model.size / MB * 0.65 / rate, _WATCH_SECONDS)
    # A reader that waits for the daemon may not die before the daemon does, so the readers are collected last.
    with contextlib.ExitStack() as readers, empty_node(rig, STORE, link=link) as node:

        def cat(*paths: Path) -> subprocess.Popen[bytes]:
            reader = readers.enter_context(subprocess.Popen(["cat", *paths], stdout=subprocess.DEVNULL))
            readers.callback(reader.kill)
            return reader

        def small_read(root: Path, delay: float = 0) -> float:
            time.sleep(delay)
            started = time.perf_counter()
            with contextlib.suppress(subprocess.TimeoutExpired):
                if cat(root / "data").wait(_GIVE_UP_SECONDS):
                    raise RuntimeError("a small file could not be read")
            return time.perf_counter() - started

        small = [_mount(node, image) for image in small_images]
        shards = sorted(_mount(node, model.image).iterdir())
        node.traffic()
        alone = statistics.median(small_read(root) for root in small[:_ALONE])
        if node.traffic().requests < _ALONE:
            raise RuntimeError("the small files were fetched before they were read, so their wait shows nothing")
        download = cat(*shards)
        with ThreadPoolExecutor(_BESIDE) as pool:
            moments = [watched * turn / _BESIDE for turn in range(1, _BESIDE + 1)]
            beside = list(pool.map(small_read, small[_ALONE:], moments))
        if download.wait() if rate >= REFERENCE else download.poll():
            raise RuntimeError("the model could not be read")
        peak, fetched = node.peak(), link.take_counts().bytes / MB
        download.kill()
    waits = ", ".join(f"{seconds:.2f}" for seconds in beside)
    note(f"  alone {alone:.2f} s; beside the model {waits} s; {fetched:.0f} MB fetched; peak {peak:.0f} MB")
    return max(beside) - alone, peak


def _register(rate: int) -> None:
    @job(f"link-{rate}", f"Small reads while 2 GB of bf16 shards are read, over HTTPS at {rate:,} MB/s")
    def measure(rig: Rig, result: Result) -> None:
        with rig.link(rate) as link:
            waits, peaks = zip(*(_one_round(rig, link, rate) for _ in range(rig.runs)), strict=True)
        result.figure("a small read's longest extra wait", waits, "s", at_most=1)
        result.figure("the daemon's memory peak", peaks, "MB", at_most=400)


for _rate in RATES:
    _register(_rate)
