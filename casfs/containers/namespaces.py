"""Work in other namespaces. It is done in a thread that then ends, so that the process stays in its own."""

import contextlib
import fcntl
import os
import socket
import struct
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from casfs import syscalls

T = TypeVar("T")

_NEW_MOUNTS, _NEW_UTS, _NEW_IPC, _NEW_NET = 0x20000, 0x4000000, 0x8000000, 0x40000000
_NO_SYMLINKS, _RECURSIVE, _ALL_PRIVATE = 0x100, 0x4000, 0x44000
_SET_INTERFACE_FLAGS, _UP = 0x8914, 1


def _in_thread(work: Callable[[], T]) -> T:
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(work).result()


def inside(path: str, work: Callable[[], T]) -> T:
    def entered() -> T:
        with open(path, "rb") as namespace:
            syscalls.enter_namespace(namespace.fileno())
        return work()

    return _in_thread(entered)


@contextlib.contextmanager
def empty_pod() -> Iterator[dict[str, str]]:
    """Yield the paths of new namespaces like a sandbox's, by their OCI names. The network is loopback."""

    def entered() -> dict[str, str]:
        syscalls.unshare(_NEW_UTS | _NEW_IPC | _NEW_NET)
        with socket.socket() as any_socket:
            fcntl.ioctl(any_socket, _SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", _UP))
        paths = {}
        for kind, name in [("network", "net"), ("ipc", "ipc"), ("uts", "uts")]:
            held.callback(os.close, descriptor := os.open(f"/proc/thread-self/ns/{name}", os.O_RDONLY))
            paths[kind] = f"/proc/{os.getpid()}/fd/{descriptor}"
        return paths

    with contextlib.ExitStack() as held:
        yield _in_thread(entered)


def confined(folder: Path, work: Callable[[], T]) -> T:
    """No symlink or device in `folder` works meanwhile, so a running container cannot lead `work` out of it."""

    def entered() -> T:
        syscalls.unshare(_NEW_MOUNTS)
        syscalls.mount("", "/", "", _ALL_PRIVATE)
        syscalls.mount(folder, folder, "", syscalls.BIND)
        syscalls.mount("", folder, "", syscalls.REMOUNT | syscalls.BIND | syscalls.NODEV | _NO_SYMLINKS)
        return work()

    return _in_thread(entered)


def with_replaced(paths: Mapping[str, str], work: Callable[[], T]) -> T:
    """For `work` and the programs that it starts, each key of `paths` shows what is at its value."""

    def entered() -> T:
        syscalls.unshare(_NEW_MOUNTS)
        syscalls.mount("", "/", "", _ALL_PRIVATE)
        with contextlib.ExitStack() as opened:
            # All are opened first, since one may lie under a path that is replaced.
            sources = {path: os.open(paths[path], os.O_PATH) for path in sorted(paths)}
            for source in sources.values():
                opened.callback(os.close, source)
            for path, source in sources.items():
                syscalls.mount(f"/proc/self/fd/{source}", path, "", syscalls.BIND | _RECURSIVE)
        return work()

    return _in_thread(entered) if paths else work()


def make_private(point: Path) -> None:
    """Keep the mounts that are made under this one from showing in other namespaces."""
    syscalls.mount("", point, "", _ALL_PRIVATE)
