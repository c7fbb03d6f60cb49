"""A Unix socket on which a runtime can call us back."""

import contextlib
import os
import socket
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def listening_in(folder: Path) -> Iterator[tuple[str, socket.socket]]:
    """The address goes through a descriptor, since a socket's path may be only 107 bytes long."""
    with contextlib.ExitStack() as stack:
        stack.callback(os.close, descriptor := os.open(folder, os.O_PATH))
        address = f"/proc/{os.getpid()}/fd/{descriptor}/{os.urandom(6).hex()}.sock"
        listener = stack.enter_context(socket.create_server(address, family=socket.AF_UNIX))
        stack.callback(os.unlink, address)
        yield address, listener
