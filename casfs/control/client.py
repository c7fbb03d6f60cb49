"""Talks to the daemon of a cache directory. Kept light: every command that starts a container imports it."""

import contextlib
import fcntl
import json
import os
import socket
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from cache_tiers.errors import Error, NotFound, Unavailable
from casfs.cache_layout import CacheLayout
from casfs.control import protocol

Progress = Callable[[Any], None]

OTHER_NAMESPACE = "the daemon is in another mount namespace: run `casfs shutdown`, or give another --cache-dir"
_START_SECONDS = 60
_RESTART_SECONDS = 20
_ATTEMPTS = 20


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

    def call(self, op: str, on_progress: Progress | None = None, /, **args: Any) -> Any:
        """Operations can be repeated safely, so one that a restart of the serving process cuts off is sent again."""
        for _ in range(_ATTEMPTS):
            with self._connect() as connection, contextlib.suppress(ConnectionError, EOFError):
                connection.settimeout(self._timeout)
                connection.sendall(protocol.request(op, args))
                while "progress" in (reply := _receive(connection)):
                    if on_progress:
                        on_progress(reply["progress"])
                return protocol.result_of(reply)
        raise Unavailable(f"the daemon keeps stopping before it answers: see {self.layout.log}")

    @contextlib.contextmanager
    def container_root(
        self, store: str, image: str, *, prefetch: bool = True, record: bool = False, writable: bool = True, **more: Any
    ) -> Iterator["ContainerRoot"]:
        """Mount a root for one container. If this process dies, the daemon sees the lease lapse and cleans up."""
        self.layout.claim()
        self.layout.mounts.mkdir(mode=0o700, exist_ok=True)
        mount_id = os.urandom(8).hex()
        with (self.layout.mounts / f"{mount_id}.lease").open("w") as lease:
            fcntl.flock(lease, fcntl.LOCK_EX)
            try:
                options = {"prefetch": prefetch, "record": record, "rw": writable, **more}
                reply = self.call("mount", id=mount_id, store=store, image=image, **options)
            except Error:
                os.unlink(lease.name)
                raise
            root = ContainerRoot(reply)
            try:
                if not os.path.ismount(root.path):
                    raise Error(OTHER_NAMESPACE)
                yield root
            finally:
                # The container's own outcome must stand. The lease lapses here, and a daemon then cleans up.
                with contextlib.suppress(Error):
                    root.late_warnings = Client(self.layout.root, start=False).call("release", id=mount_id)["warnings"]

    def _connect(self) -> socket.socket:
        if connection := self._try_connect():
            return connection
        if not self._start:
            raise NoDaemon(f"no daemon is running for the cache {self.layout.root}: `casfs mount` starts one")
        return self._await_restart() or self._start_daemon()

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
        connection = socket.socket(socket.AF_UNIX)
        try:
            self.layout.check_owner()
            with protocol.socket_address(self.layout.root) as address:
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
        with (self.layout.root / "start.lock").open("w") as starting, self.layout.log.open("a+b") as log:
            fcntl.flock(starting, fcntl.LOCK_EX)
            if connection := self._try_connect():
                return connection
            log_start = log.tell()
            # -P: the caller's directory must not decide what a root daemon imports.
            command = [sys.executable, "-P", "-m", "casfs", "daemon", "--cache-dir", str(self.layout.root)]
            # The caller may be a systemd service, which the daemon is no part of.
            environment = {name: value for name, value in os.environ.items() if name != "NOTIFY_SOCKET"}
            if path := environment.get("CASFS_CONFIG"):
                environment["CASFS_CONFIG"] = os.path.abspath(path)
            daemon = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                cwd="/",
                env=environment,
                start_new_session=True,
            )
            deadline = time.monotonic() + _START_SECONDS
            while daemon.poll() is None and time.monotonic() < deadline:
                with contextlib.suppress(NoDaemon):
                    Client(self.layout.root, start=False).call("ping")
                    return self._connect()
                time.sleep(0.01)
            if connection := self._try_connect():
                return connection
            log.seek(log_start)
            reason = (log.read().decode(errors="replace").strip().splitlines() or [f"see {self.layout.log}"])[-1]
            raise Error(f"the daemon did not start: {reason.removeprefix('casfs: error: ').removeprefix('Error: ')}")


class ContainerRoot:
    def __init__(self, reply: dict[str, Any]) -> None:
        self.reply = reply
        self.id: str = reply["id"]
        self.path = Path(reply["target"])
        self.directory = Path(reply["directory"])
        """Private to this container, and removed with it."""
        self.upper = self.directory / "upper"
        self.digest: str = reply["digest"]
        self.config: str = reply["config"]
        self.warnings: list[str] = reply["warnings"]
        self.checkpoints = bytes.fromhex(reply["checkpoints"]) if reply["checkpoints"] else None
        """With `checkpoints=True`, the image's catalog of them, if it has one. Its profile is then not prefetched."""
        self.late_warnings: list[str] = []
        """What went wrong while it was mounted; set once it is released."""

    def on_abandon(self, argv: list[str]) -> None:
        """Have the daemon run `argv`, before it unmounts, if this process dies."""
        (self.directory / "abandon.json").write_text(json.dumps(argv))


def _receive(connection: socket.socket) -> dict[str, Any]:
    length, _ = protocol.LENGTHS.unpack(_exactly(connection, protocol.LENGTHS.size))
    message: dict[str, Any] = json.loads(_exactly(connection, length))
    return message


def _exactly(connection: socket.socket, size: int) -> bytes:
    data = b""
    while len(data) < size:
        if not (piece := connection.recv(size - len(data), socket.MSG_WAITALL)):
            raise EOFError
        data += piece
    return data
