"""From an empty node to a restored container's first answer."""

import contextlib
import shlex
import sys
import time
import traceback
import uuid
from collections.abc import Callable, Sequence
from pathlib import Path

from msgspec.structs import replace

from cache_tiers.stores.opener import open_store
from casfs.checkpoints.restore import mounted_files
from casfs.control.client import Client
from indexer.format.checkpoint_keys import read_keys
from indexer.format.checkpoints import load_record, profile_key, publish_checkpoint, record_key, record_keys
from indexer.gc import marks
from indexer.ingest.encrypt import files_in_store, store_encrypted
from indexer.ingest.pipeline import store_image
from indexer.sources.folder import folder_source
from tools import servers
from tools.bench.answers import (
    PORT,
    SERVER,
    SERVER_ENV,
    Answer,
    Child,
    check_same,
    first_line,
    first_response,
    server_store,
    started_child,
    timed_answer,
)
from tools.bench.commands import run
from tools.bench.jobs import job
from tools.bench.node import empty_node
from tools.bench.programs import python
from tools.bench.results import MB, Result
from tools.bench.rig import Rig, note
from tools.bench.stores import APP, copy_store, kept_store, plain_store

_IMPORTED_TORCH = python(
    "import os, time, torch\n"
    "open('/tmp/ready', 'w').close()\n"
    "while os.path.exists('/run/casfs/checkpointing'): time.sleep(0.01)\n"
    "print(torch.ones(3).sum(), flush=True)"
)
_OPEN_A_RECORD = """
import pathlib, sys, time
from indexer.format.checkpoints import decode_catalog
(catalog,) = pathlib.Path(sys.argv[2]).glob("checkpoints/*/catalog")
record = decode_catalog(catalog.read_bytes(), b"")[0]
began = time.perf_counter()
from indexer.format.checkpoint_keys import read_keys
read_keys(pathlib.Path(sys.argv[1])).decrypt(record)
print(time.perf_counter() - began)
"""
_RUNTIMES = ("runc", "runsc")
_READY_FILE = "--ready-file=/tmp/ready"
_READY_SECONDS = 180
_SHARE_OF_WARM_BOOT = {"runc": 0.45, "runsc": 0.5}


def _restored(rig: Rig, store: str, listen: Callable[[Child], str], *arguments: str) -> tuple[Answer, servers.Traffic]:
    with empty_node(rig, store) as node:
        return timed_answer(node, listen, "--restore", "always", *arguments), node.traffic()


def _add_traffic(result: Result, runtime: str, traffic: Sequence[servers.Traffic]) -> None:
    result.figure(f"{runtime}: requests", [each.requests for each in traffic])
    result.figure(f"{runtime}: fetched", [each.bytes / MB for each in traffic], "MB")


def _make_checkpoint(rig: Rig, store: str, runtime: str, *arguments: str) -> None:
    """Unless an earlier run has."""

    def make(_: Path) -> None:
        with empty_node(rig, store, linked=False) as node:
            node.casfs("checkpoint", "create", "--runtime", runtime, "--timeout", _READY_SECONDS, *arguments)

    rig.prepared(f"stores/{store.rpartition('/')[2]}-{runtime}-checkpoint", make)


def for_each_runtime(result: Result, measure: Callable[[str], None]) -> None:
    """A runtime that fails gets a missed row in place of its own, and costs the other nothing."""
    for runtime in _RUNTIMES:
        try:
            measure(runtime)
        except Exception:
            traceback.print_exc()
            result.figure(f"{runtime}: measurements that ran to the end", [0], at_least=1)


def _torch_store(rig: Rig) -> str:
    return kept_store(rig, "checkpoints", lambda store: copy_store(rig, plain_store(rig), store))


@job("restore", "A process that has imported torch, restored on an empty node")
def restore(rig: Rig, result: Result) -> None:
    store = _torch_store(rig)

    def measure(runtime: str) -> None:
        _make_checkpoint(rig, store, runtime, _READY_FILE, APP, "--", *_IMPORTED_TORCH)
        arguments = ("--runtime", runtime, APP, "--", *_IMPORTED_TORCH)
        # The first boot brings the files to the node, and the second has the kernel cache them as native files.
        for _ in range(2):
            warm_node.casfs("run", "--restore", "never", *arguments)
            warm_node.settle()
        boots, restores, traffic = [], [], []
        for _ in range(rig.runs):
            boots.append(timed_answer(warm_node, first_line, "--restore", "never", *arguments))
            warm_node.settle()
            answer, moved = _restored(rig, store, first_line, *arguments)
            restores.append(answer)
            traffic.append(moved)
            note(f"  {runtime}: restored {answer.seconds:.2f} s, booted warm {boots[-1].seconds:.2f} s")
        check_same(boots + restores)
        restored, booted = ([answer.seconds for answer in answers] for answers in (restores, boots))
        label = f"{runtime}: first answer against a boot on a warm node"
        result.ratio(label, restored, booted, at_most=_SHARE_OF_WARM_BOOT[runtime])
        _add_traffic(result, runtime, traffic)

    with empty_node(rig, store, linked=False) as warm_node:
        for_each_runtime(result, measure)


