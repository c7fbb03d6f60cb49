"""The processes of a container that shares the host's kernel, as /proc shows them."""

import contextlib
import json
import os
import re
import subprocess
from pathlib import Path
from typing import Protocol

from casfs.checkpoints.sockets import sockets_of
from casfs.containers.runtimes import Runtime
from casfs.containers.tree import Tree


class Running(Protocol):
    """A container of `casfs run`, or of a pod."""

    runtime: Runtime
    name: str
    tree: Tree

    def control(self, *arguments: str) -> "subprocess.CompletedProcess[str]": ...


def container_pids(container: Running) -> list[int]:
    """Return the host's IDs for them."""
    pids: list[int] = json.loads(container.control("ps", "--format=json", container.name).stdout or "null") or []
    return pids


def listening_addresses(container: Running) -> list[tuple[str, int]]:
    pids = container_pids(container)
    names = {name for pid in pids for name, _ in open_files(pid)}
    listening = (found for pid in pids[:1] for found in sockets_of(pid) if found.listening)
    return sorted({found.local for found in listening if f"socket:[{found.inode}]" in names})


def inner_pid(pid: int) -> int:
    """Return the ID that the process has inside its container, which a restore keeps."""
    status = Path(f"/proc/{pid}/status").read_text(errors="replace")
    return int(re.findall(r"^NSpid:.*\s(\d+)$", status, re.MULTILINE)[0])


def open_files(pid: int) -> list[tuple[str, bool]]:
    """Return what each descriptor names inside the container, and whether it is open for writing."""
    files = []
    for link in Path(f"/proc/{pid}/fd").glob("*"):
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            files.append((os.readlink(link), bool(link.lstat().st_mode & 0o200)))
    return files
