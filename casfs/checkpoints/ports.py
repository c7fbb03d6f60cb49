"""Carries the host's TCP connections into a gVisor sandbox, which can be saved only with a network of its own."""

import contextlib
import socket
import threading
import time
from collections.abc import Iterable

from cache_tiers.errors import Error
from casfs.checkpoints.sockets import parse_sockets, spell
from casfs.containers.container import Container
from casfs.containers.rendezvous import listening_in

Address = tuple[str, int]

_PATIENCE = 2.0
"""A program that binds as soon as it is restored may be a moment behind its first client."""
_ANSWER_SECONDS = 60


class Ports:
    """Does nothing for a container that has the host's network."""

    def __init__(self, container: Container) -> None:
        self._container = container
        self._listeners: dict[Address, socket.socket] = {}
        self._connections: list[threading.Thread] = []
        self.running = threading.Event()
        """Until this is set, clients wait in the listeners' queues."""

    @property
    def addresses(self) -> list[Address]:
        return sorted(self._listeners)

    def publish(self, addresses: Iterable[Address]) -> None:
        for host, port in addresses if self._container.runtime.sandboxed else ():
            if any(port == taken for _, taken in self._listeners):
                continue
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            try:
                listener = socket.create_server((host, port), family=family, dualstack_ipv6=host == "::")
            except (OSError, ValueError) as error:
                raise Error(f"cannot listen on {spell((host, port))} for the container: {error}") from error
            self._listeners[host, port] = listener
            threading.Thread(target=self._accept, args=(listener, port), daemon=True).start()

    def discover(self) -> None:
        """Publish what the container listens on now. Only a program inside can tell: this needs the image's `cat`."""
        if self._container.runtime.sandboxed:
            tables = self._container.control("exec", self._container.name, "cat", "/proc/net/tcp", "/proc/net/tcp6")
            self.publish(found.local for found in parse_sockets(tables.stdout) if found.listening)

    def close(self) -> None:
        for listener in self._listeners.values():
            listener.shutdown(socket.SHUT_RDWR)
            listener.close()
        # A container may answer and exit at once; its last words are still on their way.
        deadline = time.monotonic() + 1
        for connection in self._connections:
            connection.join(max(0, deadline - time.monotonic()))

    def _accept(self, listener: socket.socket, port: int) -> None:
        self.running.wait()
        while listener.fileno() >= 0:
            try:
                client, _ = listener.accept()
            except OSError:
                time.sleep(0.05)
                continue
            connection = threading.Thread(target=self._carry, args=(client, port), daemon=True)
            connection.start()
            self._connections = [*filter(threading.Thread.is_alive, self._connections), connection]

    def _carry(self, client: socket.socket, port: int) -> None:
        with client, contextlib.suppress(OSError), self._connect(port) as inner:
            client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            _relay(client, inner)

    def _connect(self, port: int) -> socket.socket:
        # runsc's other mode listens by itself, but on every interface, whatever address the program chose.
        deadline = time.monotonic() + _PATIENCE
        while time.monotonic() < deadline:
            with listening_in(self._container.bundle) as (address, listener):
                forward = self._container.control("port-forward", "--stream", address, self._container.name, str(port))
                if forward.returncode == 0:
                    return listener.accept()[0]
            time.sleep(0.02)
        raise ConnectionRefusedError


def _relay(client: socket.socket, inner: socket.socket) -> None:
    """runsc takes the end of input for the end of both directions, so hold it back while an answer is owed."""
    owed = False

    def upstream() -> None:
        nonlocal owed
        with contextlib.suppress(OSError):
            while data := client.recv(1 << 18):
                owed = True
                inner.sendall(data)
            if not (owed and answered.wait(_ANSWER_SECONDS)):
                inner.shutdown(socket.SHUT_RDWR)

    answered = threading.Event()
    thread = threading.Thread(target=upstream, daemon=True)
    thread.start()
    with contextlib.suppress(OSError):
        while data := inner.recv(1 << 18):
            owed = False
            client.sendall(data)
    answered.set()
    with contextlib.suppress(OSError):
        client.shutdown(socket.SHUT_RDWR)
    thread.join()
