"""One large file, against downloading it first with s5cmd.

Unless a job says otherwise, it holds 2 GB of bf16 weights, and comes over HTTPS and the fast link.
"""

import mmap
import os
import shutil
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from tools import servers
from tools.bench.commands import Done, busy_seconds, run
from tools.bench.downloads import (
    Folder,
    fill_page_cache,
    indexed_folder,
    s5cmd_download,
    served_folder,
    size_of,
    store_directory,
    tensors_in,
)
from tools.bench.gil import GilMeter
from tools.bench.jobs import job
from tools.bench.links import FAST, StoreLink
from tools.bench.node import Node, empty_node
from tools.bench.results import MB, Result
from tools.bench.rig import Rig, note
from tools.bench.synthetic import GB, noise, write_folder, write_weights

Reader = Callable[[Path], None]

_THEN_THE_SAME = "against s5cmd's download and then the same"


def _read(path: Path) -> None:
    buffer = bytearray(1 << 20)
    with path.open("rb", buffering=0) as file:
        while file.readinto(buffer):
            pass


def _touch_every_page(path: Path) -> None:
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as pages:
        pages[:: mmap.PAGESIZE]


_READERS = {"`read`": _read, "`mmap`": _touch_every_page}


def _timed(reader: Reader, folder: Folder, root: Path) -> Done:
    (name,) = os.listdir(folder.path)
    busy, started = busy_seconds(), time.perf_counter()
    reader(root / name)
    return Done(time.perf_counter() - started, "", busy_seconds() - busy)


def _weights(rig: Rig, gigabytes: int = 2) -> Folder:
    """Each file has a store of its own, whose size is then the file's stored size."""
    tensors = tensors_in(rig, gigabytes)
    name, keep = f"bf16-{tensors}", served_folder if gigabytes == 2 else indexed_folder
    return keep(
        rig,
        name,
        lambda path: write_weights(path / "model.safetensors", name, tensors),
        f"s3://{servers.BUCKET}/{name}",
    )


def _noise(rig: Rig) -> Folder:
    size = int(2 * GB * rig.scale)
    name = f"noise-{size // 10**6}"
    return served_folder(rig, name, lambda path: write_folder(path, noise(name, size)), f"s3://{servers.BUCKET}/{name}")


class _Transfer(NamedTuple):
    rate: float
    cpu: float
    """The whole machine's core-seconds for a GB: the server's, the client's, the reader's and the kernel's."""
    daemon_cpu: float = 0
    peak: float = 0


def _on_node(node: Node, folder: Folder, transfer: Callable[[], Done]) -> _Transfer:
    before = node.cpu_seconds()
    done = node.with_later_work(transfer())
    gigabytes = folder.size / GB
    daemon_cpu = (node.cpu_seconds() - before) / gigabytes
    cold = _Transfer(folder.size / MB / done.seconds, done.cpu / gigabytes, daemon_cpu, node.peak())
    note(f"  casfs {cold.rate:.0f} MB/s, {cold.cpu:.2f} core-s a GB, of which the daemon {daemon_cpu:.2f}")
    return cold


def _cold(rig: Rig, folder: Folder, reader: Reader, link: StoreLink, *options: str) -> _Transfer:
    fill_page_cache(store_directory(rig, folder.store))
    with empty_node(rig, folder.store, *options, link=link) as node, node.mounted(folder.image) as (root, _):
        return _on_node(node, folder, lambda: _timed(reader, folder, root))


def _downloaded_first(rig: Rig, folder: Folder, reader: Reader, link: StoreLink) -> _Transfer:
    with rig.scratch() as scratch:
        download, read = s5cmd_download(folder, link, scratch), _timed(reader, folder, scratch)
    peer = _Transfer(folder.size / MB / (download.seconds + read.seconds), (download.cpu + read.cpu) / folder.size * GB)
    note(f"  s5cmd {peer.rate:.0f} MB/s, {peer.cpu:.2f} core-s a GB")
    return peer


def _rates(transfers: Sequence[_Transfer]) -> list[float]:
    return [transfer.rate for transfer in transfers]


def _add_cpu(result: Result, name: str, ours: Sequence[_Transfer], peers: Sequence[_Transfer]) -> None:
    cpu, peers_cpu = ([transfer.cpu for transfer in side] for side in (ours, peers))
    result.ratio(f"{name}: CPU for a GB, against s5cmd's", cpu, peers_cpu, "core-s")
    result.figure(f"{name}: the daemon's CPU for a GB", [transfer.daemon_cpu for transfer in ours], "core-s")


def _compare_read(rig: Rig, result: Result, folder: Folder, name: str, link: StoreLink, at_least: float) -> None:
    peers, colds = [], []
    for _ in range(rig.runs):
        peers.append(_downloaded_first(rig, folder, _READERS[name], link))
        colds.append(_cold(rig, folder, _READERS[name], link))
    result.ratio(f"{name} {_THEN_THE_SAME}", _rates(colds), _rates(peers), "MB/s", at_least=at_least)
    _add_cpu(result, name, colds, peers)


