"""Times a container to its first answer, and prepares the model server of examples/text-server."""

import contextlib
import http.client
import os
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from tools.bench.commands import CASFS, run
from tools.bench.node import Node
from tools.bench.rig import Rig
from tools.bench.stores import copy_store, index, kept_store, plain_store

SERVER = "text-server"
_EXAMPLE = Path(__file__).parents[2] / "examples" / SERVER
PORT = 18931
"""The environment is part of a checkpoint, which is kept between runs, so this cannot be any free port."""
SERVER_ENV = (f"--env=UVICORN_PORT={PORT}",)
"""For containerd too."""
_ANSWER_SECONDS = 90

Child = subprocess.Popen[str]


class Answer(NamedTuple):
    seconds: float
    text: str


@contextlib.contextmanager
def started_child(command: Sequence[str], env: Mapping[str, str]) -> Iterator[Child]:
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


def first_line(child: Child) -> str:
    if not (child.stdout and (line := child.stdout.readline())):
        raise _failure(child)
    return line


def first_response(child: Child) -> str:
    """The request is its own probe: under runsc, every connection costs a process in the sandbox."""
    while child.poll() is None:
        server = http.client.HTTPConnection("127.0.0.1", PORT, timeout=_ANSWER_SECONDS)
        with contextlib.closing(server), contextlib.suppress(ConnectionRefusedError):
            server.request("GET", "/?text=The+quickest+way+to+start+a+container+is")
            response = server.getresponse()
            if response.status != http.client.OK:
                raise RuntimeError(f"the server answered {response.status} {response.reason}")
            return response.read().decode()
        time.sleep(0.02)
    raise _failure(child)


def timed_answer(node: Node, listen: Callable[[Child], str], *arguments: str) -> Answer:
    started = time.perf_counter()
    with started_child([*CASFS, "run", *arguments], node.env) as child:
        text = listen(child)
        return Answer(time.perf_counter() - started, text)


def check_same(answers: Sequence[Answer]) -> None:
    if len(texts := {answer.text for answer in answers}) != 1:
        raise RuntimeError(f"the same program gave different answers: {texts}")


def server_image(rig: Rig) -> str:
    base = rig.image("torch")
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    rig.prepared(f"tags/{SERVER}", lambda _: run(_EXAMPLE / "build", base, env={"PATH": path}))
    return rig.image(SERVER)


def server_store(rig: Rig) -> str:
    source = f"oci:{server_image(rig)}"

    def fill(store: str) -> None:
        copy_store(rig, plain_store(rig), store)
        index(rig, store, source, SERVER)

    return kept_store(rig, SERVER, fill)
