"""One container of runc's, which containerd's shim owns, and which is restored in place."""

import contextlib
import os
import signal
import subprocess
from pathlib import Path

from cache_tiers.errors import Error
from casfs.checkpoints import criu
from casfs.checkpoints.restore import POD_SECONDS, restore_with
from casfs.containers.request import Volume
from casfs.containers.runtimes import find_runtime, run_captured
from casfs.containers.tree import Tree
from casfs.pods.bundle import Bundle
from indexer.format.checkpoints import Checkpoint


class Runc:
    def __init__(self, bundle: Bundle, volumes: list[Volume]) -> None:
        self.runtime = find_runtime("runc")
        self.name, self.bundle, self.spec = bundle.id, bundle.path, bundle.spec
        self.tree = Tree(str(bundle.root), volumes)
        self.inherited: list[int] = []
        """Descriptors that each command keeps open for as long as it runs."""
        self._bundle = bundle

    def command(self, *arguments: str) -> list[str]:
        return [self.runtime.path, *self._bundle.flags, *arguments]

    def control(self, *arguments: str, env: dict[str, str] | None = None) -> "subprocess.CompletedProcess[str]":
        return run_captured(self.command(*arguments), env, self.inherited)

    def restore(self, checkpoint: Checkpoint, files: Path, scratch: list[Volume]) -> None:
        """The container gets our standard streams."""
        log = self.bundle / "restore.log"

        def launch(action: list[str]) -> str | None:
            options = [
                "--detach",
                criu.IGNORE_CGROUPS,
                f"--pid-file={self._bundle.pid_file}",
                f"--bundle={self.bundle}",
            ]
            command = self.command(f"--log={log}", *action, *options, self.name)
            with subprocess.Popen(command) as runc:
                try:
                    return log.read_text(errors="replace") if runc.wait(POD_SECONDS) else None
                except subprocess.TimeoutExpired:
                    _kill_tree(runc.pid)
                    raise Error(f"it took over {POD_SECONDS} s") from None

        restore_with(launch, self, checkpoint, files, self._bundle.root, scratch)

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
