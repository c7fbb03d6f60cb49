"""Many nodes, each with its own daemon and cache, starting one image together through one Valkey."""

import contextlib
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import redis

from tools import servers
from tools.bench.jobs import job
from tools.bench.node import cold_start, empty_node
from tools.bench.programs import TORCH
from tools.bench.results import MB, Result
from tools.bench.rig import Rig, note
from tools.bench.stores import APP, plain_store, profiled_store

NODES = 12
TIMEOUT = 10
"""Seconds. Valkey shares this machine's cores with every node, so at the default they would rightly pass it over."""
_TITLE = f"{NODES} nodes start `import torch` together through one Valkey (`timeout={TIMEOUT}`)"


class Rush(NamedTuple):
    started: int
    requests: int
    megabytes: float


def _rush(rig: Rig, store: str, kill_at: float | None = None) -> Rush:
    """Start `APP` on every node at once. Valkey is killed when it has taken in `kill_at` megabytes."""
    with contextlib.ExitStack() as stack:
        valkey = stack.enter_context(servers.valkey(stack.enter_context(rig.scratch())))
        admin: Any = stack.enter_context(redis.Redis("127.0.0.1", valkey.port))
        options = ("--shared-cache", f"redis://{valkey.address}?timeout={TIMEOUT}")
        nodes = [stack.enter_context(empty_node(rig, store, *options)) for _ in range(NODES)]
        with ThreadPoolExecutor(NODES) as pool:
            starts = [pool.submit(node.casfs, "run", APP, "--", *TORCH) for node in nodes]
            if kill_at is not None:
                servers.wait_until(lambda: admin.info("stats")["total_net_input_bytes"] > kill_at * MB, "Valkey", 300)
                os.kill(admin.info("server")["process_id"], signal.SIGKILL)
        failures = [failure for start in starts if (failure := start.exception())]
        if failures and kill_at is None:
            raise failures[0]
        for failure in failures:
            note(str(failure))
        for node in nodes:
            node.settle()
        traffic = rig.reference_link.take_counts()
    return Rush(NODES - len(failures), traffic.requests, traffic.bytes / MB)


def _compare(rig: Rig, result: Result, store: str) -> float:
    """Add the rows of a fleet against one node that has no shared cache, and return that node's megabytes."""
    alone = cold_start(rig, store, APP, TORCH)
    fleet = _rush(rig, store)
    result.ratio("bytes from S3, against one node's", [fleet.megabytes], [alone.megabytes], "MB", at_most=1.5)
    result.ratio("requests to S3, against one node's", [fleet.requests], [alone.requests], "")
    return alone.megabytes


@job("fleet", f"{_TITLE}, with a profile")
def fleet(rig: Rig, result: Result) -> None:
    store = profiled_store(rig)
    one_node = _compare(rig, result, store)
    broken = _rush(rig, store, kill_at=one_node / 2)
    result.figure("starts that succeed when Valkey is killed midway", [broken.started], at_least=NODES)
    result.ratio("bytes from S3 then, against one node's", [broken.megabytes], [one_node], "MB")


@job("fleet-no-profile", f"{_TITLE}, without a profile")
def fleet_without_profile(rig: Rig, result: Result) -> None:
    _compare(rig, result, plain_store(rig))
