"""One container of runc's, which containerd's shim or a trial owns, and which is restored in place."""

import contextlib
import json
import os
import signal
import subprocess
from pathlib import Path

from cache_tiers.errors import Error
from casfs.checkpoints import criu
from casfs.checkpoints.restore import restore_with
from casfs.containers.request import Volume
from casfs.containers.runtimes import find_runtime, run_captured
from casfs.containers.spec import Spec
from casfs.containers.tree import Tree

_SECONDS = 80
"""kubelet gives up on a container's start after two minutes, and a failed restore must leave time to boot."""


def write_spec(bundle: Path, spec: Spec) -> None:
    criu.name_options_file(spec, bundle)
    (staged := bundle / "config.json.new").write_text(json.dumps(spec))
    staged.replace(bundle / "config.json")


class Runc:
    def __init__(self, flags: list[str], name: str, bundle: Path, root: Path, volumes: list[Volume]) -> None:
        self.runtime = find_runtime("runc")
        self.name = name
        self.bundle = bundle
        self.tree = Tree(str(root), volumes)
        self.inherited: list[int] = []
        """Descriptors that each command keeps open for as long as it runs."""
        self._root = root
        self._flags = flags

    def command(self, *arguments: str) -> list[str]:
        return [self.runtime.path, *self._flags, *arguments]

    def control(self, *arguments: str, env: dict[str, str] | None = None) -> "subprocess.CompletedProcess[str]":
        return run_captured(self.command(*arguments), env, self.inherited)

    def restore(self, files: Path, scratch: list[Volume], pid_file: Path, *, trial: bool = False) -> None:
        """The container gets our standard streams. In a trial it gets none, and is left stopped."""
        log, pipe = self.bundle / "restore.log", subprocess.PIPE if trial else None

        def launch(action: list[str]) -> str | None:
            options = ["--detach", criu.IGNORE_CGROUPS, f"--pid-file={pid_file}", f"--bundle={self.bundle}"]
            command = self.command(f"--log={log}", *action, *options, self.name)
            with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe) as runc:
                try:
                    return log.read_text(errors="replace") if runc.wait(_SECONDS) else None
                except subprocess.TimeoutExpired:
                    _kill_tree(runc.pid)
                    raise Error(f"it took over {_SECONDS} s") from None

        restore_with(launch, self, files, self._root, scratch, stopped=trial)

    def delete(self) -> None:
        self.control("delete", "--force", self.name)


def _kill_tree(pid: int) -> None:
    with contextlib.suppress(OSError):
        children = [
            child for path in Path(f"/proc/{pid}/task").glob("*/children") for child in path.read_text().split()
        ]
        for child in children:
            _kill_tree(int(child))
        os.kill(pid, signal.SIGKILL)
