"""Opens what the supervisor keeps open: the locks, the FUSE connections, the control socket and the HTTP port."""

import contextlib
import errno
import fcntl
import os
import socket
import time
from pathlib import Path

from cache_tiers.errors import Error
from casfs import syscalls
from casfs.cache_layout import CacheLayout, find_state
from casfs.control import protocol
from casfs.daemon import systemd
from casfs.daemon.config import Resources
from casfs.fuse import device
from casfs.fuse.journal import create_journal

LARGE, JOURNAL = "-large", "-journal"
"""The suffixes of the names under which systemd stores the FUSE connection for large files, and the journal."""


def acquire(layout: CacheLayout) -> Resources:
    stored = systemd.stored_descriptors()
    layout.claim()
    # The processes of a daemon that was just killed or shut down take a moment to go.
    directory = _lock(layout, layout.root, seconds=3)
    resources = Resources(
        _lock(layout, layout.lock, seconds=3), -1, os.urandom(8).hex(), os.getpid(), directory=directory
    )
    resources.state = None if layout.needs_upgrade else str(layout.state)
    _adopt(layout, resources, dict(stored))
    try:
        resources.control = open_control(layout, resources)
    except OSError:
        if not resources.served:
            raise
        # Reads matter more than commands, so go on with a socket that no command can find until the state is writable.
        with socket.create_server("", family=socket.AF_UNIX) as nameless:
            resources.control, resources.socket_inode = nameless.detach(), 0
    # On a full disk the daemon must start all the same.
    with contextlib.suppress(OSError):
        _sign(layout)
    return resources


def leave_cache(old: CacheLayout, resources: Resources) -> CacheLayout:
    """Move the state, the lock and the control socket out of a version 1 cache. Return the new layout."""
    from casfs.daemon.upgrade import move_state

    new = CacheLayout(old.root, find_state(old.root))
    new.claim()
    with contextlib.ExitStack() as undo:
        undo.callback(os.close, lock := _lock(new, new.lock))
        undo.callback(os.close, control := open_control(new, resources))
        _sign(new)
        move_state(old, new)
        undo.pop_all()
    os.close(resources.lock)
    os.close(resources.control)
    resources.lock, resources.control, resources.state = lock, control, str(new.state)
    return new


def keep_cache(layout: CacheLayout, resources: Resources) -> None:
    """Lock and mark the cache again if it has been emptied or removed."""
    if resources.directory is None or not _is_at(resources.directory, layout.root):
        layout.root.mkdir(mode=0o700, exist_ok=True)
        layout.root.chmod(0o700)
        gone, resources.directory = resources.directory, _lock(layout, layout.root)
        if gone is not None:
            os.close(gone)
    if not layout.marker.exists():
        layout.mark_cache()
    # Workers and containers that began under a version 1 cache look for the socket here.
    if not os.path.lexists(link := layout.root / layout.socket.name):
        link.symlink_to(layout.socket)


def connect(layout: CacheLayout, resources: Resources) -> None:
    """Open the FUSE connections that are not open yet."""
    if os.geteuid() != 0:
        return
    if resources.fuse is None:
        resources.fuse = _mount(layout.fuse, resources.session, spliced=False)
    if resources.journal is None:
        resources.journal = create_journal()
        systemd.notify(f"FDSTORE=1\nFDNAME={resources.session}{JOURNAL}", resources.journal)
    if resources.large_fuse is None:
        # A failure is not fatal: large files then go through the first connection, more slowly.
        with contextlib.suppress(Error, OSError):
            resources.large_fuse = _mount(layout.large_fuse, resources.session + LARGE, spliced=True)


def release(layout: CacheLayout) -> None:
    with contextlib.suppress(OSError):  # The file system may have turned read-only.
        layout.socket.unlink(missing_ok=True)
        layout.pid.unlink(missing_ok=True)
        layout.set_supervised(False)
        (layout.root / layout.socket.name).unlink(missing_ok=True)
    syscalls.detach(layout.fuse)
    syscalls.detach(layout.large_fuse)


def open_control(layout: CacheLayout, resources: Resources) -> int:
    layout.socket.unlink(missing_ok=True)
    with socket.socket(socket.AF_UNIX) as control, protocol.socket_address(layout.state) as address:
        control.bind(address)
        layout.socket.chmod(0o600)
        control.listen(4096)
        resources.socket_inode = layout.socket.stat().st_ino
        return control.detach()


def has_control(layout: CacheLayout, resources: Resources) -> bool:
    """Whether commands reach the socket that this process opened last, or inherited."""
    try:
        return resources.socket_inode == layout.socket.stat().st_ino
    except OSError:
        return False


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


def _lock(layout: CacheLayout, path: Path, seconds: float = 0) -> int:
    try:
        lock = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
    except OSError as error:
        if error.errno not in (errno.EISDIR, errno.EROFS):
            raise
        lock = os.open(path, os.O_RDONLY)
    deadline = time.monotonic() + seconds
    while True:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return lock
        except BlockingIOError:
            if time.monotonic() > deadline:
                os.close(lock)
                raise Error(
                    f"a daemon is already running for the cache {layout.root}: run `casfs shutdown` first, "
                    "or put the settings in its config.toml and run `casfs daemon --reload`"
                ) from None
            time.sleep(0.02)


def _is_at(descriptor: int, path: Path) -> bool:
    return path.exists() and os.path.samestat(os.fstat(descriptor), path.stat())


def _sign(layout: CacheLayout) -> None:
    layout.pid.write_text(f"{os.getpid()}\n")
    layout.set_supervised(systemd.supervised())


def _adopt(layout: CacheLayout, resources: Resources, stored: dict[str, int]) -> None:
    """Take the connections that systemd has kept, if they still work."""

    def take(name: str, point: Path) -> int | None:
        works = name in stored and device.is_connected(stored[name]) and str(point) in syscalls.mount_points()
        return stored.pop(name) if works else None

    for name in [name for name in stored if not name.endswith((LARGE, JOURNAL))]:
        if (fuse := take(name, layout.fuse)) is not None:
            resources.session, resources.fuse, resources.large_fuse = name, fuse, take(name + LARGE, layout.large_fuse)
            resources.served = True
            if resources.large_fuse is not None:  # A new connection must not meet the requests of an old one.
                resources.journal = stored.pop(name + JOURNAL, None)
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
