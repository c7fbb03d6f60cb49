"""From an empty node to a finished command."""

import functools
import json
import time
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

from cache_tiers.stores.opener import open_store
from indexer.format.learned import learned_key
from indexer.format.names import parse_image, resolve
from tools.bench import programs
from tools.bench.baselines import containerd_pulls, runc_command, warm, warm_and_writable
from tools.bench.commands import CASFS, run
from tools.bench.floor import lean_fetch
from tools.bench.jobs import job
from tools.bench.node import Start, cold_start, empty_node
from tools.bench.programs import TORCH, Command
from tools.bench.report import AGAINST_CONTAINERD, AGAINST_WARM
from tools.bench.results import MB, Result
from tools.bench.rig import Rig, note
from tools.bench.stores import (
    APP,
    REBUILT_APP,
    copy_store,
    index,
    kept_store,
    plain_store,
    profiled_store,
)
from tools.servers import BUCKET

_OTHER_PROGRAMS = {"pandas": programs.PANDAS, "scipy": programs.SCIPY, "standard library": programs.STANDARD_LIBRARY}
_CONTAINERS = 20


def _beside_warm(rig: Rig, store: str, image: str, command: Command) -> tuple[list[Start], list[float]]:
    starts, warms = [], []
    for _ in range(rig.runs):
        warms.append(warm(rig, image.partition(":")[2], command))
        starts.append(cold_start(rig, store, image, command))
        note(f"  casfs {starts[-1].seconds:.2f} s, warm {warms[-1]:.2f} s")
    return starts, warms


def _seconds(starts: list[Start]) -> list[float]:
    return [start.seconds for start in starts]


def _add_traffic(
    result: Result, starts: list[Start], requests: int | None = None, megabytes: int | None = None
) -> None:
    result.figure("requests", [start.requests for start in starts], at_most=requests)
    result.figure("fetched", [start.megabytes for start in starts], "MB", at_most=megabytes)


def _add_containerd(rig: Rig, result: Result, starts: list[Start], at_least: float) -> None:
    if rig.baseline_runs:
        pulls = [pull.then_torch for pull in containerd_pulls(rig)]
        result.ratio(AGAINST_CONTAINERD, pulls, _seconds(starts), at_least=at_least)


def _floor(rig: Rig, *, overlapped: bool) -> float:
    """Time the leanest fetch of a start's bytes, and a warm start beside it or after it."""
    with lean_fetch(rig, profiled_store(rig), APP) as fetch, runc_command(rig, "torch", TORCH) as words:
        began = time.perf_counter()
        fetch.metadata()
        ranges = fetch.begin_chunks()
        if not overlapped:
            wait(ranges)
        run(*words)
        for each in ranges:
            each.result()
        return time.perf_counter() - began


@job("profile", "`import torch`, with a profile")
def with_profile(rig: Rig, result: Result) -> None:
    starts, warms, writable, beside, after = [], [], [], [], []
    for _ in range(rig.runs):
        warms.append(warm(rig, "torch", TORCH))
        starts.append(cold_start(rig, profiled_store(rig), APP, TORCH))
        writable.append(warm_and_writable(rig, "torch", TORCH))
        beside.append(_floor(rig, overlapped=True))
        after.append(_floor(rig, overlapped=False))
    result.ratio(AGAINST_WARM, _seconds(starts), warms, at_most=1.25)
    result.ratio("time against warm with a writable layer", _seconds(starts), writable)
    result.ratio("the leanest fetch beside a warm start, against warm", beside, warms)
    result.ratio("the leanest fetch and then a warm start, against warm", after, warms)
    _add_containerd(rig, result, starts, 6)
    _add_traffic(result, starts, requests=30, megabytes=70)


