"""What this node has that a checkpoint depends on."""

import os
import re
import shutil
import subprocess
from pathlib import Path

from cache_tiers.errors import NotFound, Unsupported
from casfs.containers.runtimes import Runtime
from indexer.format.checkpoints import Machine
from indexer.format.platforms import cpu_flags

_NVIDIA = Path("/proc/driver/nvidia")


def describe_machine(runtime: Runtime, with_gpus: bool) -> Machine:
    models, driver = describe_gpus(_NVIDIA) if with_gpus else ([], "")
    return Machine(_versions(runtime), os.uname().machine, sorted(cpu_flags()), models, driver)


def describe_gpus(driver_files: Path) -> tuple[list[str], str]:
    """Return the GPUs' models in bus order, and the driver's version."""
    cards = "".join(path.read_text() for path in sorted(driver_files.glob("gpus/*/information")))
    versions = re.findall(r"\s(\d+\.\d+[.\d]*)\s", "".join(path.read_text() for path in driver_files.glob("version")))
    return re.findall(r"^Model:\s*(.*)", cards, re.MULTILINE), versions[0] if versions else ""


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
