"""From an empty node to a restored container's first answer."""

import contextlib
import http.client
import os
import shlex
import subprocess
import sys
import threading
import time
import traceback
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from tools import servers
from tools.bench.commands import CASFS, run
from tools.bench.jobs import job
from tools.bench.node import Node, empty_node
from tools.bench.programs import python
from tools.bench.results import MB, Result
from tools.bench.rig import Rig, note
from tools.bench.stores import APP, copy_store, index, kept_store, plain_store

_SERVER = "text-server"
_EXAMPLE = Path(__file__).parents[3] / "examples" / _SERVER
_PORT = 18931
"""The environment is part of a checkpoint, which is kept between runs, so this cannot be any free port."""
_SERVER_ENV = (f"--env=PORT={_PORT}", "--env=PYTHONDONTWRITEBYTECODE=1")
"""For containerd too. Bytecode that the boot wrote would be copied back before every restore, and never be read."""
_IMPORTED_TORCH = python(
    "import os, time, torch\n"
    "open('/tmp/ready', 'w').close()\n"
    "while os.path.exists('/run/casfs/checkpointing'): time.sleep(0.01)\n"
    "print(torch.ones(3).sum(), flush=True)"
)
_RUNTIMES = ("runc", "runsc")
_ANSWER_SECONDS = 90
_READY_SECONDS = 180

Child = subprocess.Popen[str]


class Answer(NamedTuple):
    seconds: float
    text: str


@contextlib.contextmanager
def _started(command: Sequence[str], env: Mapping[str, str]) -> Iterator[Child]:
    pipe = subprocess.PIPE
    with subprocess.Popen(
        command, env={**os.environ, **env}, stdin=subprocess.DEVNULL, stdout=pipe, stderr=pipe, text=True
    ) as child:
        limit = threading.Timer(_ANSWER_SECONDS, child.terminate)
        limit.start()
        try:
            yield child
        finally:
            limit.cancel()
            child.terminate()


def _failure(child: Child) -> RuntimeError:
    return RuntimeError(f"{child.args!r} ended with no answer:\n{child.communicate()[1][-3000:]}")


def _first_line(child: Child) -> str:
    if not (child.stdout and (line := child.stdout.readline())):
        raise _failure(child)
    return line


def _first_response(child: Child) -> str:
    """The request is its own probe: under runsc, every connection costs a process in the sandbox."""
    while child.poll() is None:
        server = http.client.HTTPConnection("127.0.0.1", _PORT, timeout=_ANSWER_SECONDS)
        with contextlib.closing(server), contextlib.suppress(ConnectionRefusedError):
            server.request("GET", "/?text=The+quickest+way+to+start+a+container+is")
            response = server.getresponse()
            if response.status != http.client.OK:
                raise RuntimeError(f"the server answered {response.status} {response.reason}")
            return response.read().decode()
        time.sleep(0.02)
    raise _failure(child)


def _answer(node: Node, listen: Callable[[Child], str], *arguments: str) -> Answer:
    started = time.perf_counter()
    with _started([*CASFS, "run", *arguments], node.env) as child:
        text = listen(child)
        return Answer(time.perf_counter() - started, text)


def _restored(rig: Rig, store: str, listen: Callable[[Child], str], *arguments: str) -> tuple[Answer, servers.Traffic]:
    with empty_node(rig, store) as node:
        return _answer(node, listen, "--restore", "always", *arguments), node.traffic()


def _add_traffic(result: Result, runtime: str, traffic: Sequence[servers.Traffic]) -> None:
    result.figure(f"{runtime}: requests", [each.requests for each in traffic])
    result.figure(f"{runtime}: fetched", [each.bytes / MB for each in traffic], "MB")


def _same(answers: Sequence[Answer]) -> None:
    if len(texts := {answer.text for answer in answers}) != 1:
        raise RuntimeError(f"a restored container answered differently from a booted one: {texts}")


def _make_checkpoint(rig: Rig, store: str, runtime: str, *arguments: str) -> None:
    """Unless an earlier run has."""

    def make(_: Path) -> None:
        ready = ("--ready-file", "/tmp/ready", "--timeout", _READY_SECONDS)
        with empty_node(rig, store, linked=False) as node:
            node.casfs("checkpoint", "create", "--runtime", runtime, *ready, *arguments)

    rig.prepared(f"stores/{store.rpartition('/')[2]}-{runtime}", make)


