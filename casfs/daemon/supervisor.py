"""The supervisor: keeps the lock, the sockets and the FUSE connection, and keeps a serving process running on them.

It does no other work, so that a bug elsewhere cannot crash it. Requests that arrive while there is no serving process
wait in the kernel.
"""

import contextlib
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from cache_tiers.errors import Error
from casfs.cache_layout import CacheLayout, find_state
from casfs.daemon import descriptors, refusals, systemd
from casfs.daemon.config import FAILED, RELOADING, REPLACE_ME, Config, Resources
from casfs.text import printable

READY = signal.SIGUSR1
"""The serving process sends this once it serves. SIGTERM makes it exit and keep the mounts; SIGINT unmounts."""
_SIGNALS = {signal.SIGHUP, signal.SIGINT, signal.SIGTERM, signal.SIGCHLD, READY}
_OTHER_PLACES = (
    "a reload cannot change the cache or state directory, or go back to a release that has no state directory"
)
# Downloads allocate and free large buffers from many threads. These keep the allocators (glibc's, and mimalloc in the
# HTTP client) from hoarding them for each thread, and from giving back pages that are needed again a moment later.
_TUNING = {
    "MALLOC_ARENA_MAX": "2",
    "MALLOC_MMAP_THRESHOLD_": str(8 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(64 << 20),
    "MIMALLOC_ALLOW_THP": "0",
    "MIMALLOC_PURGE_DELAY": "5000",
    "OPENBLAS_NUM_THREADS": "1",  # NumPy would start a thread for each core, for algebra that is never done.
}


def supervise(config: Config) -> int:
    """Return the daemon's exit status."""
    signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
    cache = Path(config.cache_dir)
    if resources := Resources.inherit():
        return _Supervisor(config, CacheLayout(cache, Path(resources.state or cache)), resources).run()
    layout = CacheLayout(cache)
    return _Supervisor(config, layout, descriptors.acquire(layout)).run()


def _own_command() -> list[str]:
    """Return our command line. A script is run by its own path, since an upgrade may change its interpreter."""
    script = sys.argv[0]
    return sys.argv if not script.endswith(".py") and os.access(script, os.X_OK) else sys.orig_argv


def say(message: str) -> None:
    with contextlib.suppress(OSError):
        print(f"casfs: {printable(message)}", file=sys.stderr, flush=True)


class _Supervisor:
    def __init__(self, config: Config, layout: CacheLayout, resources: Resources) -> None:
        self._config = config
        self._layout = layout
        self._resources = resources
        self._starting = False
        self._failing_since: float | None = None

    def run(self) -> int:
        reloading = self._resources.server is not None
        self._stop_server(signal.SIGTERM)
        try:
            self._upgrade()
            descriptors.connect(self._layout, self._resources)
            self._listen()
        except Error as error:
            if not self._resources.served:
                self._release()
                raise
            self._fail_reload(f"the daemon {'was reloaded' if reloading else 'serves its mounts'}, but {error}")
        self._spawn()
        while True:
            received = signal.sigtimedwait(_SIGNALS, 0.2)
            number = received.si_signo if received else None
            if number == READY:
                self._resources.served, self._starting, self._failing_since = True, False, None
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
                if status == 0 or (status > 0 and not self._resources.served):
                    return self._release() or min(status, 1)
                self._respawn(status)
            else:
                self._recover()

    def _upgrade(self) -> None:
        if self._layout.needs_upgrade:
            try:
                self._layout = descriptors.leave_cache(self._layout, self._resources)
            except OSError as error:
                raise Error(f"cannot move the state out of the cache {self._layout.root}: {error}") from error

    def _recover(self) -> None:
        """Get back the cache if it was removed, and the control socket or HTTP port if one could not be opened."""
        self._keep_cache()
        if self._starting:
            return
        regained = self._resources.socket_inode == 0 and self._renew_control()
        if self._config.listen and self._resources.http is None:
            with contextlib.suppress(Error):
                self._listen()
                regained = True
        if regained:
            self._stop_server(signal.SIGTERM)
            self._spawn()

    def _keep_cache(self) -> None:
        with contextlib.suppress(Error, OSError):
            descriptors.keep_cache(self._layout, self._resources)
            self._layout.reopen_log()

    def _renew_control(self) -> bool:
        try:
            gone, self._resources.control = (
                self._resources.control,
                descriptors.open_control(self._layout, self._resources),
            )
        except OSError:
            return False
        os.close(gone)
        return True

    def _listen(self) -> None:
        resources, wanted = self._resources, self._config.listen
        if wanted == resources.listen:
            return
        if resources.http is not None:
            os.close(resources.http)
        before, resources.http, resources.listen = resources.listen, None, None
        try:
            if wanted:
                resources.http, resources.listen = descriptors.open_http(wanted), wanted
        except Error:
            if before:
                resources.http, resources.listen = descriptors.open_http(before), before
            raise

    def _spawn(self) -> None:
        self._starting, self._resources.server = True, None
        try:
            self._upgrade()
        except Error as error:
            return say(f"error: {error}")
        self._keep_cache()
        if not descriptors.has_control(self._layout, self._resources):
            self._renew_control()
        environment = _TUNING | os.environ | self._config.environment() | self._resources.environment()
        environment["CASFS_STATE_DIR"] = str(self._layout.state)  # Workers must not depend on the settings file.
        environment.pop("NOTIFY_SOCKET", None)
        command = [sys.executable, "-P", "-m", "casfs.daemon"]
        try:
            with self._descriptors_inheritable():
                # In its own process group, it is not reached by a Ctrl-C that is meant for us.
                self._resources.server = os.posix_spawn(command[0], command, environment, setpgroup=0, setsigmask=())
        except OSError as error:
            say(f"error: cannot start a serving process: {error}")

    def _respawn(self, status: int) -> None:
        say(f"the serving process ended with status {status}; starting another")
        self._resources.restarts += 1
        if self._starting and status > 0 and status != REPLACE_ME:
            if signal.SIGHUP not in signal.sigpending():
                self._fail_reload("the serving process cannot start, so reads are waiting: see the daemon's log")
            self._failing_since = self._failing_since or time.monotonic()
            refusals.refuse(
                self._resources, 1, reads=time.monotonic() > self._failing_since + self._config.read_timeout
            )
        self._spawn()

    @contextlib.contextmanager
    def _descriptors_inheritable(self) -> Iterator[None]:
        for number in self._resources.descriptors():
            os.set_inheritable(number, True)
        try:
            yield
        finally:
            for number in self._resources.descriptors():
                os.set_inheritable(number, False)

    def _server_status(self) -> int | None:
        if self._resources.server is None:
            return FAILED
        with contextlib.suppress(ChildProcessError):
            while (child := os.waitpid(-1, os.WNOHANG))[0]:
                if child[0] == self._resources.server:
                    return os.waitstatus_to_exitcode(child[1])
        # A killed server cannot be reaped while one of its threads waits on the FUSE connection, and only the next
        # server can answer that thread. Its main thread shows as a zombie meanwhile, with the exit status last in the
        # line.
        fields = Path(f"/proc/{self._resources.server}/stat").read_text().rpartition(")")[2].split()
        return os.waitstatus_to_exitcode(int(fields[-1])) if fields[0] == "Z" else None

    def _stop_server(self, number: int) -> None:
        if (server := self._resources.server) is None:
            return
        os.kill(server, number)
        deadline = time.monotonic() + 40
        while self._server_status() is None:
            if time.monotonic() > deadline:
                os.kill(server, signal.SIGKILL)
            signal.sigtimedwait({signal.SIGCHLD}, 0.05)
        self._resources.server = None

    def _reload(self) -> None:
        """Execute our own command line again, which may now be a new release, if it first passes `--check`."""
        command = _own_command()
        try:
            places = f"{self._layout.root}\n{self._resources.state or find_state(self._layout.root)}\n"
            trial = subprocess.run(
                [*command, "--check"],
                env=os.environ | {RELOADING: "1"},
                capture_output=True,
                text=True,
                errors="surrogateescape",
                timeout=60,
            )
            if trial.returncode == 0 and trial.stdout == places:
                with self._descriptors_inheritable():
                    os.execvpe(command[0], command, os.environ | self._resources.environment())
            reason = (trial.stderr.strip().splitlines() or [_OTHER_PLACES])[-1]
        except (Error, OSError, subprocess.TimeoutExpired) as error:
            reason = str(error)
        self._fail_reload(f"the daemon was not reloaded: {reason.removeprefix('casfs: error: ')}")

    def _fail_reload(self, message: str) -> None:
        say(message)
        with contextlib.suppress(OSError):
            self._layout.reload_error.write_text(printable(message))

    def _release(self) -> int:
        for suffix in ("", descriptors.LARGE, descriptors.JOURNAL):
            systemd.notify(f"FDSTOREREMOVE=1\nFDNAME={self._resources.session}{suffix}")
        descriptors.release(self._layout)
        return 0
