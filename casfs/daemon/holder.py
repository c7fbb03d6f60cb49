"""The holder: keeps the lock, the sockets and the FUSE connection, and keeps a serving process running on them.

It does nothing else, so that nothing else can end it. Requests that arrive while there is no serving process wait in
the kernel.
"""

import contextlib
import fcntl
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from cache_tiers.errors import Error
from casfs import protocol
from casfs.cache_layout import CacheLayout
from casfs.daemon import systemd
from casfs.daemon.config import FAILED, Config, Held
from casfs.fuse import device
from casfs.mounts import syscalls

READY = signal.SIGUSR1
"""From the serving process. In the other direction, SIGTERM asks it to leave the mounts, and SIGINT to end them."""
_SIGNALS = {signal.SIGHUP, signal.SIGINT, signal.SIGTERM, signal.SIGCHLD, READY}
# Downloads allocate and free large buffers from many threads. These keep glibc from hoarding them, and from mapping
# and unmapping each one.
_MALLOC = {"MALLOC_ARENA_MAX": "2", "MALLOC_MMAP_THRESHOLD_": str(2 << 20), "MALLOC_TRIM_THRESHOLD_": str(16 << 20)}


def hold(config: Config) -> int:
    """Return the daemon's exit status."""
    signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
    layout = CacheLayout(Path(config.cache_dir))
    return _Holder(config, layout, Held.inherit() or _acquire(layout)).run()


def split_address(listen: str) -> tuple[str, int]:
    host, _, port = listen.strip().rpartition(":")
    if not port.isascii() or not port.isdigit() or int(port) > 65535:
        raise Error(f"cannot listen on {listen!r}: give PORT or HOST:PORT, such as 127.0.0.1:9417")
    return host.strip("[]") or "127.0.0.1", int(port)


def _acquire(layout: CacheLayout) -> Held:
    stored = systemd.stored_descriptors()
    layout.claim()
    lock = os.open(layout.lock, os.O_RDWR | os.O_CREAT, 0o600)
    # The processes of a daemon that was just killed or shut down take a moment to go.
    deadline = time.monotonic() + 3
    while True:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            break
        except BlockingIOError:
            if time.monotonic() > deadline:
                raise Error(f"a daemon is already running for the cache {layout.root}: see `casfs shutdown`") from None
            time.sleep(0.02)
    session, fuse = _connection(layout, stored)
    layout.pid.write_text(f"{os.getpid()}\n")
    layout.socket.unlink(missing_ok=True)
    control = socket.socket(socket.AF_UNIX)
    with protocol.socket_address(layout.root) as address:
        control.bind(address)
    control.listen(4096)
    return Held(lock, control.detach(), session, os.getpid(), fuse)


def _connection(layout: CacheLayout, stored: list[tuple[str, int]]) -> tuple[str, int | None]:
    session = os.urandom(8).hex()
    if os.geteuid() != 0:
        return session, None
    for name, descriptor in stored:
        if device.is_connected(descriptor) and str(layout.fuse) in syscalls.mount_sources():
            return name, descriptor
        systemd.notify(f"FDSTOREREMOVE=1\nFDNAME={name}")
        os.close(descriptor)
    syscalls.detach(layout.fuse)
    layout.fuse.mkdir(mode=0o700, exist_ok=True)
    descriptor = device.mount_as_root(layout.fuse)
    systemd.notify(f"FDSTORE=1\nFDNAME={session}", descriptor)
    return session, descriptor


def _say(message: str) -> None:
    with contextlib.suppress(OSError):
        print(f"casfs: {message}", file=sys.stderr, flush=True)


