"""systemd's readiness notices, and its descriptor store, in which the FUSE connection outlives the whole service."""

import contextlib
import os
import socket

_FIRST_DESCRIPTOR = 3


def supervised() -> bool:
    return "NOTIFY_SOCKET" in os.environ


def notify(message: str, descriptor: int | None = None) -> None:
    if not (address := os.environ.get("NOTIFY_SOCKET")):
        return
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as channel, contextlib.suppress(OSError):
        channel.connect("\0" + address[1:] if address.startswith("@") else address)
        socket.send_fds(channel, [message.encode()], [] if descriptor is None else [descriptor])


def has_stored_descriptors() -> bool:
    return os.environ.get("LISTEN_PID") == str(os.getpid()) and os.environ.get("LISTEN_FDS", "0") != "0"


def stored_descriptors() -> list[tuple[str, int]]:
    """Take what an earlier run of this service left, with the names that it gave."""
    ours = os.environ.pop("LISTEN_PID", None) == str(os.getpid())
    count = int(os.environ.pop("LISTEN_FDS", "0")) if ours else 0
    names = os.environ.pop("LISTEN_FDNAMES", "").split(":")
    stored = list(zip(names, range(_FIRST_DESCRIPTOR, _FIRST_DESCRIPTOR + count), strict=False))
    for _, descriptor in stored:
        os.set_inheritable(descriptor, False)
    return stored
