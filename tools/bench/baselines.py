"""What casfs is compared with: a plain runtime on the unpacked image, and containerd's pull."""

import contextlib
import functools
import json
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from tools import servers
from tools.bench.commands import Done, run
from tools.bench.programs import READ_ALL, TORCH, Command
from tools.bench.rig import Rig, note


@contextlib.contextmanager
def runc_command(
    rig: Rig, tag: str, command: Command, root: Path | None = None, read_only: bool = True, volume: Path | None = None
) -> Iterator[list[str]]:
    """Give the words that run a command with plain runc, in an image's unpacked tree or in `root`.

    `volume` is mounted on /mnt.
    """
    bundle = rig.bundle(tag)
    spec = json.loads((bundle / "config.json").read_text())
    spec["process"].update(args=command, terminal=False, rlimits=[])
    for capabilities in spec["process"]["capabilities"].values():
        capabilities.append("CAP_DAC_OVERRIDE")  # containerd and casfs give it; umoci does not
    spec["root"] = {"path": str(root or bundle / "rootfs"), "readonly": read_only}
    if volume:
        spec["mounts"].append({"destination": "/mnt", "source": str(volume), "options": ["bind", "ro"]})
    # As under `casfs run`; setting up a network namespace would only slow the baseline.
    spec["linux"]["namespaces"] = [space for space in spec["linux"]["namespaces"] if space["type"] != "network"]
    with rig.scratch() as scratch:
        (scratch / "config.json").write_text(json.dumps(spec))
        yield ["runc", "--root", str(scratch / "state"), "run", "--bundle", str(scratch), uuid.uuid4().hex]


def under_runc(
    rig: Rig, tag: str, command: Command, root: Path | None = None, read_only: bool = True, volume: Path | None = None
) -> Done:
    with runc_command(rig, tag, command, root, read_only, volume) as words:
        return run(*words)


@functools.cache
def _fill_page_cache(rig: Rig, tag: str, command: Command) -> None:
    under_runc(rig, tag, command)


def warm(rig: Rig, tag: str, command: Command) -> float:
    """Time one warm run. Jobs call this between their casfs runs, so that both sides see the same machine."""
    _fill_page_cache(rig, tag, command)
    return under_runc(rig, tag, command).seconds


def warm_and_writable(rig: Rig, tag: str, command: Command) -> float:
    """Time a warm run under a new writable layer, as a container has. Mounting and unmounting that are not timed."""
    with rig.scratch() as scratch:
        root, upper, work = (scratch / name for name in ("root", "upper", "work"))
        for directory in (root, upper, work):
            directory.mkdir()
        options = f"lowerdir={rig.bundle(tag) / 'rootfs'},upperdir={upper},workdir={work},volatile"
        run("mount", "-t", "overlay", "-o", options, "overlay", root)
        try:
            return under_runc(rig, tag, command, root, read_only=False).seconds
        finally:
            run("umount", root)


class Pull(NamedTuple):
    pull: float
    then_torch: float
    then_read_all: float
    """Like `then_torch`, this includes the pull."""
    traffic: servers.Traffic


def _pull_and_run(rig: Rig) -> Pull:
    reference = rig.pushed("torch")
    with rig.scratch() as scratch, servers.containerd(scratch) as containerd:
        rig.registry_link.take_counts()
        pull = run(*containerd.command("image", "pull", "--plain-http", reference)).seconds
        traffic = rig.registry_link.take_counts()
        start = containerd.command("run", "--rm", "--net-host", reference)
        torch, read_all = (run(*start, uuid.uuid4().hex, *command).seconds for command in (TORCH, READ_ALL))
    note(f"  containerd: pull {pull:.1f} s, then import torch {torch:.1f} s, or read all {read_all:.1f} s")
    return Pull(pull, pull + torch, pull + read_all, traffic)


@functools.cache
def containerd_pulls(rig: Rig) -> list[Pull]:
    """Pull `torch` into empty containerds, once for all the jobs of a run."""
    if not shutil.which("unpigz") or os.environ.get("CONTAINERD_DISABLE_PIGZ"):
        raise RuntimeError("containerd would pull slowly without pigz: install it")
    return [_pull_and_run(rig) for _ in range(rig.baseline_runs)]