@job("signatures", "What checking signatures adds to `import torch`, with a profile")
def signatures(rig: Rig, result: Result) -> None:
    with rig.scratch() as scratch:
        key = json.loads(run(*CASFS, "key", "create", scratch / "key", "--json").output)
        store = rig.buckets / BUCKET / "signed"
        run("rm", "-rf", store)
        copy_store(rig, profiled_store(rig), str(store))
        run(*CASFS, "sign", "--store", store, env={"CASFS_SIGNING_KEY": key["key"]})
        checked, plain = list[Start](), list[Start]()
        sides = [(checked, str(store), {"CASFS_TRUST": key["public_key"]}), (plain, profiled_store(rig), {})]
        # A difference of 2% is within the noise of a few runs, so there are more, and each side goes first in turn.
        for _ in range(3 * rig.runs):
            for starts, side, settings in sides:
                with empty_node(rig, side, daemon_env=settings) as node:
                    node.env = {**node.env, **settings}
                    starts.append(node.start(APP, TORCH))
            sides.reverse()
        run("rm", "-rf", store)
    result.ratio("time against an unsigned store", _seconds(checked), _seconds(plain), at_most=1.02)
    # The fewest, as the count of a start varies with its hedged and split requests.
    added = min(start.requests for start in checked) - min(start.requests for start in plain)
    result.figure("requests added", [added], at_most=0)


@job("fuse-mode", "`import torch`, with a profile, in FUSE mode as on Linux 6.1")
def fuse_mode(rig: Rig, result: Result) -> None:
    starts, warms = [], []
    for _ in range(rig.runs):
        warms.append(warm(rig, "torch", TORCH))
        with empty_node(rig, profiled_store(rig), kernel_lacks=("erofs", "resend")) as node:
            starts.append(node.start(APP, TORCH))
            if "mode=fuse" not in (node.directory / "server.log").read_text():
                raise RuntimeError("the container did not run in FUSE mode")
    result.ratio(AGAINST_WARM, _seconds(starts), warms, at_most=1.7)
    _add_traffic(result, starts)


@job("no-profile", "`import torch`, with no profile")
def without_profile(rig: Rig, result: Result) -> None:
    starts, warms = _beside_warm(rig, plain_store(rig), APP, TORCH)
    result.ratio(AGAINST_WARM, _seconds(starts), warms, at_most=2.4)
    _add_containerd(rig, result, starts, 2.5)
    _add_traffic(result, starts, requests=120)
    result.figure("daemon's memory peak, memory tier included", [start.daemon_peak for start in starts], "MB")


def _forget(store: str, *, files: bool = True) -> None:
    """Remove the image's profile and what was learned of it, and with `files` what was learned of its libraries."""
    image = resolve(open_store(store), parse_image(APP))
    for pattern in ("learned/**/*" if files else learned_key(image), "lineage/**/*", "**/profile"):
        for path in filter(Path.is_file, list(Path(store).glob(pattern))):
            path.unlink()


@job("learning", "`import torch` on nodes with `--learn`, and no profile recorded")
def learning(rig: Rig, result: Result) -> None:
    store = kept_store(rig, "learning", lambda store: copy_store(rig, plain_store(rig), store))

    def learn() -> Start:
        with empty_node(rig, store, "--learn") as node:
            return node.start(APP, TORCH)

    warms, plain, first, second, merged, borrowing = [], [], [], [], [], []
    for _ in range(rig.runs):
        _forget(store)
        plain.append(cold_start(rig, store, APP, TORCH))
        first.append(learn())
        warms.append(warm(rig, "torch", TORCH))
        if not any(Path(store).glob("learned/*")):
            raise RuntimeError("the first node published nothing for the second")
        second.append(learn())
        run(*CASFS, "profile", APP, "--learned", "--store", store)
        merged.append(learn())
        _forget(store, files=False)
        borrowing.append(cold_start(rig, store, APP, TORCH))
    result.ratio("the first node, against one that does not learn", _seconds(first), _seconds(plain), at_most=1.03)
    result.ratio("the second node against warm", _seconds(second), warms, at_most=1.4)
    result.figure("the second node's requests", [start.requests for start in second])
    result.figure("fetched by the second node", [start.megabytes for start in second], "MB")
    result.ratio("after merging, against warm", _seconds(merged), warms, at_most=1.25)
    result.figure("fetched after merging", [start.megabytes for start in merged], "MB", at_most=70)
    result.ratio("knowing only its large libraries, against knowing nothing", _seconds(borrowing), _seconds(plain))


def _megabytes_read(rig: Rig, store: str, image: str, command: Command) -> float:
    """Return the size, as stored, of the chunks that a command reads: that of its profile."""
    with rig.scratch() as scratch:
        copy_store(rig, store, copy := str(scratch / "store"))
        with empty_node(rig, copy, linked=False) as node:
            return float(json.loads(node.casfs("profile", image, "--json", "--", *command).output)["bytes"] / MB)


