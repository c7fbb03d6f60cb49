"""A network namespace with only a loopback interface, from which gVisor sets up a network that it can save."""

import contextlib
import ctypes
import fcntl
import os
import socket
import struct
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

_CLONE_NEWNET = 0x40000000
_SIOCSIFFLAGS = 0x8914
_IFF_UP = 1


@contextlib.contextmanager
def loopback_namespace() -> Iterator[str]:
    """Give the namespace's path. runsc could make one itself, but would leave the interface down."""
    # A namespace belongs to a thread, so one that is about to end makes it.
    with ThreadPoolExecutor(1) as thread:
        descriptor = thread.submit(_create).result()
    try:
        yield f"/proc/{os.getpid()}/fd/{descriptor}"
    finally:
        os.close(descriptor)


def _create() -> int:
    if ctypes.CDLL(None, use_errno=True).unshare(_CLONE_NEWNET):
        raise OSError(f"cannot make a network namespace: {os.strerror(ctypes.get_errno())}")
    with socket.socket() as handle:
        fcntl.ioctl(handle, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
    return os.open("/proc/thread-self/ns/net", os.O_RDONLY)
