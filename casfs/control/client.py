"""Talks to the daemon of a cache directory. Kept light: every command that starts a container imports it."""

import contextlib
import fcntl
import json
import os
import socket
import sys
import time
from collections.abc import Awaitable, Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, Concatenate, TypeVar, Unpack, cast

from cache_tiers.errors import Error, NotFound, Unavailable
from casfs import settings
from casfs.cache_layout import CacheLayout
from casfs.control import protocol
from casfs.control.operations import Mounted, MountOptions, Operations, P, Progress
from indexer.format import keys

R = TypeVar("R")

OTHER_NAMESPACE = "the daemon is in another mount namespace: run `casfs shutdown`, or give another --cache-dir"
_START_SECONDS = 60
_RESTART_SECONDS = 20
_ATTEMPTS = 20
_started_daemons: list[object] = []
"""A daemon outlives the program that starts it. Dropping its `Popen` would give that program a ResourceWarning."""


class NoDaemon(NotFound):
    pass


class Client:
    """With `start`, a call starts the daemon when none runs; without, it raises `NoDaemon`.

    With `timeout`, a call raises `TimeoutError` when the daemon is silent for that many seconds.
    """

    def __init__(self, cache_dir: Path, start: bool = True, timeout: float | None = None) -> None:
        self.layout = CacheLayout(Path(cache_dir))
        self._start = start
        self._timeout = timeout

    def ask(self, op: Callable[Concatenate[Operations, P], Awaitable[R]], /, *_: P.args, **args: P.kwargs) -> R:
        """The typed form of `call`, for a method of `Operations`."""
        progress = cast(Progress | None, args.pop("progress", None))
        return cast(R, self.call(op.__name__, progress, **args))

    def call(self, op: str, progress: Progress | None = None, /, **args: Any) -> Any:
        """Operations can be repeated safely, so one that a restart of the serving process cuts off is sent again."""
        for _ in range(_ATTEMPTS):
            with self._connect() as connection, contextlib.suppress(ConnectionError, EOFError):
                connection.settimeout(self._timeout)
                connection.sendall(protocol.request(op, args))
                with connection.makefile("rb") as replies:
                    while "progress" in (reply := _receive(replies)):
                        if progress:
                            progress(*reply["progress"])
                return protocol.result_of(reply)
        raise Unavailable(f"the daemon keeps stopping before it answers: see {self.layout.log}")

    @contextlib.contextmanager
    def container_root(
        self,
        store: str,
        image: str,
        *,
        writable: bool = True,
        command: int | None = None,
        **options: Unpack[MountOptions],
    ) -> Iterator["ContainerRoot"]:
        """Mount a root for one container. If this process dies, its lease file is unlocked and the daemon cleans up."""
        self._connect().close()  # A daemon that starts may move the leases' folder.
        self.layout.mounts.mkdir(mode=0o700, exist_ok=True)
        mount_id = os.urandom(8).hex()
        options["rw"] = writable
        with (self.layout.mounts / f"{mount_id}.lease").open("w") as lease:
            fcntl.flock(lease, fcntl.LOCK_EX)
            if command is not None:
                with contextlib.suppress(OSError):
                    os.write(lease.fileno(), b"%d" % command)
            try:
                reply = self.ask(Operations.mount, id=mount_id, store=store, image=image, **options)
            except Error:
                os.unlink(lease.name)
                raise
            root = ContainerRoot(reply)
            try:
                if not os.path.ismount(root.path):
                    raise Error(OTHER_NAMESPACE)
                yield root
            finally:
                # A failure here must not replace the container's exit status. The daemon cleans up later instead.
                with contextlib.suppress(Error):
                    released = Client(self.layout.root, start=False).ask(Operations.release, id=mount_id)
                    root.late_warnings = released["warnings"]

    def _connect(self) -> socket.socket:
        if connection := self._try_connect() or self._await_socket():
            return connection
        if not self._start:
            raise NoDaemon(f"no daemon is running for the cache {self.layout.root}: `casfs mount` starts one")
        return self._await_restart() or self._start_daemon()

    def _await_socket(self) -> socket.socket | None:
        """A daemon locks the cache a moment before it makes its socket."""
        deadline = time.monotonic() + protocol.SOCKET_SECONDS
        while self.layout.has_daemon():
            if connection := self._try_connect():
                return connection
            if time.monotonic() > deadline:
                raise Unavailable(
                    f"the daemon of {self.layout.root} runs, but has no control socket in {self.layout.state}: "
                    "give the same `state-dir` as the daemon has or, if the socket was deleted, reload the daemon"
                )
            time.sleep(0.01)
        return None

    def _await_restart(self) -> socket.socket | None:
        deadline = time.monotonic() + _RESTART_SECONDS
        while self.layout.is_supervised():
            if connection := self._try_connect():
                return connection
            if time.monotonic() > deadline:
                raise Unavailable(f"the daemon of {self.layout.root} has stopped: run `systemctl start casfs`")
            time.sleep(0.05)
        return None

    def _try_connect(self) -> socket.socket | None:
        if self.layout.needs_upgrade:
            self.layout = CacheLayout(self.layout.root)
        self.layout.check_owner()
        connection = socket.socket(socket.AF_UNIX)
        try:
            with protocol.socket_address(self.layout.state) as address:
                connection.connect(address)
        except (FileNotFoundError, NotADirectoryError, ConnectionRefusedError):
            connection.close()
            return None
        return connection

    def _start_daemon(self) -> socket.socket:
        import subprocess

        from casfs.support import fuse_obstacle

        if obstacle := fuse_obstacle():
            raise Error(obstacle)
        self.layout.claim()
        with (self.layout.state / "start.lock").open("w") as starting, self.layout.log.open("a+b") as log:
            fcntl.flock(starting, fcntl.LOCK_EX)
            if connection := self._try_connect():
                return connection
            log_start = log.tell()
            # -P: the caller's directory must not decide what a root daemon imports.
            command = [sys.executable, "-P", "-m", "casfs", "daemon", "--cache-dir", str(self.layout.root)]
            # If the caller is a systemd service, the daemon must not take itself for that service.
            environment = {name: value for name, value in os.environ.items() if name != "NOTIFY_SOCKET"}
            environment.pop(keys.SIGNING_KEY, None)
            # Commands bring their own trusted keys with each request. Only containerd needs the daemon to have some.
            trust = environment.pop(keys.TRUST, None) and keys.trust_text()
            if trust and (environment.get("CASFS_SNAPSHOTTER") or settings.from_file().get("snapshotter")):
                environment[keys.TRUST] = trust
            for name in ("CASFS_CONFIG", "CASFS_STATE_DIR", "CASFS_CHECKPOINT_KEY"):
                if path := environment.get(name):
                    environment[name] = os.path.abspath(os.path.expanduser(path))
            daemon = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                cwd="/",
                env=environment,
                start_new_session=True,
            )
            _started_daemons.append(daemon)
            deadline = time.monotonic() + _START_SECONDS
            while daemon.poll() is None and time.monotonic() < deadline:
                with contextlib.suppress(NoDaemon):
                    Client(self.layout.root, start=False).ask(Operations.ping)
                    return self._connect()
                time.sleep(0.01)
            if connection := self._try_connect():
                return connection
            log.seek(log_start)
            reason = (log.read().decode(errors="replace").strip().splitlines() or [f"see {self.layout.log}"])[-1]
            raise Error(f"the daemon did not start: {reason.removeprefix('casfs: error: ').removeprefix('Error: ')}")


