"""One container under its runtime: its bundle, start, signals, exit status and clean-up."""

import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from cache_tiers.errors import Error, Unsupported
from casfs.containers.images import Images
from casfs.containers.process import check_command, find_identity, plan_process, read_accounts_ahead
from casfs.containers.request import Request, Volume
from casfs.containers.runtimes import Runtime, run_captured
from casfs.containers.spec import Spec, build_spec
from casfs.containers.streams import Streams
from casfs.containers.tree import Tree

NOTICES = "/run/casfs"
CHECKPOINTING = "checkpointing"
RESTORED = "restored"
"""The file in `NOTICES` before a container is saved, and the one after it is restored."""

_ENDING = (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM)
_FORWARDED = (*_ENDING, signal.SIGUSR1, signal.SIGUSR2, signal.SIGWINCH)


class Container:
    """A context manager: nothing of the container outlives the block. `notice` marks one that is saved or restored."""

    def __init__(self, runtime: Runtime, images: Images, request: Request, notice: str | None = None) -> None:
        self.runtime = runtime
        self.images = images
        self.root = root = images.root
        self.process = plan_process(root.config, request)
        self.name = f"casfs-{os.urandom(6).hex()}"
        self.bundle = Path(root.directory, self.name)
        self.tree = Tree(str(root.path), [*request.volumes, *images.binds])
        self.interrupted: int | None = None
        """The last signal that asked the container to end."""
        self.exits = contextlib.ExitStack()
        self.notices = self.bundle / "notices"
        self.spec: Spec = {}
        """What the runtime was given, once the container is launched."""
        self.edit_spec: Callable[[Spec], None] = lambda spec: None
        self.launch_flags: list[str] = []
        """More of the runtime's global flags, for the command that starts the container."""
        self._request = request
        self._notice = notice
        self._state = self.bundle / "state"
        self._pid_file = self.bundle / "pid"
        self._log = self.bundle / "runtime.json"
        self._panic_log = self.bundle / "panic.log"
        self._child: subprocess.Popen[bytes] | None = None
        self._status: int | None = None
        self._resize: Callable[[], None] = lambda: None
        self._prefix = [runtime.path, f"--root={self._state}", *runtime.flags(checkpointed=notice is not None)]
        if runtime.sandboxed and "NET_RAW" in request.confinement.capabilities:
            self._prefix.append("--net-raw")  # Otherwise runsc takes the capability away.
        if request.gpus and runtime.sandboxed:
            if "version 0.0~" in self.control("--version").stdout:
                raise Unsupported("Debian's runsc cannot do --gpus: use --runtime runc, or a release of gVisor's own")
            self._prefix.append("--nvproxy")

    def __enter__(self) -> "Container":
        self.bundle.mkdir(mode=0o700)
        # If this process dies, the daemon deletes the container before it removes any of its mounts.
        for mount in self.images.mounts:
            mount.on_abandon(self.command("delete", "--force", self.name))
        return self

    def __exit__(self, *exception: object) -> None:
        with self.exits:
            self.destroy()

    def command(self, *arguments: str) -> list[str]:
        return [*self._prefix, *arguments]

    def control(self, *arguments: str, env: dict[str, str] | None = None) -> "subprocess.CompletedProcess[str]":
        return run_captured(self.command(*arguments), env)

    def boot(self, terminal: bool = False, stdin: int | None = 0, stdout: int = 1) -> None:
        """With no `stdin`, the container's stays open and silent."""
        read_accounts_ahead(self.tree)
        check_command(self.process, self.tree)
        if terminal and self.runtime.sandboxed:
            from casfs.containers.terminal import Console

            console = Console()
            self._resize = console.resize
            address = self.exits.enter_context(console.listening_in(self.bundle))
            self._launch(["run", f"--console-socket={address}"], terminal, (0, 1, 2))
        # gVisor reads and writes a plain file from its start, over whatever is already in a log.
        elif stdin is None or (self.runtime.sandboxed and any(map(os.path.isfile, (stdin, stdout, 2)))):
            self.launch_piped(["run"]).connect(stdin, stdout, 2)
        else:
            self._launch(["run"], terminal, (stdin, stdout, 2))

    def launch_piped(self, action: list[str]) -> Streams:
        streams = self.exits.enter_context(contextlib.closing(Streams()))
        self._launch(action, False, streams.theirs)
        streams.handed_over()
        return streams

    def _launch(self, action: list[str], terminal: bool, streams: Sequence[int]) -> None:
        with _ended_by_interrupt():
            identity = find_identity(self.process.user, self.tree)
        volumes = self._volumes()
        _check_mount_points(volumes, self.images)
        root, confinement = str(self.root.path), self._request.confinement
        spec = build_spec(self.runtime, self.name, root, self.process, identity, confinement, volumes, terminal)
        if self._request.gpus:
            from casfs.containers.gpus import add_gpus

            add_gpus(spec, self._request.gpus)
        if self._notice:
            environ = self.notices / "environ"
            environ.touch(0o400)
            environ.write_bytes(os.fsencode("".join(f"{entry}\0" for entry in spec["process"]["env"])))
            os.chown(environ, identity.uid, -1)
        self.edit_spec(spec)
        self.spec = spec
        (self.bundle / "config.json").write_text(json.dumps(spec))
        logs = [f"--log={self._log}", "--log-format=json", *[f"--panic-log={self._panic_log}"] * self.runtime.sandboxed]
        command = self.command(
            *logs, *self.launch_flags, *action, f"--bundle={self.bundle}", f"--pid-file={self._pid_file}", self.name
        )
        self.exits.enter_context(self._forwarding_signals())
        # In a session of its own, the runtime gets no second copy of a signal that the terminal sends to us.
        self._child = subprocess.Popen(
            command,
            stdin=streams[0],
            stdout=streams[1],
            stderr=streams[2],
            cwd=self.bundle,
            start_new_session=True,
            umask=0o022,  # The runtime makes mount points and the working directory, which any user must get through.
        )

    @property
    def pid(self) -> int | None:
        """The container's first process, or its sandbox, once the runtime has made it."""
        try:
            return int(self._pid_file.read_text())
        except (OSError, ValueError):
            return None

    def wait(self, timeout: float | None = None) -> int | None:
        """Return the exit status as a shell gives it, or None if the container still runs after `timeout`."""
        assert self._child is not None
        try:
            status = self._child.wait(timeout)
        except subprocess.TimeoutExpired:
            return None
        return self._status or (status if status >= 0 else 128 - status)

    def finish(self) -> int:
        status = self.wait()
        assert status is not None
        if status and not self.interrupted:
            if self.pid is None:
                raise Error(f"{self.runtime.name} could not start the container: see its message above")
            if self.runtime.sandboxed and (failure := self.runtime_failure()):
                raise Error(failure)
        return status

    def runtime_failure(self) -> str | None:
        """Return the runtime's own words if it has failed. Its exit status is then not the program's."""
        panic, log = (
            path.read_text(errors="replace") if path.exists() else "" for path in (self._panic_log, self._log)
        )
        messages = re.findall(r"^(?:panic|fatal error): .*", panic, re.MULTILINE)
        for line in log.splitlines():
            with contextlib.suppress(ValueError):
                if (entry := json.loads(line)).get("level") in ("error", "fatal"):
                    messages.append(entry["msg"])
        return f"{self.runtime.name} itself failed: {' '.join(messages[0].split())[:300]}" if messages else None

    def destroy(self) -> None:
        if self._child is None:
            return
        if self._child.poll() is None:
            if self.pid is not None:
                self.control("kill", self.name, "KILL")
            if self.pid is None or self.wait(5) is None:
                self._child.kill()
                self._child.wait()
        # A runtime that saw its container end has already cleared up, and a sandbox ends with the runsc that made it.
        if not self.runtime.sandboxed and (self._state / self.name).exists():
            self.control("delete", "--force", self.name)

    def _volumes(self) -> list[Volume]:
        volumes = []
        for path in ("/etc/hosts", "/etc/resolv.conf"):
            if os.path.isfile(path):
                copy = shutil.copyfile(path, self.bundle / os.path.basename(path))
                copy.chmod(0o644)
                volumes.append(Volume(str(copy), path, read_only=False))
        if self._notice:
            notices = self.notices
            notices.mkdir()
            notices.chmod(0o755)
            (notices / self._notice).write_text(f"{os.urandom(16).hex()}\n")
            (notices / self._notice).chmod(0o644)
            volumes.append(Volume(str(notices), NOTICES, read_only=True))
            # Unless /tmp is a mount, gVisor covers it with a tmpfs, in which the host could see no ready file.
            if self.runtime.sandboxed and (tmp := self.tree.find("/tmp")):
                volumes.append(Volume(tmp, "/tmp", read_only=False))
        volumes += [*self._request.volumes, *self.images.binds]
        return list({volume.target: volume for volume in volumes}.values())

    @contextlib.contextmanager
    def _forwarding_signals(self) -> Iterator[None]:
        # A signal that we were started to ignore, as under nohup, stays ignored.
        numbers = [number for number in _FORWARDED if signal.getsignal(number) != signal.SIG_IGN]
        previous = {number: signal.signal(number, self._forward) for number in numbers}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)

    def _forward(self, number: int, frame: object) -> None:
        if self._child is None:
            if number in _ENDING:
                raise SystemExit(128 + number)
        elif number == signal.SIGWINCH:
            if self.runtime.sandboxed:
                self._resize()
            else:
                self._child.send_signal(number)
        elif self._child.returncode is None:
            if number in _ENDING:
                self.interrupted = number
            if not self._deliver(number) and number in _ENDING:
                self._status = 128 + number
                self._child.kill()

    def _deliver(self, number: int) -> bool:
        """Return False if the container has not started yet."""
        deadline = time.monotonic() + 1
        while (pid := self.pid) is None or (
            self.runtime.sandboxed and self.control("kill", self.name, str(number)).returncode
        ):
            if time.monotonic() > deadline:
                return False
            time.sleep(0.01)
        if not self.runtime.sandboxed:
            with contextlib.suppress(ProcessLookupError, FileNotFoundError):
                if number in _ENDING and not _expects(pid, number):
                    # The kernel drops a signal that PID 1 has no handler for, where any other process would end.
                    self._status = 128 + number
                    number = signal.SIGKILL
                os.kill(pid, number)
        return True


