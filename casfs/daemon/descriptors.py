"""Opens what the holder holds: the cache's lock, the FUSE connections, the control socket and the HTTP port."""

import contextlib
import fcntl
import os
import select
import socket
import time
from pathlib import Path

from cache_tiers.errors import Error
from casfs import syscalls
from casfs.cache_layout import CacheLayout
from casfs.control import protocol
from casfs.daemon import systemd
from casfs.daemon.config import Held
from casfs.fuse import device

LARGE, JOURNAL = "-large", "-journal"
"""The suffixes of the names under which systemd stores the FUSE connection for large files, and the journal."""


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
    held = Held(lock, open_control(layout), os.urandom(8).hex(), os.getpid())
    _adopt(layout, held, dict(stored))
    # On a full disk the daemon must start all the same.
    with contextlib.suppress(OSError):
        layout.pid.write_text(f"{os.getpid()}\n")
        layout.set_supervised(systemd.supervised())
    return held


def connect(layout: CacheLayout, held: Held) -> None:
    """Open the FUSE connections that are not held yet. A holder that an earlier release started has only the first."""
    if os.geteuid() != 0:
        return
    if held.fuse is None:
        held.fuse = _mount(layout.fuse, held.session, spliced=False)
    if held.journal is None:
        held.journal = device.create_journal()
        systemd.notify(f"FDSTORE=1\nFDNAME={held.session}{JOURNAL}", held.journal)
    if held.large_fuse is None:
        # A failure is not fatal: large files then go through the first connection, more slowly.
        with contextlib.suppress(Error, OSError):
            held.large_fuse = _mount(layout.large_fuse, held.session + LARGE, spliced=True)


def release(layout: CacheLayout) -> None:
    layout.socket.unlink(missing_ok=True)
    layout.pid.unlink(missing_ok=True)
    layout.set_supervised(False)
    syscalls.detach(layout.fuse)
    syscalls.detach(layout.large_fuse)


def open_control(layout: CacheLayout) -> int:
    layout.socket.unlink(missing_ok=True)
    with socket.socket(socket.AF_UNIX) as control, protocol.socket_address(layout.root) as address:
        control.bind(address)
        layout.socket.chmod(0o600)
        control.listen(4096)
        return control.detach()


def hang_up_on_clients(control: int, seconds: float) -> None:
    """Close each new connection for a while, so that commands fail instead of waiting for a server."""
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


def _adopt(layout: CacheLayout, held: Held, stored: dict[str, int]) -> None:
    """Take the connections that systemd has kept, if they still work."""

    def take(name: str, point: Path) -> int | None:
        works = name in stored and device.is_connected(stored[name]) and str(point) in syscalls.mount_points()
        return stored.pop(name) if works else None

    for name in [name for name in stored if not name.endswith((LARGE, JOURNAL))]:
        if (fuse := take(name, layout.fuse)) is not None:
            held.session, held.fuse, held.large_fuse = name, fuse, take(name + LARGE, layout.large_fuse)
            if held.large_fuse is not None:  # A new connection must not meet the requests of an old one.
                held.journal = stored.pop(name + JOURNAL, None)
            break
    for name, descriptor in stored.items():
        systemd.notify(f"FDSTOREREMOVE=1\nFDNAME={name}")
        os.close(descriptor)


def _mount(point: Path, name: str, spliced: bool) -> int:
    syscalls.detach(point)
    point.mkdir(mode=0o700, exist_ok=True)
    descriptor = device.mount_as_root(point, spliced)
    systemd.notify(f"FDSTORE=1\nFDNAME={name}", descriptor)
    return descriptor