def for_each_runtime(result: Result, measure: Callable[[str], None]) -> None:
    """A runtime that fails gets a missed row in place of its own, and costs the other nothing."""
    for runtime in _RUNTIMES:
        try:
            measure(runtime)
        except Exception:
            traceback.print_exc()
            result.figure(f"{runtime}: measurements that ran to the end", [0], at_least=1)


@job("restore", "A process that has imported torch, restored on an empty node")
def restore(rig: Rig, result: Result) -> None:
    store = kept_store(rig, "checkpoints", lambda store: copy_store(rig, plain_store(rig), store))

    def measure(runtime: str) -> None:
        _make_checkpoint(rig, store, runtime, APP, "--", *_IMPORTED_TORCH)
        arguments = ("--runtime", runtime, APP, "--", *_IMPORTED_TORCH)
        # The first boot brings the files to the node, and the second has the kernel cache them as native files.
        for _ in range(2):
            warm_node.casfs("run", "--restore", "never", *arguments)
            warm_node.settle()
        boots, restores, traffic = [], [], []
        for _ in range(rig.runs):
            boots.append(_answer(warm_node, _first_line, "--restore", "never", *arguments))
            warm_node.settle()
            answer, moved = _restored(rig, store, _first_line, *arguments)
            restores.append(answer)
            traffic.append(moved)
            note(f"  {runtime}: restored {answer.seconds:.2f} s, booted warm {boots[-1].seconds:.2f} s")
        _same(boots + restores)
        restored, booted = ([answer.seconds for answer in answers] for answers in (restores, boots))
        label = f"{runtime}: first answer against a boot on a warm node"
        result.ratio(label, restored, booted, at_most=0.5)
        _add_traffic(result, runtime, traffic)

    with empty_node(rig, store, linked=False) as warm_node:
        for_each_runtime(result, measure)


def server_image(rig: Rig) -> str:
    base = rig.image("torch")
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    rig.prepared(f"tags/{_SERVER}", lambda _: run(_EXAMPLE / "build", base, env={"PATH": path}))
    return rig.image(_SERVER)


def _server_store(rig: Rig) -> str:
    source = f"oci:{server_image(rig)}"

    def fill(store: str) -> None:
        copy_store(rig, plain_store(rig), store)
        index(rig, store, source, _SERVER)

    return kept_store(rig, _SERVER, fill)


def _pulled_and_booted(rig: Rig) -> Answer:
    reference, name = rig.pushed(_SERVER), uuid.uuid4().hex
    with rig.scratch() as scratch, servers.containerd(scratch) as containerd:
        started = time.perf_counter()
        run(*containerd.command("image", "pull", "--plain-http", reference))
        boot = containerd.command("run", "--rm", "--net-host", *_SERVER_ENV, reference, name)
        with _started([str(word) for word in boot], {}) as child:
            try:
                text = _first_response(child)
                return Answer(time.perf_counter() - started, text)
            finally:
                with contextlib.suppress(RuntimeError):
                    run(*containerd.command("task", "kill", "--signal", "KILL", name))
                child.wait(30)


@job("restore-server", "An HTTP server with distilgpt2, restored on an empty node")
def restore_server(rig: Rig, result: Result) -> None:
    store = _server_store(rig)
    pulls = [_pulled_and_booted(rig) for _ in range(rig.baseline_runs)]
    # Another text than the one that is timed.
    ask = shlex.join(["curl", "--fail", "--noproxy", "*", f"http://127.0.0.1:{_PORT}/?text=Hello"])

    def measure(runtime: str) -> None:
        _make_checkpoint(rig, store, runtime, "--first-work", ask, *_SERVER_ENV, _SERVER)
        arguments = ("--runtime", runtime, *_SERVER_ENV, _SERVER)
        runs = [_restored(rig, store, _first_response, *arguments) for _ in range(rig.long_runs)]
        _same(pulls + [answer for answer, _ in runs])
        seconds = [answer.seconds for answer, _ in runs]
        if pulls:
            label = f"{runtime}: containerd's pull and boot against the first answer"
            result.ratio(label, [pull.seconds for pull in pulls], seconds, at_least=10)
        else:
            result.figure(f"{runtime}: first answer", seconds, "s")
        _add_traffic(result, runtime, [traffic for _, traffic in runs])
        note(f"  {runtime}: restored in {min(seconds):.2f} to {max(seconds):.2f} s")

    for_each_runtime(result, measure)