@contextlib.contextmanager
def _ended_by_interrupt() -> Iterator[None]:
    """Only a fatal signal ends a read that waits for the store. The daemon then clears the mounts away."""
    if signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)


def _check_mount_points(volumes: list[Volume], images: Images) -> None:
    """The runtime makes a mount point that is missing, but cannot in a read-only image."""
    targets = {volume.target for volume in volumes}
    for outer, mount in images.volumes.items():
        for path in map(Path, sorted(targets)):
            inside = next((str(parent) for parent in path.parents if str(parent) in targets), None) == outer.target
            if inside and not os.path.lexists(mount.path / path.relative_to(outer.target)):
                raise Error(
                    f"nothing can be mounted on {path}, as the read-only image {outer.image} on {outer.target} "
                    "has no such path: move one of the two"
                )


def _expects(pid: int, number: int) -> bool:
    """Whether the process catches, ignores, blocks or is waiting for the signal."""
    lines = Path(f"/proc/{pid}/status").read_text(errors="replace").splitlines()
    masks = [int(line.split()[1], 16) for line in lines if line.startswith(("SigCgt:", "SigIgn:", "SigBlk:"))]
    # An init such as tini sits in sigtimedwait, which unblocks the signals that it waits for.
    return any(mask >> (number - 1) & 1 for mask in masks) or "sigtimedwait" in Path(f"/proc/{pid}/wchan").read_text()
