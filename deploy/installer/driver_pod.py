"""Runs the daemon inside a pod, as a CSI driver alone, for nodes on which nothing can be installed.

Mounts end with the pod, and their readers' next reads then fail. So new settings are applied by a reload, and a request
to stop is put off until no volume is mounted.
"""

import contextlib
import signal
import subprocess
from collections.abc import Callable
from pathlib import Path

import structlog

from cache_tiers.errors import Error
from casfs.control.client import Client
from casfs.control.operations import Operations
from deploy.installer import service
from deploy.installer.host import Host
from deploy.installer.service import Files

_INTERVAL = 1

log = structlog.get_logger()


class DriverPod:
    def __init__(self, casfs: Path, wanted: Callable[[], Files], ready_file: Path) -> None:
        """`wanted` gives the daemon's files as they should be now. They are written to the container's own root."""
        self._root = Host(Path("/"))
        self._casfs = str(casfs)
        self._wanted = wanted
        self._ready_file = ready_file
        self._applied = self._tried = wanted()
        self._stopping = False
        self._problems: dict[str, str] = {}

    def run(self) -> int:
        """Return the daemon's exit status."""
        signal.signal(signal.SIGTERM, self._note_stop)
        service.write_files(self._root, self._applied)
        settings = service.installed_settings(self._root)
        client = Client(Path(settings["cache-dir"]), start=False, timeout=30)
        with subprocess.Popen([self._casfs, "daemon"]) as daemon:
            while True:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    return daemon.wait(_INTERVAL)
                if self._stopping:
                    self._attempt("waiting to stop", lambda: client.ask(Operations.shutdown, force=False))
                elif not self._ready_file.exists():
                    self._attempt("not ready", self._become_ready)
                self._attempt("keeping the old settings", self._follow_settings)

    def _note_stop(self, *_: object) -> None:
        self._stopping = True

    def _attempt(self, what: str, step: Callable[[], object]) -> None:
        """No failure may end this process, since the container would end with it. Each is logged once."""
        try:
            step()
            self._problems.pop(what, None)
        except Exception as error:
            if self._problems.get(what) != str(error):
                log.warning(what, reason=str(error))
            self._problems[what] = str(error)

    def _become_ready(self) -> None:
        self._root.run(self._casfs, "daemon", "--check-store")
        self._ready_file.touch()

    def _follow_settings(self) -> None:
        if (files := self._wanted()) == self._tried:
            return
        self._tried = files
        service.write_files(self._root, files)
        try:
            self._root.run(self._casfs, "daemon", "--reload")
        except Error:
            service.write_files(self._root, self._applied)
            raise
        self._applied = files
        log.info("the driver has new settings")
