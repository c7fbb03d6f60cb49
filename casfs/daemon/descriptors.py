"""Opens what the holder holds: the cache's lock, the FUSE connection, the control socket and the HTTP port."""

import contextlib
import fcntl
import os
import select
import socket
import time

from cache_tiers.errors import Error
from casfs import protocol
from casfs.cache_layout import CacheLayout
from casfs.daemon import systemd
from casfs.daemon.config import Held
from casfs.fuse import device
from casfs.mounts import syscalls


def acquire(layout: CacheLayout) -> Held:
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
                raise Error(
                    f"a daemon is already running for the cache {layout.root}: run `casfs shutdown` first, "
                    "or put the settings in its config.toml and run `casfs daemon --reload`"
                ) from None
            time.sleep(0.02)
    session, fuse = _connection(layout, stored)
    # On a full disk the daemon must start all the same.
    with contextlib.suppress(OSError):
        layout.pid.write_text(f"{os.getpid()}\n")
        layout.set_supervised(systemd.supervised())
    return Held(lock, open_control(layout), session, os.getpid(), fuse)


def release(layout: CacheLayout) -> None:
    layout.socket.unlink(missing_ok=True)
    layout.pid.unlink(missing_ok=True)
    layout.set_supervised(False)
    syscalls.detach(layout.fuse)


def open_control(layout: CacheLayout) -> int:
    layout.socket.unlink(missing_ok=True)
    with socket.socket(socket.AF_UNIX) as control, protocol.socket_address(layout.root) as address:
        control.bind(address)
        layout.socket.chmod(0o600)
        control.listen(4096)
        return control.detach()


def turn_away(control: int, seconds: float) -> None:
    """Hang up on clients for a while, so that they learn that nobody is serving."""
    deadline = time.monotonic() + seconds
    with socket.socket(fileno=os.dup(control)) as listener:
        while select.select([listener], [], [], max(deadline - time.monotonic(), 0))[0] and time.monotonic() < deadline:
            with contextlib.suppress(OSError):
                listener.accept()[0].close()


def split_address(listen: str) -> tuple[str, int]:
    host, _, port = listen.strip().rpartition(":")
    if not port.isascii() or not port.isdigit() or int(port) > 65535:
        raise Error(f"cannot listen on {listen!r}: give PORT or HOST:PORT, such as 127.0.0.1:9417")
    return host.strip("[]") or "127.0.0.1", int(port)


def open_http(listen: str) -> int:
    host, port = split_address(listen)
    try:
        family = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0][0]
        return socket.create_server((host, port), family=family).detach()
    except (OSError, UnicodeError) as error:
        raise Error(f"cannot listen on {listen}: {error.args[-1]}; give another --listen") from error


def _connection(layout: CacheLayout, stored: list[tuple[str, int]]) -> tuple[str, int | None]:
    session = os.urandom(8).hex()
    if os.geteuid() != 0:
        return session, None
    for name, descriptor in stored:
        if device.is_connected(descriptor) and str(layout.fuse) in syscalls.mount_points():
            return name, descriptor
        systemd.notify(f"FDSTOREREMOVE=1\nFDNAME={name}")
        os.close(descriptor)
    syscalls.detach(layout.fuse)
    layout.fuse.mkdir(mode=0o700, exist_ok=True)
    descriptor = device.mount_as_root(layout.fuse)
    systemd.notify(f"FDSTORE=1\nFDNAME={session}", descriptor)
    return session, descriptor
