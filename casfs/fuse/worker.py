"""Without root, each mount has its own FUSE connection and a worker: a supervisor and a serving process.

The worker answers for the tree from the index, and asks the daemon for file data, so it rides out the daemon's
restarts. It ends when the mount does.
"""

import os
import subprocess
import sys
import time
from pathlib import Path

from cache_tiers.errors import Error
from casfs.fuse import device
from casfs.fuse.journal import create_journal


def start(cache_dir: Path, mount_id: str, index_path: str, digest: str, target: Path) -> None:
    """Mount, and leave a worker behind. This blocks."""
    descriptor = device.mount_as_user(target)
    try:
        arguments = [str(descriptor), str(cache_dir), mount_id, index_path, digest]
        command = [sys.executable, "-P", "-m", __name__, *arguments]
        subprocess.run(command, pass_fds=[descriptor], stdin=subprocess.DEVNULL, start_new_session=True, check=False)
    finally:
        os.close(descriptor)
    try:
        os.statvfs(target)
    except OSError as error:
        stop(target, lazily=True)
        raise Error(f"the FUSE worker for {target} did not start ({error.strerror}): see the daemon's log") from error


def stop(target: Path, lazily: bool) -> str | None:
    """Return what fusermount3 said if it failed."""
    command = ["fusermount3", "-uz" if lazily else "-u", "--", str(target)]
    done = subprocess.run(command, env=os.environ | {"LC_ALL": "C"}, capture_output=True, text=True, errors="replace")
    return " ".join(done.stderr.split()) if done.returncode else None


def _hold(descriptor: int, arguments: list[str]) -> None:
    failures, journal = 0, create_journal()
    while device.is_connected(descriptor) and failures < 3:
        if (child := os.fork()) == 0:
            from casfs.fuse.remote import serve

            cache_dir, mount_id, index_path, digest = arguments
            serve(descriptor, cache_dir, mount_id, index_path, digest, journal)
            os._exit(0)
        began = time.monotonic()
        crashed = os.WIFEXITED(os.waitpid(child, 0)[1]) and time.monotonic() < began + 10
        failures = failures + 1 if crashed else 0


if __name__ == "__main__" and os.fork() == 0:
    _hold(int(sys.argv[1]), sys.argv[2:])
