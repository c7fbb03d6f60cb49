"""A model server that maps its weights lazily, from an empty node to its first answer."""

import shlex
import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tools import servers
from tools.bench.answers import PORT, SERVER, first_response, server_store, started_child
from tools.bench.baselines import runc_command
from tools.bench.commands import CASFS
from tools.bench.jobs import job
from tools.bench.node import empty_node
from tools.bench.results import MB, Result
from tools.bench.rig import Rig, note
from tools.bench.stores import copy_store, kept_store

# Until uvicorn is up, a container's first process would ignore the signal that ends a run. `timeout` passes it on.
# With no warm-up, the first request is the first to touch the weights.
_COMMAND = tuple(f"timeout 300 env WARM_UP= TMPDIR=/dev/shm python3 -m uvicorn server:app --port {PORT}".split())
_PROBE = shlex.join(["curl", "--silent", "--output", "/dev/null", "--noproxy", "*", f"http://127.0.0.1:{PORT}/"])
"""Like a health check, this does not touch the weights."""


class _Boot(NamedTuple):
    ready: float
    answered: float
    text: str

    @property
    def request(self) -> float:
        return self.answered - self.ready


def _boot(command: Sequence[str], env: Mapping[str, str]) -> _Boot:
    started = time.perf_counter()
    with started_child(command, env) as child:
        servers.wait_until(
            lambda: child.poll() is not None or servers.accepts(PORT), "the server's port", 120, longest_pause=0.02
        )
        ready, text = time.perf_counter() - started, first_response(child)
        return _Boot(ready, time.perf_counter() - started, text)


def _warm_boot(rig: Rig) -> _Boot:
    with runc_command(rig, SERVER, _COMMAND) as words:
        return _boot(words, {})


def _profile_until_ready(rig: Rig, store: str) -> None:
    copy_store(rig, server_store(rig), store)
    with empty_node(rig, store, linked=False) as node:
        node.casfs("profile", "--ready-cmd", _PROBE, SERVER, "--", *_COMMAND)


@job("first-answer", "An HTTP server with distilgpt2, whose profile ends when it is ready")
def first_answer(rig: Rig, result: Result) -> None:
    store = kept_store(rig, f"{SERVER}-profiled", lambda store: _profile_until_ready(rig, store))
    _warm_boot(rig)
    warms, colds, fetched = [], [], []
    for _ in range(rig.runs):
        warms.append(_warm_boot(rig))
        with empty_node(rig, store) as node:
            colds.append(_boot([*CASFS, "run", SERVER, "--", *_COMMAND], node.env))
            fetched.append(node.traffic().bytes / MB)
        note(f"  casfs answered after {colds[-1].answered:.2f} s, warm after {warms[-1].answered:.2f} s")
    if len(texts := {boot.text for boot in warms + colds}) != 1:
        raise RuntimeError(f"the server gave different answers: {texts}")
    for label, field, limit in (
        ("ready, against warm", "ready", None),
        ("first answer, against warm", "answered", 1.5),
        ("the first request alone, against warm", "request", 1.5),
    ):
        ours, theirs = ([getattr(boot, field) for boot in side] for side in (colds, warms))
        result.ratio(label, ours, theirs, at_most=limit)
    result.figure("fetched", fetched, "MB")
