"""Joins our terminal to the container's. runc and crun do this themselves; runsc only hands over the descriptor."""

import contextlib
import os
import select
import socket
import termios
import threading
import tty
from pathlib import Path
from typing import ClassVar

from casfs.containers.rendezvous import listening_in


class Console:
    _masters: ClassVar[set[int]] = set()

    def __init__(self, bundle: Path) -> None:
        self._exits = contextlib.ExitStack()
        self.address, self._listener = self._exits.enter_context(listening_in(bundle))
        self._modes = termios.tcgetattr(0)
        self._thread = threading.Thread(target=self._serve, daemon=True)

    def __enter__(self) -> "Console":
        self._thread.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._listener.shutdown(socket.SHUT_RDWR)
        self._thread.join(2)
        self._exits.close()
        with contextlib.suppress(termios.error):
            termios.tcsetattr(0, termios.TCSADRAIN, self._modes)

    @classmethod
    def resize_all(cls) -> None:
        for master in list(cls._masters):
            termios.tcsetwinsize(master, termios.tcgetwinsize(0))

    def _serve(self) -> None:
        # Reading the master fails with EIO once the container has gone.
        with contextlib.suppress(OSError, termios.error), self._listener.accept()[0] as connection:
            for master in socket.recv_fds(connection, 4096, 1)[1]:
                self._masters.add(master)
                try:
                    self.resize_all()
                    tty.setraw(0, termios.TCSANOW)
                    _relay(master)
                finally:
                    self._masters.discard(master)
                    os.close(master)


def _relay(master: int) -> None:
    routes = {0: master, master: 1}
    while master in routes:
        for source in select.select(list(routes), [], [])[0]:
            if not (data := os.read(source, 1 << 16)):
                del routes[source]
            while data:
                data = data[os.write(routes[source], data) :]
