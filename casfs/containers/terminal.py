"""Joins our terminal to the container's. runc and crun do this themselves; runsc only hands over the descriptor."""

import contextlib
import os
import select
import socket
import termios
import threading
import tty
from collections.abc import Iterator
from pathlib import Path


class Console:
    def __init__(self) -> None:
        self._master: int | None = None

    @contextlib.contextmanager
    def listening_in(self, bundle: Path) -> Iterator[str]:
        """Yield the address of a socket for runsc to send the terminal to. Our terminal's modes are put back after."""
        with contextlib.ExitStack() as stack:
            # The address goes through a descriptor, since a socket's path may be only 107 bytes long.
            stack.callback(os.close, folder := os.open(bundle, os.O_PATH))
            address = f"/proc/{os.getpid()}/fd/{folder}/{os.urandom(6).hex()}.sock"
            listener = stack.enter_context(socket.create_server(address, family=socket.AF_UNIX))
            stack.callback(os.unlink, address)
            modes = termios.tcgetattr(0)
            thread = threading.Thread(target=self._serve, args=[listener], daemon=True)
            thread.start()
            try:
                yield address
            finally:
                listener.shutdown(socket.SHUT_RDWR)
                thread.join(2)
                with contextlib.suppress(termios.error):
                    termios.tcsetattr(0, termios.TCSADRAIN, modes)

    def resize(self) -> None:
        if (master := self._master) is not None:
            termios.tcsetwinsize(master, termios.tcgetwinsize(0))

    def _serve(self, listener: socket.socket) -> None:
        # Reading the master fails with EIO once the container has gone.
        with contextlib.suppress(OSError, termios.error), listener.accept()[0] as connection:
            for master in socket.recv_fds(connection, 4096, 1)[1]:
                self._master = master
                try:
                    self.resize()
                    tty.setraw(0, termios.TCSANOW)
                    _relay(master)
                finally:
                    self._master = None
                    os.close(master)


def _relay(master: int) -> None:
    routes = {0: master, master: 1}
    while master in routes:
        for source in select.select(list(routes), [], [])[0]:
            if not (data := os.read(source, 1 << 16)):
                del routes[source]
            while data:
                data = data[os.write(routes[source], data) :]