class _Holder:
    def __init__(self, config: Config, layout: CacheLayout, held: Held) -> None:
        self._config = config
        self._layout = layout
        self._held = held
        self._spawned = 0.0

    def run(self) -> int:
        try:
            self._listen()
        except Error as error:
            if not self._held.served:
                self._release()
                raise
            self._fail_reload(str(error))
        self._stop_server(signal.SIGTERM)
        self._spawn()
        while True:
            received = signal.sigtimedwait(_SIGNALS, 0.2)
            number = received.si_signo if received else None
            if number == READY:
                self._held.served = True
                systemd.notify("READY=1")
            elif number == signal.SIGHUP:
                self._reload()
            elif number == signal.SIGTERM and systemd.supervised():
                self._stop_server(signal.SIGTERM)
                return 0
            elif number in (signal.SIGINT, signal.SIGTERM):
                self._stop_server(signal.SIGINT)
                return self._release()
            elif (status := self._server_status()) is not None:
                if status == 0 or (status > 0 and not self._held.served):
                    return self._release() or min(status, 1)
                self._respawn(status)

    def _listen(self) -> None:
        held, wanted = self._held, self._config.listen
        if wanted == held.listen:
            return
        if held.http is not None:
            os.close(held.http)
        held.http = held.listen = None
        if wanted:
            host, port = split_address(wanted)
            try:
                family = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0][0]
                held.http, held.listen = socket.create_server((host, port), family=family).detach(), wanted
            except OSError as error:
                raise Error(f"cannot listen on {wanted}: {error.strerror}; give another --listen") from error

    def _spawn(self) -> None:
        environment = _MALLOC | os.environ | self._config.environment() | self._held.environment()
        environment.pop("NOTIFY_SOCKET", None)
        self._spawned = time.monotonic()
        command = [sys.executable, "-P", "-m", "casfs.daemon.server"]
        with self._passing_on():
            # In its own process group, it is not reached by a Ctrl-C that is meant for us.
            self._held.server = os.posix_spawn(command[0], command, environment, setpgroup=0, setsigmask=())

    def _respawn(self, status: int) -> None:
        _say(f"the serving process ended with status {status}; starting another")
        self._held.restarts += 1
        if status > 0 and time.monotonic() < self._spawned + 5:
            time.sleep(1 if status == FAILED else 0.2)
        self._spawn()

    @contextlib.contextmanager
    def _passing_on(self) -> Iterator[None]:
        for number in self._held.descriptors():
            os.set_inheritable(number, True)
        try:
            yield
        finally:
            for number in self._held.descriptors():
                os.set_inheritable(number, False)

    def _server_status(self) -> int | None:
        with contextlib.suppress(ChildProcessError):
            while (child := os.waitpid(-1, os.WNOHANG))[0]:
                if child[0] == self._held.server:
                    return os.waitstatus_to_exitcode(child[1])
        # A killed server cannot be reaped while one of its threads waits on the FUSE connection, and only the next
        # server can answer that thread. Its main thread shows as a zombie meanwhile, with the exit status last in the
        # line.
        fields = Path(f"/proc/{self._held.server}/stat").read_text().rpartition(")")[2].split()
        return os.waitstatus_to_exitcode(int(fields[-1])) if fields[0] == "Z" else None

    def _stop_server(self, number: int) -> None:
        if (server := self._held.server) is None:
            return
        os.kill(server, number)
        deadline = time.monotonic() + 40
        while self._server_status() is None:
            if time.monotonic() > deadline:
                os.kill(server, signal.SIGKILL)
            signal.sigtimedwait({signal.SIGCHLD}, 0.05)
        self._held.server = None

    def _reload(self) -> None:
        """Become whatever our command now starts, but only if that accepts the settings and can load its server."""
        command = sys.orig_argv
        try:
            trial = subprocess.run([*command, "--check"], capture_output=True, text=True, errors="replace", timeout=60)
            if trial.returncode == 0 and trial.stdout.strip() == self._config.cache_dir:
                with self._passing_on():
                    os.execvpe(command[0], command, os.environ | self._held.environment())
            reason = (trial.stderr.strip().splitlines() or ["the cache directory cannot change in a reload"])[-1]
        except (OSError, subprocess.TimeoutExpired) as error:
            reason = str(error)
        self._fail_reload(f"the daemon was not reloaded: {reason.removeprefix('casfs: error: ')}")

    def _fail_reload(self, message: str) -> None:
        _say(message)
        with contextlib.suppress(OSError):
            self._layout.reload_error.write_text(message)

    def _release(self) -> int:
        systemd.notify(f"FDSTOREREMOVE=1\nFDNAME={self._held.session}")
        release(self._layout)
        return 0


def release(layout: CacheLayout) -> None:
    layout.socket.unlink(missing_ok=True)
    layout.pid.unlink(missing_ok=True)
    syscalls.detach(layout.fuse)
