"""One large file, against downloading it first with s5cmd. The store is behind the fast link, unless a job says."""

import mmap
import os
import re
import signal
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from tools import servers
from tools.bench.commands import run
from tools.bench.downloads import STORE, Folder, s5cmd_download, served_folder
from tools.bench.jobs import job
from tools.bench.node import empty_node
from tools.bench.results import MB, Result
from tools.bench.rig import Rig, note
from tools.bench.synthetic import GB, noise, write_folder

Reader = Callable[[Path], None]

_REFERENCE_RATE = 250.0


def _read(path: Path) -> None:
    buffer = bytearray(1 << 20)
    with path.open("rb", buffering=0) as file:
        while file.readinto(buffer):
            pass


def _touch_every_page(path: Path) -> None:
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as pages:
        pages[:: mmap.PAGESIZE]


def _seconds(reader: Reader, path: Path) -> float:
    started = time.perf_counter()
    reader(path)
    return time.perf_counter() - started


def _file(rig: Rig, gigabytes: int = 2) -> Folder:
    name = f"noise-{gigabytes}"
    return served_folder(rig, name, lambda path: write_folder(path, noise(name, gigabytes * GB)))


class _Cold(NamedTuple):
    rate: float
    cpu: float
    """The daemon's core-seconds for a GB."""
    peak: float


def _cold(rig: Rig, folder: Folder, reader: Reader, link: servers.Link, *options: str) -> _Cold:
    with empty_node(rig, STORE, *options, link=link) as node, node.mounted(folder.image) as (root, _):
        before = node.cpu_seconds()
        rate = folder.size / MB / _seconds(reader, root / "data")
        node.settle()
        cold = _Cold(rate, (node.cpu_seconds() - before) / folder.size * GB, node.peak())
    note(f"  casfs {cold.rate:.0f} MB/s, {cold.cpu:.2f} core-s a GB")
    return cold


def _downloaded_first(rig: Rig, folder: Folder, reader: Reader) -> float:
    with rig.scratch() as scratch:
        rate = folder.size / MB / (s5cmd_download(folder, rig.fast_link, scratch) + _seconds(reader, scratch / "data"))
    note(f"  s5cmd {rate:.0f} MB/s")
    return rate


@job("large-file", "A 2 GB incompressible file, on an empty cache")
def large_file(rig: Rig, result: Result) -> None:
    folder = _file(rig)
    for name, reader in (("`read`", _read), ("`mmap`", _touch_every_page)):
        peers, colds = [], []
        for _ in range(rig.runs):
            peers.append(_downloaded_first(rig, folder, reader))
            colds.append(_cold(rig, folder, reader, rig.fast_link))
        label = f"{name} against s5cmd's download and then the same"
        result.ratio(label, [cold.rate for cold in colds], peers, "MB/s", at_least=0.75)
        result.figure(f"{name}: the daemon's CPU for a GB", [cold.cpu for cold in colds], "core-s", at_most=1.7)


@job("large-file-warm", "`casfs warm --all` of that file")
def large_file_warm(rig: Rig, result: Result) -> None:
    folder, peers, rates, disk = _file(rig), [], [], []
    for _ in range(rig.runs):
        peers.append(_downloaded_first(rig, folder, lambda path: None))
        with empty_node(rig, STORE, link=rig.fast_link) as node:
            rates.append(folder.size / MB / node.casfs("warm", folder.image, "--all").seconds)
            os.sync()
            disk.append(int(run("du", "-sxB1", node.directory / "cache").output.split()[0]) / MB)
    result.ratio("speed against `s5cmd cp`", rates, peers, "MB/s", at_least=0.8)
    result.ratio("disk taken against its size", disk, [folder.size / MB], "MB", at_most=1.02)


@job("large-file-slow", "That file behind the reference link")
def large_file_slow(rig: Rig, result: Result) -> None:
    rates = [_cold(rig, _file(rig), _read, rig.reference_link).rate for _ in range(rig.runs)]
    result.ratio("`read` against the link's rate", rates, [_REFERENCE_RATE], "MB/s", at_least=0.95)


def _against_2_gb(rig: Rig, result: Result, folder: Folder, *options: str) -> None:
    usual, colds = [], []
    for _ in range(rig.runs):
        _cold(rig, _file(rig), _read, rig.fast_link)  # The server's files are in the page cache only after this.
        usual.append(_cold(rig, _file(rig), _read, rig.fast_link).rate)
        colds.append(_cold(rig, folder, _read, rig.fast_link, *options))
    result.ratio("`read` against the 2 GB file's", [cold.rate for cold in colds], usual, "MB/s", at_least=0.8)
    result.figure("the daemon's memory peak", [cold.peak for cold in colds], "MB", at_most=400)


@job("past-the-cache", "A file of twice the cache's size")
def past_the_cache(rig: Rig, result: Result) -> None:
    _against_2_gb(rig, result, _file(rig), "--cache-size", "1G")


@job("huge-read", "A 20 GB incompressible file")
def huge_read(rig: Rig, result: Result) -> None:
    folder = _file(rig, 20)
    # Only the image is read, and the disk has a cache to hold beside it. The size is all that is still needed.
    with (folder.path / "data").open("wb") as file:
        file.truncate(20 * GB)
    _against_2_gb(rig, result, folder)


@job("gil", "The daemon's interpreter lock, while the 2 GB file is read")
def gil(rig: Rig, result: Result) -> None:
    """py-spy samples without stopping the daemon, and writes only the samples in which a thread holds the lock."""
    folder, shares, rates, hertz = _file(rig), [], [], 200
    for _ in range(rig.runs):
        with empty_node(rig, STORE, link=rig.fast_link) as node, node.mounted(folder.image) as (root, _):
            spy = ["py-spy", "record", "--gil", "--nonblocking", "--format=raw", "--output=gil.txt", f"--rate={hertz}"]
            spy.append(f"--pid={node.stats()['daemon']['pid']}")
            log = node.directory / "spy/server.log"
            with servers.running(spy, log.parent, log.read_text) as sampler:
                seconds = _seconds(_read, root / "data")
                sampler.send_signal(signal.SIGINT)
                sampler.wait()
            # A sample that failed, because a stack changed under it, was of a thread that held the lock too.
            held = sum(map(int, re.findall(r"(?:Samples|Errors): (\d+)", log.read_text()))) / hertz
        shares.append(100 * held / seconds)
        rates.append(folder.size / MB / held)
    result.figure("share of the time for which it is held", shares, "%")
    result.figure("the rate at which it would always be held", rates, "MB/s")