def _compare_warm(rig: Rig, result: Result, folder: Folder, link: StoreLink, at_least: float) -> None:
    peers, colds, disk = [], [], []
    for _ in range(rig.runs):
        peers.append(_downloaded_first(rig, folder, lambda path: None, link))
        fill_page_cache(store_directory(rig, folder.store))
        with empty_node(rig, folder.store, link=link) as node:
            colds.append(_on_node(node, folder, lambda: node.casfs("warm", folder.image, "--all")))
            disk.append(int(run("du", "-sxB1", node.directory / "cache").output.split()[0]) / MB)
    result.ratio("`warm --all` against s5cmd's download", _rates(colds), _rates(peers), "MB/s", at_least=at_least)
    _add_cpu(result, "`warm --all`", colds, peers)
    result.ratio("disk taken against its size", disk, [folder.size / MB], "MB", at_most=1.02)


@job("large-read", "`read` of 2 GB of bf16 weights, on an empty cache")
def large_read(rig: Rig, result: Result) -> None:
    _compare_read(rig, result, _weights(rig), "`read`", rig.fast_link, 0.8)


@job("large-mmap", "`mmap` of that file")
def large_mmap(rig: Rig, result: Result) -> None:
    _compare_read(rig, result, _weights(rig), "`mmap`", rig.fast_link, 0.8)


@job("large-warm", "`casfs warm --all` of that file")
def large_warm(rig: Rig, result: Result) -> None:
    _compare_warm(rig, result, _weights(rig), rig.fast_link, 0.8)


@job("large-slow", "`read` of that file behind the reference link")
def large_slow(rig: Rig, result: Result) -> None:
    _compare_read(rig, result, _weights(rig), "`read`", rig.reference_link, 1.35)


@job("large-stored", "That file's size in the store")
def large_stored(rig: Rig, result: Result) -> None:
    folder = _weights(rig)
    stored = size_of(store_directory(rig, folder.store))
    result.ratio("stored size against the file's", [stored / MB], [folder.size / MB], "MB", at_most=0.69)


@job("incompressible", "2 GB of random bytes, over plain HTTP")
def incompressible(rig: Rig, result: Result) -> None:
    """The targets are what casfs reached before it had an encoding for weights, which must cost other data nothing."""
    with rig.link(FAST, https=False) as link:
        for name in _READERS:
            _compare_read(rig, result, _noise(rig), name, link, 0.71)
        _compare_warm(rig, result, _noise(rig), link, 0.91)


@job("crawling", "`read` of the 2 GB of weights, when two connections slow to 0.2 MB/s")
def crawling(rig: Rig, result: Result) -> None:
    folder, usual, hindered = _weights(rig), [], []
    for _ in range(rig.runs):
        usual.append(_cold(rig, folder, _read, rig.fast_link))
        with rig.link(FAST, "--crawl=3", "--crawl=12") as link:
            hindered.append(_cold(rig, folder, _read, link))
            if link.log.count("crawls") != 2:
                raise RuntimeError("the file came in too few long replies for two of them to crawl")
    result.ratio("`read` against a link with no such connections", _rates(hindered), _rates(usual), "MB/s")
    result.figure("CPU for a GB", [each.cpu for each in hindered], "core-s")


def _against_2_gb(rig: Rig, result: Result, folder: Folder, *options: str) -> None:
    usual, colds = [], []
    for _ in range(rig.runs):
        usual.append(_cold(rig, _weights(rig), _read, rig.fast_link))
        colds.append(_cold(rig, folder, _read, rig.fast_link, *options))
    result.ratio("`read` against the 2 GB file's", _rates(colds), _rates(usual), "MB/s", at_least=0.8)
    result.figure("CPU for a GB", [cold.cpu for cold in colds], "core-s")
    result.figure("the daemon's memory peak", [cold.peak for cold in colds], "MB", at_most=400)


@job("past-the-cache", "A file of twice the cache's size")
def past_the_cache(rig: Rig, result: Result) -> None:
    _against_2_gb(rig, result, _weights(rig), "--cache-size", f"{int(1024 * rig.scale)}M")


@job("huge-read", "`read` of 20 GB of bf16 weights")
def huge_read(rig: Rig, result: Result) -> None:
    folder = _weights(rig, 20)
    if shutil.disk_usage(rig.directory).free < folder.size + 2 * GB:
        raise RuntimeError(f"{rig.directory} has no room to cache {folder.size / GB:.0f} GB: free some space")
    _against_2_gb(rig, result, folder)


@job("gil", "The daemon's interpreter lock, while the 2 GB of weights are read")
def gil(rig: Rig, result: Result) -> None:
    folder, shares, rates = _weights(rig), [], []
    for _ in range(rig.runs):
        fill_page_cache(store_directory(rig, folder.store))
        with (
            rig.scratch() as scratch,
            empty_node(rig, folder.store, link=rig.fast_link, daemon_env=(meter := GilMeter(scratch)).env) as node,
            node.mounted(folder.image) as (root, _),
        ):
            held, cpu = meter.seconds(), node.cpu_seconds()
            _timed(_read, folder, root)
            node.settle()
            held, cpu = meter.seconds() - held, node.cpu_seconds() - cpu
        shares.append(100 * held / cpu)
        rates.append(folder.size / MB / held)
    result.figure("share of the daemon's CPU time that holds it", shares, "%", at_most=25)
    result.figure("the rate at which it would always be held", rates, "MB/s")
