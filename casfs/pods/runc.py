"""One container of runc's, which containerd's shim or a trial owns: saving it, and restoring it in place."""

import contextlib
import functools
import json
import os
import signal
import subprocess
from pathlib import Path

from cache_tiers.errors import Error
from casfs.checkpoints import criu
from casfs.checkpoints.layer import apply_layer, save_layer
from casfs.checkpoints.obstacles import explain
from casfs.checkpoints.processes import container_pids
from casfs.checkpoints.restore import LAYER, MEMORY
from casfs.containers.namespaces import confined
from casfs.containers.request import Volume
from casfs.containers.runtimes import find_runtime
from casfs.containers.spec import Spec
from casfs.containers.tree import Tree

SCRATCH = "scratch"
"""The folder of a checkpoint with a layer for each scratch volume, numbered in the order of their paths."""

_SECONDS = 80
"""kubelet gives up on a container's start after two minutes, and a failed restore must leave time to boot."""
# The new pod has its own control groups, with its own limits.
_OPTIONS = ["--manage-cgroups-mode=ignore", "--file-locks"]


def write_spec(bundle: Path, spec: Spec) -> None:
    criu.name_options_file(spec, bundle)
    (staged := bundle / "config.json.new").write_text(json.dumps(spec))
    staged.replace(bundle / "config.json")


def scratch_layers(files: Path, volumes: list[Volume]) -> list[tuple[Path, Path]]:
    """Return each scratch volume's layer among a checkpoint's files, and its folder on the node."""
    ordered = sorted(volumes, key=lambda volume: volume.target)
    return [(files / SCRATCH / str(number), Path(volume.source)) for number, volume in enumerate(ordered)]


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
        self._work = bundle / "criu"

    def command(self, *arguments: str) -> list[str]:
        return [self.runtime.path, *self._flags, *arguments]

    def control(self, *arguments: str, env: dict[str, str] | None = None) -> "subprocess.CompletedProcess[str]":
        return subprocess.run(
            self.command(*arguments),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            env=env,
            pass_fds=self.inherited,
        )

    def save(self, files: Path, upper: Path, scratch: list[Volume]) -> None:
        """The container must be paused, so that its files stay as its memory knows them. It stays paused."""
        (files / MEMORY).mkdir(mode=0o700)
        paths = [f"--image-path={files / MEMORY}", f"--work-path={self._work}"]
        criu.set_options(self.bundle, *criu.DUMP_OPTIONS)
        env = criu.without_plugins(self.bundle)
        done = self.control("checkpoint", "--leave-running", *_OPTIONS, *paths, self.name, env=env)
        if done.returncode:
            raise Error(f"runc could not save the container: {explain(done.stderr, self._work / 'dump.log')}")
        with criu.remapped_links_kept(files / MEMORY, container_pids(self)):
            save_layer(upper, files / LAYER)
            (files / SCRATCH).mkdir()
            for layer, source in scratch_layers(files, scratch):
                confined(source, functools.partial(save_layer, source, layer))

    def restore(self, files: Path, scratch: list[Volume], pid_file: Path, *, trial: bool = False) -> None:
        """The container gets our standard streams. In a trial it gets none, and is left stopped."""
        try:
            apply_layer(files / LAYER, self._root)
            for layer, target in scratch_layers(files, scratch):
                if os.listdir(layer / "changed"):
                    confined(target, functools.partial(apply_layer, layer, target))
        except OSError as error:
            raise Error(f"its files could not be put back: {error.strerror}") from error
        log = self.bundle / "restore.log"
        paths = [f"--image-path={files / MEMORY}", f"--work-path={self._work}", f"--pid-file={pid_file}"]
        command = self.command(f"--log={log}", "restore", "--detach", *_OPTIONS, *paths, f"--bundle={self.bundle}")
        pipe = subprocess.PIPE if trial else None
        criu.set_options(self.bundle, *criu.RESTORE_OPTIONS, *["leave-stopped"] * trial)
        with subprocess.Popen([*command, self.name], stdin=pipe, stdout=pipe, stderr=pipe) as runc:
            try:
                failed = runc.wait(_SECONDS)
            except subprocess.TimeoutExpired:
                _kill_tree(runc.pid)
                raise Error(f"it took over {_SECONDS} s") from None
        if failed:
            raise Error(explain(log.read_text(errors="replace"), self._work / "restore.log"))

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
