"""Waits until a pod's container is ready to be saved, and names what stands in the way."""

import contextlib
import http.client
import os
import time
from collections.abc import Iterator
from pathlib import Path

from cache_tiers.errors import Error
from casfs.checkpoints.capture import Ended
from casfs.checkpoints.obstacles import find_obstacles
from casfs.checkpoints.processes import container_pids, listening_addresses
from casfs.checkpoints.sockets import format_address, plain, sockets_of
from casfs.containers.namespaces import inside
from casfs.containers.readiness import POLL_SECONDS, PROBE_SECONDS
from casfs.pods.container import PodContainer
from casfs.pods.volumes import of_kind

_CREATE_SECONDS = 120
_READY_SECONDS = 1800


def wait_until_ready(container: PodContainer) -> int:
    """Return the container's first process."""
    began, file, port = time.monotonic(), container.options.ready_file, container.options.ready_port
    while not container.bundle.pid_file.exists():
        if not container.bundle.path.exists() or time.monotonic() > began + _CREATE_SECONDS:
            raise Ended("the container did not start")
        time.sleep(POLL_SECONDS)
    pid = int(container.bundle.pid_file.read_text())
    while time.monotonic() < began + _READY_SECONDS:
        if not os.path.exists(f"/proc/{pid}/root"):
            raise Ended("the container ended before it was ready")
        if container.runc.tree.find(file) if file else _serves(container, pid):
            return pid
        time.sleep(POLL_SECONDS)
    asked = container.options.ready_path
    sign = f"{asked} on port {port} did not succeed" if asked else f"{file or f'port {port}'} did not appear"
    raise Error(f"{sign} within {_READY_SECONDS // 60} minutes")


def _serves(container: PodContainer, pid: int) -> bool:
    port, path = container.options.ready_port, container.options.ready_path
    # The pod's table first, since listing the container's processes means running runc.
    if not any(each.listening and each.local[1] == port for each in sockets_of(pid)):
        return False
    return any(not path or _answers(pid, each, path) for each in listening_addresses(container.runc) if each[1] == port)


def _answers(pid: int, listener: tuple[str, int], path: str) -> bool:
    """Ask from inside the pod's network. As for kubelet's probes, a status below 400 is a success."""
    address, port = plain(listener)
    host = {4: "127.0.0.1", 6: "::1"}[address.version] if address.is_unspecified else str(address)
    server = http.client.HTTPConnection(host, port, timeout=PROBE_SECONDS)
    with contextlib.closing(server), contextlib.suppress(OSError, http.client.HTTPException):
        inside(f"/proc/{pid}/ns/net", server.connect)
        server.request("GET", path)
        reply = server.getresponse()
        reply.read(1 << 20)  # A reply that is streamed is done only at its end.
        return reply.status < 400
    return False


def obstacles(container: PodContainer, pid: int, since: float) -> Iterator[str]:
    yield from find_obstacles(container.runc, of_kind(container.volumes, "data", "filled", "generated"))
    for listener in listening_addresses(container.runc):
        address, _ = plain(listener)
        if not (address.is_unspecified or address.is_loopback):
            yield f"the container listens on {format_address(listener)}, the pod's own address: use 0.0.0.0"
    pids = container_pids(container.runc)
    for other in set(pids) - {pid}:
        if int(Path(f"/proc/{other}/stat").read_bytes().rpartition(b")")[2].split()[1]) not in pids:
            yield "a process that `kubectl exec`, a probe or a hook started is still running in the container"
    for source, target, read_only in of_kind(container.volumes, "filled"):
        if not read_only and any(path.lstat().st_ctime > since for path in Path(source).rglob("*")):
            yield f"{target} had another container's files, and has been written to since: use two volumes"
