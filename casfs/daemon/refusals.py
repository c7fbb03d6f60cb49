"""What the supervisor answers while no serving process can start, so that nobody waits for one without end."""

import contextlib
import functools
import os
import select
import socket
import time
from collections.abc import Callable

from casfs.daemon.config import Resources
from casfs.fuse import device

REASON = "the serving process cannot start: see the daemon's log"
_UNHEALTHY = f"HTTP/1.1 503 Service Unavailable\r\nConnection: close\r\nContent-Length: {len(REASON)}\r\n\r\n{REASON}"


def refuse(resources: Resources, seconds: float, reads: bool) -> None:
    """For this long, hang up on commands, answer 503 on the HTTP port and, with `reads`, fail reads."""
    answers: dict[int, Callable[[int], None]] = {resources.control: functools.partial(_answer, b"")}
    if resources.http is not None:
        answers[resources.http] = functools.partial(_answer, _UNHEALTHY.encode())
    for descriptor in (resources.fuse, resources.large_fuse):
        if reads and descriptor is not None and device.is_connected(descriptor):
            device.resend(descriptor)
            answers[descriptor] = device.fail_request
    for descriptor in answers:
        os.set_blocking(descriptor, False)
    deadline = time.monotonic() + seconds
    while (left := deadline - time.monotonic()) > 0:
        for descriptor in select.select(list(answers), [], [], left)[0]:
            with contextlib.suppress(OSError):
                answers[descriptor](descriptor)


def _answer(text: bytes, listening: int) -> None:
    with socket.socket(fileno=os.dup(listening)) as listener, listener.accept()[0] as connection:
        if text:
            connection.settimeout(0.1)
            connection.recv(1 << 16)  # Closing with the request unread would reset the connection.
            connection.sendall(text)
