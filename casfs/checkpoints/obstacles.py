"""Names what a runtime cannot save, in the program's terms rather than the runtime's."""

import contextlib
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from casfs.checkpoints.processes import OpenFile, Running, container_pids, describe_process, open_files
from casfs.checkpoints.sockets import format_address, plain, sockets_of
from casfs.containers.request import Volume

_LATER = "close it before the checkpoint, and open it again after the restore"
_KNOWN_FAILURES = {
    "Can't get 1:16 opt": "the container has a TCP or UDP socket open, and this criu can save none on Linux 6.16 or"
    " later: use criu 4.2 or later",
    "Can't get rlimit": "criu needs CAP_SYS_RESOURCE for a container that is not root: give that to containerd, or to"
    " whatever starts the runtime",
    "Can't bind inet socket": "an address that it listens on is in use, or is not this machine's",
    "eleted and invalidated dentries": f"the container has a deleted file open: {_LATER}, or keep it in /dev/shm",
    "eleted dentries": f"the container has a deleted file open: {_LATER}, or keep it in /dev/shm",
}
_OUTSIDE_UNIX_SOCKET = ("External socket is used", "half of stream unix connection")


def find_obstacles(container: Running, volumes: Sequence[Volume]) -> Iterator[str]:
    """A sandbox has none: it has no connection to the outside, and reopens its volumes' files by name."""
    pids = [] if container.runtime.sandboxed else container_pids(container)
    files = [(pid, file) for pid in pids for file in open_files(pid)]
    paths = {file.path for _, file in files}
    sockets = {f"socket:[{each.inode}]": each for pid in pids[:1] for each in sockets_of(pid) if each.connected}
    own_ends = {(plain(each.local), plain(each.remote)) for path, each in sockets.items() if path in paths}
    targets = [container.tree.resolve(volume.target) or volume.target for volume in volumes]
    for pid, file in files:
        if found := sockets.get(file.path):
            local, remote = plain(found.local), plain(found.remote)
            if (remote, local) in own_ends and not (local[0].is_loopback and remote[0].is_loopback):
                yield (
                    f"{_holder(pid, file)}, a connection within the container to {format_address(found.remote)},"
                    " which no replica will have as its address: use 127.0.0.1 (for gloo, GLOO_SOCKET_IFNAME=lo)"
                )
        elif file.writable and any(map(Path(file.path).is_relative_to, targets)):
            with contextlib.suppress(OSError):
                if os.path.isfile(container.tree.find(file.path) or ""):
                    # criu refuses to restore once the file's size has changed.
                    yield f"{_holder(pid, file)}, on a volume, open for writing: {_LATER}"


def explain(output: str, criu_log: Path) -> str:
    """Return in one line why a checkpoint or a restore failed."""
    log = criu_log.read_text(errors="replace") if criu_log.exists() else ""
    errors = [error for error in re.finditer(r"Error \(\S+\): (.*)", log) if not error[1].startswith("rlimit:")]
    for sign, meaning in _KNOWN_FAILURES.items():
        if any(sign in text for text in [output, *(error[1] for error in errors)]):
            return meaning
    if not errors:
        return output.strip().partition("\n")[0][:300] or "the runtime gave no reason"
    words, earlier = errors[0][1][:300], log[: errors[0].start()]
    if any(sign in words for sign in _OUTSIDE_UNIX_SOCKET):
        return f"{_holder_of_socket(earlier)}, a Unix socket connected to the outside: {_LATER}"
    if holder := _holder_being_saved(earlier):
        return f"{holder}, which criu cannot save ({words}): {_LATER}"
    return f"criu says: {words}"


def _holder_being_saved(log: str) -> str | None:
    """criu logs each descriptor as it turns to it, and a line of dashes after a process's last."""
    _, _, last_process = log.rpartition("Dumping opened files")
    seen = re.findall(r"\) (\d+) fdinfo (\d+):", last_process)
    if not seen or "-----" in last_process.rpartition(" fdinfo ")[2]:
        return None
    pid, descriptor = map(int, seen[-1])
    return next((_holder(pid, file) for file in open_files(pid) if file.descriptor == descriptor), None)


def _holder_of_socket(log: str) -> str:
    """criu's last words are about the socket's other end."""
    paths = [f"socket:[{inode}]" for inode in re.findall(r"peer_ino (\d+)", log)[-1:]]
    pids = map(int, re.findall(r"Dumping opened files \(pid: (\d+)\)", log))
    holders = (_holder(pid, file) for pid in pids for file in open_files(pid) if file.path in paths)
    return next(holders, "the container has a descriptor")


def _holder(pid: int, file: OpenFile) -> str:
    return f"{describe_process(pid) or 'a process'} has {file.path} as descriptor {file.descriptor}"