class ContainerRoot:
    def __init__(self, reply: Mounted) -> None:
        self.id = reply["id"]
        self.path = Path(reply["target"])
        self.directory = Path(reply["directory"])
        """Private to this container, and removed with it."""
        self.upper = self.directory / "upper"
        self.digest = reply["digest"]
        self.config = reply["config"]
        self.warnings = reply["warnings"]
        self.checkpoints = bytes.fromhex(reply["checkpoints"]) if reply["checkpoints"] else None
        """The image's catalog of checkpoints, if asked for. If there is one, the daemon has not begun to prefetch."""
        self.checkpointed = reply["checkpointed"]
        """The digest of another build of the same name that has a checkpoint."""
        self.late_warnings: list[str] = []
        """What went wrong while it was mounted; set once it is released."""

    def on_abandon(self, argv: list[str]) -> None:
        """Have the daemon run `argv`, before it unmounts, if this process dies."""
        (self.directory / "abandon.json").write_text(json.dumps(argv))


def _receive(replies: BinaryIO) -> Any:
    def exactly(size: int) -> bytes:
        if len(data := replies.read(size)) < size:
            raise EOFError
        return data

    length, _ = protocol.LENGTHS.unpack(exactly(protocol.LENGTHS.size))
    return json.loads(exactly(length))
