"""What this node has that a checkpoint depends on."""

import os
import shutil
import subprocess
from collections.abc import Sequence

from cache_tiers.errors import NotFound, Unsupported
from casfs.checkpoints.cards import Card, driver_version
from casfs.containers.runtimes import Runtime
from indexer.format.checkpoints import Machine
from indexer.format.platforms import cpu_flags


def describe_machine(runtime: Runtime, cards: Sequence[Card] = ()) -> Machine:
    """`cards` are the container's own GPUs. The node's others do not matter to it."""
    models, driver = [card.model for card in cards], driver_version() if cards else ""
    return Machine(_versions(runtime), os.uname().machine, sorted(cpu_flags()), models, driver)


def _versions(runtime: Runtime) -> str:
    if runtime.name == "crun":
        raise Unsupported("casfs makes no checkpoints with crun: use --runtime runc or --runtime runsc")
    programs = {runtime.name: runtime.path}
    if not runtime.sandboxed:
        if not (criu := shutil.which("criu")):
            raise NotFound("checkpoints with runc need criu, which is not on PATH: install it, or use --runtime runsc")
        programs["criu"] = criu
    asked = {
        name: subprocess.Popen([path, "--version"], stdout=subprocess.PIPE, text=True, errors="replace")
        for name, path in programs.items()
    }
    answers = {name: process.communicate()[0].partition("\n")[0] for name, process in asked.items()}
    return ", ".join(f"{name} {answer.rpartition(' ')[2]}" for name, answer in answers.items())
