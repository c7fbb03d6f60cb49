"""Names what a runtime cannot save, in the program's terms rather than the runtime's."""

import contextlib
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from casfs.checkpoints.processes import Running, container_pids, open_files
from casfs.checkpoints.sockets import format_address, sockets_of
from casfs.containers.request import Volume

_LATER = "close it before the checkpoint, and open it again after the restore"
_KNOWN_FAILURES = {
    "Can't get 1:16 opt": "the container has a TCP or UDP socket open, and this criu can save none on Linux 6.16 or"
    " later: use criu 4.2 or later",
    "Can't get rlimit": "criu needs CAP_SYS_RESOURCE for a container that is not root: give that to containerd, or to"
    " whatever starts the runtime",
    "Can't bind inet socket": "an address that it listens on is in use, or is not this machine's",
    "External socket is used": f"the container has a Unix socket connected to the outside: {_LATER}",
    "half of stream unix connection": f"the container has a Unix socket connected to the outside: {_LATER}",
    "In-flight connection": "a client is waiting on a listening socket: keep clients away until the checkpoint is made",
    "anon_inode:[io_uring]": f"the container has an io_uring open: {_LATER}",
    "fsnotify:": f"the container watches files with inotify: {_LATER}",
    "eleted and invalidated dentries": f"the container has a deleted file open: {_LATER}, or keep it in /dev/shm",
    "eleted dentries": f"the container has a deleted file open: {_LATER}, or keep it in /dev/shm",
    "Can't dump ghost file": f"the container has a large deleted file open: {_LATER}",
}


def find_obstacle(container: Running, volumes: Sequence[Volume]) -> str | None:
    """A sandbox has none: it has no connection to the outside, and reopens its volumes' files by name."""
    return None if container.runtime.sandboxed else next(_obstacles(container, volumes), None)


def _obstacles(container: Running, volumes: Sequence[Volume]) -> Iterator[str]:
    for pid in container_pids(container):
        connections = {f"socket:[{found.inode}]": found for found in sockets_of(pid) if found.connected}
        for name, writable in open_files(pid):
            if found := connections.get(name):
                yield f"the container has an established TCP connection to {format_address(found.remote)}: {_LATER}"
            elif writable and any(Path(name).is_relative_to(volume.target) for volume in volumes):
                with contextlib.suppress(OSError):
                    if os.path.isfile(container.tree.find(name) or ""):
                        # criu refuses to restore once the file's size has changed.
                        yield f"the container has {name}, on a volume, open for writing: {_LATER}"


def explain(output: str, criu_log: Path) -> str:
    """Return in one line why a checkpoint or a restore failed."""
    log = criu_log.read_text(errors="replace") if criu_log.exists() else ""
    errors = [line for line in re.findall(r"Error \(\S+\): (.*)", log) if not line.startswith("rlimit:")]
    for sign, meaning in _KNOWN_FAILURES.items():
        if any(sign in text for text in [output, *errors]):
            return meaning
    if errors:
        return f"criu says: {errors[0][:300]}"
    return output.strip().partition("\n")[0][:300] or "the runtime gave no reason"
