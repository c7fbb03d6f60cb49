"""Waiting until a container has done its start-up work."""

import contextlib
import os
import signal
import subprocess
import time
from collections.abc import Callable

from cache_tiers.errors import Error
from casfs.containers.container import Container

POLL_SECONDS = 0.1
PROBE_SECONDS = 60
_NOT_FOUND = 127


def wait_until(container: Container, ready: Callable[[], bool], deadline: float) -> bool:
    """Return False if the container ends, is interrupted or reaches the deadline (on `time.monotonic`) first."""
    while container.wait(POLL_SECONDS) is None and not container.interrupted and time.monotonic() < deadline:
        if container.pid is not None and ready():
            return container.wait(0) is None
    return False


def succeeds(command: str, container: Container, deadline: float) -> bool:
    """Run a shell command on the host, where it adds nothing to what the container reads or holds."""
    deadline = min(deadline, time.monotonic() + PROBE_SECONDS)
    with subprocess.Popen(
        command,
        shell=True,
        env={**os.environ, "CASFS_ROOT": str(container.root.path)},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    ) as probe:
        while not container.interrupted:
            with contextlib.suppress(subprocess.TimeoutExpired):
                if (status := probe.wait(POLL_SECONDS)) == _NOT_FOUND and "CASFS_ROOT" not in command:
                    raise Error(f"the shell cannot find the program in {command!r}, which runs on the host")
                return status == 0
            if time.monotonic() > deadline:
                break
        os.killpg(probe.pid, signal.SIGKILL)
        return False