def _store_in_the_clear(rig: Rig, store: str) -> None:
    """Make the store's checkpoints restore with no chunk to decrypt, which casfs itself has no way to do.

    Their files are indexed as an ordinary image. Stored again beside that, every chunk becomes a reference to it.
    """
    opened, keys = open_store(store), read_keys(rig.checkpoint_key)
    records = [load_record(opened, record_key(*each)) for each in record_keys(opened)]
    with empty_node(rig, store, linked=False) as node, marks.writing(opened) as writer:
        for saved in (keys.decrypt(record) for record in records if record.encrypted):
            with mounted_files(Client(node.directory / "cache"), store, saved) as files:
                (source,) = folder_source(files.path, note).images
                plain = store_image(opened, source, warn=note, similar=[saved.image], writer=writer).digest
            again = store_encrypted(opened, writer, files_in_store(opened, plain), [plain])
            record = keys.encrypt(replace(saved, files=again.digest, key=again.key))
            publish_checkpoint(opened, record, opened.get(profile_key(saved.image, saved.id)))


@job("restore-encryption", "What encryption adds to the restore of a process that has imported torch")
def restore_encryption(rig: Rig, result: Result) -> None:
    store = _torch_store(rig)
    _make_checkpoint(rig, store, "runc", _READY_FILE, APP, "--", *_IMPORTED_TORCH)
    arguments = ("--runtime", "runc", APP, "--", *_IMPORTED_TORCH)
    clear = rig.buckets / servers.BUCKET / "checkpoints-in-the-clear"
    run("rm", "-rf", clear)
    copy_store(rig, store, str(clear))
    _store_in_the_clear(rig, str(clear))
    encrypted, plain, fixed = [], [], []
    for _ in range(rig.runs):
        encrypted.append(_restored(rig, store, first_line, *arguments)[0].seconds)
        fixed.append(float(run(sys.executable, "-c", _OPEN_A_RECORD, rig.checkpoint_key, store).output))
        # The copy in the clear still has an encrypted record, whose cost is therefore taken off.
        plain.append(_restored(rig, str(clear), first_line, *arguments)[0].seconds - fixed[-1])
    run("rm", "-rf", clear)
    result.figure("loading the cipher and decrypting the record", fixed, "s")
    result.ratio("first answer against the same checkpoint in the clear", encrypted, plain, at_most=1.1)


def _pulled_and_booted(rig: Rig) -> Answer:
    reference, name = rig.pushed(SERVER), uuid.uuid4().hex
    with rig.scratch() as scratch, servers.containerd(scratch) as containerd:
        started = time.perf_counter()
        run(*containerd.command("image", "pull", "--plain-http", reference))
        boot = containerd.command("run", "--rm", "--net-host", *SERVER_ENV, reference, name)
        with started_child([str(word) for word in boot], {}) as child:
            try:
                text = first_response(child)
                return Answer(time.perf_counter() - started, text)
            finally:
                with contextlib.suppress(RuntimeError):
                    run(*containerd.command("task", "kill", "--signal", "KILL", name))
                child.wait(30)


def _warm_boots(rig: Rig, store: str, *arguments: str) -> list[Answer]:
    boots = []
    with empty_node(rig, store, linked=False) as node:
        for _ in range(2 + rig.long_runs):
            boots.append(timed_answer(node, first_response, "--restore", "never", *arguments))
            node.settle()
    # The first boot brings the files to the node, and the second has the kernel cache them as native files.
    return boots[2:]


@job("restore-server", "uvicorn with distilgpt2 (353 MB), warmed up, restored on an empty node")
def restore_server(rig: Rig, result: Result) -> None:
    store = server_store(rig)
    pulls = [_pulled_and_booted(rig) for _ in range(rig.baseline_runs)]
    # Another text than the one that is timed. A single word would run other code, which multiplies by a vector.
    ask = shlex.join(["curl", "--fail", "--noproxy", "*", f"http://127.0.0.1:{PORT}/?text=Once+upon+a+time+there+was"])

    def measure(runtime: str) -> None:
        _make_checkpoint(rig, store, runtime, "--ready-cmd", ask, "--first-work", ask, *SERVER_ENV, SERVER)
        arguments = ("--runtime", runtime, *SERVER_ENV, SERVER)
        runs = [_restored(rig, store, first_response, *arguments) for _ in range(rig.long_runs)]
        boots = _warm_boots(rig, store, *arguments)
        check_same(pulls + boots + [answer for answer, _ in runs])
        seconds = [answer.seconds for answer, _ in runs]
        label = f"{runtime}: first answer against a boot on a warm node"
        result.ratio(label, seconds, [boot.seconds for boot in boots], at_most=_SHARE_OF_WARM_BOOT[runtime])
        if pulls:
            label = f"{runtime}: containerd's pull and boot against the first answer"
            result.ratio(label, [pull.seconds for pull in pulls], seconds, at_least=10)
        else:
            result.figure(f"{runtime}: first answer", seconds, "s")
        _add_traffic(result, runtime, [traffic for _, traffic in runs])
        note(f"  {runtime}: restored in {min(seconds):.2f} to {max(seconds):.2f} s")

    for_each_runtime(result, measure)
