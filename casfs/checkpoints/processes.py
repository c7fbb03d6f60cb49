"""The processes of a container, as /proc shows them, or as gVisor reports them."""

import contextlib
import json
import os
import re
import signal
import subprocess
from pathlib import Path, PurePosixPath
from typing import NamedTuple, Protocol

from cache_tiers.errors import Error
from casfs.checkpoints.sockets import sockets_of
from casfs.containers.runtimes import Runtime
from casfs.containers.spec import Spec
from casfs.containers.tree import Tree


class Running(Protocol):
    """A container of `casfs run`, or of a pod."""

    runtime: Runtime
    name: str
    bundle: Path
    spec: Spec
    tree: Tree

    def control(self, *arguments: str, env: dict[str, str] | None = None) -> "subprocess.CompletedProcess[str]": ...


class ProcessInfo(NamedTuple):
    """Its ID and its paths are those inside the container."""

    pid: int
    program: str
    env: dict[str, str]
    open_paths: list[str]
    mapped_paths: set[str]

    def __str__(self) -> str:
        return f"process {self.pid} ({PurePosixPath(self.program).name})"

    @property
    def is_python(self) -> bool:
        return self._runs(r"python[\d.]*[a-z]?", r"libpython3")

    @property
    def is_node(self) -> bool:
        return self._runs(r"node(js)?", r"libnode\.so")

    def _runs(self, program: str, library: str) -> bool:
        names = (PurePosixPath(path).name for path in self.mapped_paths)
        return bool(re.fullmatch(program, PurePosixPath(self.program).name)) or any(re.match(library, n) for n in names)


def describe_processes(container: Running) -> list[ProcessInfo]:
    if container.runtime.sandboxed:
        return _in_sandbox(container)
    return [process for pid in container_pids(container) if (process := describe_process(pid))]


def describe_process(pid: int) -> ProcessInfo | None:
    """`pid` is the host's. Return None if the process has ended."""
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        program = os.readlink(f"/proc/{pid}/exe")
        env = parse_variables(os.fsdecode(Path(f"/proc/{pid}/environ").read_bytes()).split("\0"))
        mapped = re.findall(r"^[^/\n]*(/.*)", os.fsdecode(Path(f"/proc/{pid}/maps").read_bytes()), re.MULTILINE)
        return ProcessInfo(inner_pid(pid), program, env, [file.path for file in open_files(pid)], set(mapped))
    return None


def _in_sandbox(container: Running) -> list[ProcessInfo]:
    done = container.control("trace", "procfs", container.name)
    if done.returncode:
        raise Error(f"runsc cannot list the container's processes: {done.stderr.strip()[:300]}")
    return [
        ProcessInfo(
            process["status"]["pid"],
            process.get("exe", ""),
            parse_variables(process.get("env") or []),
            [file.get("path", "") for file in process.get("fdlist") or []],
            {area.get("pathname", "") for area in process.get("maps") or []},
        )
        for process in (json.loads(line) for line in done.stdout.splitlines() if line.startswith("{"))
    ]


def parse_variables(entries: list[str]) -> dict[str, str]:
    return dict(entry.partition("=")[::2] for entry in entries)


def container_pids(container: Running) -> list[int]:
    """Return the host's IDs for them."""
    pids: list[int] = json.loads(container.control("ps", "--format=json", container.name).stdout or "null") or []
    return pids


def listening_addresses(container: Running) -> list[tuple[str, int]]:
    """Return the container's own, and not those of others on its network, such as a sidecar's."""
    pids = container_pids(container)
    names = {file.path for pid in pids for file in open_files(pid)}
    listening = (found for pid in pids[:1] for found in sockets_of(pid) if found.listening)
    return sorted({found.local for found in listening if f"socket:[{found.inode}]" in names})


def inner_pid(pid: int) -> int:
    """Return the ID that the process has inside its container, which a restore keeps."""
    status = Path(f"/proc/{pid}/status").read_text(errors="replace")
    return int(re.findall(r"^NSpid:.*\s(\d+)$", status, re.MULTILINE)[0])


def is_told_to_end(pid: int) -> bool:
    """Whether a signal that stops a container waits for this process, as it does while that is paused."""
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        status = Path(f"/proc/{pid}/status").read_text(errors="replace")
        pending = int(re.findall(r"^ShdPnd:\s(\w+)$", status, re.MULTILINE)[0], 16)
        return any(pending >> (number - 1) & 1 for number in (signal.SIGTERM, signal.SIGINT, signal.SIGQUIT))
    return False


class OpenFile(NamedTuple):
    descriptor: int
    path: str
    """Inside the container, or a text such as `socket:[123]`."""
    writable: bool


def open_files(pid: int) -> list[OpenFile]:
    files = []
    for link in Path(f"/proc/{pid}/fd").glob("*"):
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            files.append(OpenFile(int(link.name), os.readlink(link), bool(link.lstat().st_mode & 0o200)))
    return files
