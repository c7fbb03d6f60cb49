"""Private namespaces for one thread, so that a run leaves no mount on the machine and opens no port on its network."""

import contextlib
import ctypes
import subprocess
from collections.abc import Iterator
from unittest import mock

_CLONE_NEWNS = 0x20000
_CLONE_NEWNET = 0x40000000


def _libc(function: str, *arguments: int) -> None:
    if getattr(ctypes.CDLL(None, use_errno=True), function)(*arguments):  # os has these from Python 3.12
        raise OSError(ctypes.get_errno(), "cannot change namespaces, which takes root")


def enter_private_mounts() -> None:
    """Move this thread, and every process that it starts from now on, into a new mount namespace."""
    _libc("unshare", _CLONE_NEWNS)
    subprocess.run(["mount", "--make-rprivate", "/"], check=True)


@contextlib.contextmanager
def _returning() -> Iterator[None]:
    """reqwest connects from threads of its own, which stay on the network they began on. So urllib3 reads meanwhile."""
    from cache_tiers.stores.transport.reqwest_client import ReqwestClient, Unsuitable

    refusing = mock.Mock(side_effect=Unsuitable)
    with open("/proc/thread-self/ns/net") as own, mock.patch.multiple(ReqwestClient, __init__=refusing, send=refusing):
        try:
            yield
        finally:
            _libc("setns", own.fileno(), _CLONE_NEWNET)


@contextlib.contextmanager
def network_of(pid: int) -> Iterator[None]:
    """Put this thread, and what it starts meanwhile, on another process's network."""
    with _returning(), open(f"/proc/{pid}/ns/net") as theirs:
        _libc("setns", theirs.fileno(), _CLONE_NEWNET)
        yield


@contextlib.contextmanager
def private_network() -> Iterator[None]:
    """Put this thread, and what it starts meanwhile, on a new network that has only loopback."""
    with _returning():
        _libc("unshare", _CLONE_NEWNET)
        subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
        yield