@job("first-start", "The first start of all, with nothing recorded or learned")
def first_start(rig: Rig, result: Result) -> None:
    compiler = kept_store(rig, "gcc", lambda store: index(rig, store, f"oci:{rig.image('gcc')}", "app:gcc"))
    for name, store, image, command, limit in (
        ("torch", plain_store(rig), APP, TORCH, 2.4),
        ("scipy", plain_store(rig), APP, programs.SCIPY, 2.4),
        ("g++", compiler, "app:gcc", programs.COMPILE, 2.8),
    ):
        starts, warms = _beside_warm(rig, store, image, command)
        read = [_megabytes_read(rig, store, image, command)]
        result.ratio(f"{name}: time against warm", _seconds(starts), warms, at_most=limit)
        result.ratio(f"{name}: fetched against read", [start.megabytes for start in starts], read, "MB", at_most=3)
        result.figure(f"{name}: requests", [start.requests for start in starts])


@job("inherited", "`import torch` in `torch2`, on the profile inherited from `torch`")
def inherited(rig: Rig, result: Result) -> None:
    starts, warms = _beside_warm(rig, profiled_store(rig), REBUILT_APP, TORCH)
    result.ratio(AGAINST_WARM, _seconds(starts), warms, at_most=1.35)
    _add_traffic(result, starts)


@job("upgrade", "`import torch` in `torch2`, on a node that has run `torch`")
def upgrade(rig: Rig, result: Result) -> None:
    starts = []
    for _ in range(rig.runs):
        with empty_node(rig, profiled_store(rig)) as node:
            node.start(APP, TORCH)
            starts.append(node.start(REBUILT_APP, TORCH))
    result.figure("time", _seconds(starts), "s")
    _add_traffic(result, starts, megabytes=10)


@job("other-programs", "Other programs in `torch`, which its profile does not cover")
def other_programs(rig: Rig, result: Result) -> None:
    for name, command in _OTHER_PROGRAMS.items():
        warms, plain, uncovered = [], [], []
        for _ in range(rig.runs):
            warms.append(warm(rig, "torch", command))
            plain.append(cold_start(rig, plain_store(rig), APP, command))
            uncovered.append(cold_start(rig, profiled_store(rig), APP, command))
        result.ratio(f"{name}: with no profile against warm", _seconds(plain), warms)
        result.figure(f"{name}: requests with no profile", [start.requests for start in plain])
        result.figure(f"{name}: fetched with no profile", [start.megabytes for start in plain], "MB")
        result.ratio(f"{name}: with the profile against none", _seconds(uncovered), _seconds(plain), at_most=1.15)


@job("read-all", "Reading every byte of `torch`")
def read_all(rig: Rig, result: Result) -> None:
    starts = [cold_start(rig, plain_store(rig), APP, programs.READ_ALL) for _ in range(rig.long_runs)]
    if pulls := containerd_pulls(rig):
        baseline = [pull.then_read_all for pull in pulls]
        result.ratio("time against containerd's pull and the same read", _seconds(starts), baseline, at_most=1)
        result.figure("fetched by containerd", [pull.traffic.bytes / MB for pull in pulls], "MB")
    else:
        result.figure("time", _seconds(starts), "s")
    _add_traffic(result, starts)


@job("many-containers", f"{_CONTAINERS} containers of one image at once")
def many_containers(rig: Rig, result: Result) -> None:
    cases = {
        "`import torch`, with a profile": (profiled_store(rig), TORCH),
        "pandas, with no profile": (plain_store(rig), programs.PANDAS),
    }
    for name, (store, command) in cases.items():
        one = cold_start(rig, store, APP, command)
        with empty_node(rig, store) as node, ThreadPoolExecutor(_CONTAINERS) as pool:
            start = functools.partial(node.casfs, "run", APP, "--", *command)
            for future in [pool.submit(start) for _ in range(_CONTAINERS)]:
                future.result()
            many = node.traffic().bytes / MB
        result.ratio(f"{name}: fetched against one", [many], [one.megabytes], "MB", at_most=1.1)
