"""New namespaces and control groups for a whole node. What runs there reaches no other network, and ends with them."""

import contextlib
import os
import shutil
import subprocess
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil

from tools import servers
from tools.namespace import network_of

# Each hierarchy is mounted again, so that its root is the sandbox's own group.
_START = """
findmnt --raw --noheadings --types cgroup,cgroup2 --output TARGET,FSTYPE,FS-OPTIONS | while read -r at type options; do
  umount --lazy "$at" && mount -t "$type" -o "$options" "$type" "$at" || exit
done
ip link set lo up
touch started
exec "$@"
"""
_REAPER = ("bash", "-c", "sleep infinity & wait")


def containerd2_programs() -> Path:
    """The folder with containerd 2.x and the programs that go with it."""
    if not (link := shutil.which("containerd2")):
        raise FileNotFoundError("containerd2 is not on PATH: tools/test installs it")
    return Path(link).resolve().parent


def _own_groups() -> Iterator[Path]:
    """Where to make a group in each hierarchy."""
    mounts = psutil.disk_partitions(all=True)
    yield from (Path(mount.mountpoint) for mount in mounts if mount.fstype == "cgroup2")
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, group = line.split(":", 2)
        for mount in mounts:
            if mount.fstype == "cgroup" and controllers.split(",")[0] in mount.opts.split(","):
                # In a container, the mount may show only our own part of the hierarchy.
                ours = Path(mount.mountpoint + group)
                yield ours if ours.exists() else Path(mount.mountpoint)


def _make_group(group: Path) -> None:
    group.mkdir()
    for name in ("cpuset.cpus", "cpuset.mems"):  # in version 1, a new set has neither, and takes no process
        if (group / "tasks").exists() and (group / name).exists():
            (group / name).write_text((group.parent / name).read_text())


def _remove_groups(groups: Sequence[Path]) -> None:
    command = ["find", *map(str, groups), "-ignore_readdir_race", "-depth", "-type", "d", "-delete"]

    def gone() -> bool:
        # In version 1, a container that was paused for a save outlives SIGKILL.
        with contextlib.suppress(OSError):  # A runtime may be removing its group.
            for state in (path for group in groups for path in group.rglob("freezer.state")):
                state.write_text("THAWED")
        subprocess.run(command, capture_output=True)
        return not any(group.exists() for group in groups)

    servers.wait_until(gone, "the sandbox's processes to end")


def _joining(groups: Sequence[Path], leaf: str = "") -> list[str]:
    script = 'while [ "$1" != -- ]; do echo $$ >"$1/cgroup.procs" || exit; shift; done; shift; exec "$@"'
    return ["sh", "-c", script, "sh", *(str(group / leaf) for group in groups), "--"]


@dataclass(frozen=True)
class Sandbox:
    pid: int
    """Of its first process, as seen from outside."""
    groups: Sequence[Path]

    def command(self, *words: object) -> list[str]:
        """The same command, to be run inside, with containerd 2.x first on PATH."""
        enter = ["nsenter", f"--target={self.pid}", "--net", "--mount", "--pid", "--cgroup", "--uts", "--ipc"]
        path = f"PATH={containerd2_programs()}:{os.environ['PATH']}"
        return [*_joining(self.groups, "guests"), *enter, "env", path, *map(str, words)]

    def run(self, *words: object, timeout: float = 150) -> str:
        done = subprocess.run(
            self.command(*words), stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=timeout
        )
        if done.returncode:
            raise RuntimeError(f"{' '.join(map(str, words))} failed: {done.stderr}")
        return done.stdout

    def network(self) -> contextlib.AbstractContextManager[None]:
        """Meanwhile, this thread's loopback is the sandbox's. Servers that it starts stay there."""
        return network_of(self.pid)


@contextlib.contextmanager
def sandbox(directory: Path, init: Sequence[object] = _REAPER) -> Iterator[Sandbox]:
    """`init` is the first process. Mounts that are made outside later show inside only under a `shared` folder."""
    name = f"casfs-{uuid.uuid4().hex[:8]}"
    groups = [parent / name for parent in _own_groups()]
    command = [*_joining(groups), "unshare", "--cgroup", *_joining(groups, "init")]
    command += ["unshare", "--net", "--uts", "--ipc", "--mount", "--propagation=slave", "--mount-proc"]
    command += ["--pid", "--fork", "--kill-child", "sh", "-ec", _START, "sh", *map(str, init)]
    try:
        for group in groups:
            for folder in (group, group / "init", group / "guests"):
                _make_group(folder)
        with servers.running(command, directory, (directory / "started").exists) as process:
            yield Sandbox(psutil.Process(process.pid).children()[0].pid, groups)
    finally:
        _remove_groups(groups)


@contextlib.contextmanager
def shared(folder: Path) -> Iterator[Path]:
    """Let a sandbox that starts after this see what a casfs daemon outside it mounts under `folder`."""
    subprocess.run(["mount", "--bind", "--make-shared", folder, folder], check=True)
    try:
        yield folder
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)
