"""Lets a container run on after its saver was killed, which may have left it paused, waiting, or without its GPUs."""

import contextlib
import os
import re
import shlex
import subprocess
import sys
import time
from pathlib import Path

from cache_tiers.errors import Error
from casfs.checkpoints.cuda import release_gpus
from casfs.checkpoints.processes import container_pids
from casfs.containers.container import CHECKPOINTING
from casfs.control.client import Client
from casfs.pods.bundle import Bundle
from casfs.pods.notices import notices_of
from casfs.pods.outcomes import Reporter
from casfs.pods.runc import Runc

_CRIU_SECONDS = 600


def start_watchdog(bundle: Bundle, cache: Path, log: int, checkpoint_id: str) -> int:
    """Return a descriptor. If all its copies are closed before a line is written to it, the container is rescued.

    The watchdog is a shell in a session of its own, with nothing of casfs on its command line. So it outlives what
    kills the saver by its size, its name or its process group.
    """
    rescue = shlex.join([sys.executable, "-I", "-m", "casfs.pods.rescue", str(cache), checkpoint_id, *bundle.arguments])
    watched, lifeline = os.pipe()
    command = ["/bin/sh", "-c", 'read -r _ || eval "exec $RESCUE"']
    env = os.environ | {"RESCUE": rescue}
    subprocess.Popen(command, stdin=watched, stdout=subprocess.DEVNULL, stderr=log, env=env, start_new_session=True)
    os.close(watched)
    return lifeline


def _is_traced(pid: int) -> bool:
    with contextlib.suppress(OSError):
        return not re.search(rb"^TracerPid:\s+0$", Path(f"/proc/{pid}/status").read_bytes(), re.MULTILINE)
    return False


def main() -> None:
    cache, checkpoint_id, *arguments = sys.argv[1:]
    bundle = Bundle(arguments)
    runc = Runc(bundle, [])
    # criu outlives the saver, and pauses the container again as it lets go of it.
    deadline = time.monotonic() + _CRIU_SECONDS
    while any(map(_is_traced, container_pids(runc))) and time.monotonic() < deadline:
        time.sleep(0.1)
    runc.control("resume", runc.name)
    message = "no checkpoint was made, as the process that saves it was killed"
    try:
        release_gpus(runc)
    except Error as error:
        message += f"; it may not have its GPUs back, as {error}"
    (notices_of(bundle) / CHECKPOINTING).unlink(missing_ok=True)
    Reporter(Client(Path(cache), start=False, timeout=30), bundle)("save_failed", message, checkpoint_id)


if __name__ == "__main__":
    main()
