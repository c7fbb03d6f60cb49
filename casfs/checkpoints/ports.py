"""Carries the host's TCP connections into a gVisor sandbox, which can be saved only with a network of its own.

Each goes through a program of the image. `runsc port-forward` and user-mode networks need `--network=sandbox`, which
runsc 20240729 refuses on recent kernels: it takes any namespace that has net.core.rmem_default for the host's.
"""

import contextlib
import socket
import subprocess
import threading
import time
from collections.abc import Iterable

from cache_tiers.errors import Error
from casfs.checkpoints.sockets import format_address, parse_sockets
from casfs.containers.container import Container

Address = tuple[str, int]

# Each joins its streams to the port $0. They retry: a program that binds once restored may be behind its first client.
_CONNECTORS = {
    "bash": """
        for try in {1..100}; do exec 3<>/dev/tcp/127.0.0.1/$0 && break; sleep 0.05; done
        cat <&3 & cat <&0 >&3 & wait -n; kill $(jobs -p); wait""",
    "nc": "for try in $(seq 100); do nc 127.0.0.1 $0 && break; sleep 0.05; done",
}
_ANSWER_SECONDS = 60


class Ports:
    """Does nothing for a container that has the host's network."""

    def __init__(self, container: Container) -> None:
        self._container = container
        self._listeners: dict[Address, socket.socket] = {}
        self._connector: list[str] = []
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
            self._connector = self._connector or self._find_connector()
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            try:
                listener = socket.create_server((host, port), family=family, dualstack_ipv6=host == "::")
            except (OSError, ValueError) as error:
                raise Error(f"cannot listen on {format_address((host, port))} for the container: {error}") from error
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
        # A container may answer and exit at once; its answer may still be on its way.
        deadline = time.monotonic() + 1
        for connection in self._connections:
            connection.join(max(0, deadline - time.monotonic()))

    def _find_connector(self) -> list[str]:
        for program, script in _CONNECTORS.items():
            if any(self._container.tree.find(f"{folder}/{program}") for folder in ("/bin", "/usr/bin")):
                return [program if program == "bash" else "sh", "-c", script]
        raise Error("under runsc, a checkpoint that listens needs bash or nc in the image: add one, or use runc")

    def _accept(self, listener: socket.socket, port: int) -> None:
        self.running.wait()
        while listener.fileno() >= 0:
            try:
                client, _ = listener.accept()
            except OSError:
                time.sleep(0.05)
                continue
            connection = threading.Thread(target=self._forward, args=(client, port), daemon=True)
            connection.start()
            self._connections = [*filter(threading.Thread.is_alive, self._connections), connection]

    def _forward(self, client: socket.socket, port: int) -> None:
        with client, contextlib.suppress(OSError):
            client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            command = self._container.command("exec", self._container.name, *self._connector, str(port))
            # runsc makes each stream non-blocking as it takes it. Given one socket twice, the connector would see that.
            (inward, stdin), (outward, stdout) = socket.socketpair(), socket.socketpair()
            with inward, outward:
                with stdin, stdout:
                    connector = subprocess.Popen(
                        command,
                        stdin=stdin.fileno(),
                        stdout=stdout.fileno(),
                        stderr=subprocess.DEVNULL,
                        start_new_session=True,
                    )
                _relay(client, inward, outward)
            connector.wait()


def _relay(client: socket.socket, inward: socket.socket, outward: socket.socket) -> None:
    """A connector may close both directions when its input ends, so that end is held back while an answer is owed."""
    owed = False

    def upstream() -> None:
        nonlocal owed
        with contextlib.suppress(OSError):
            while data := client.recv(1 << 18):
                owed = True
                inward.sendall(data)
            if not (owed and answered.wait(_ANSWER_SECONDS)):
                inward.shutdown(socket.SHUT_RDWR)
                outward.shutdown(socket.SHUT_RDWR)

    answered = threading.Event()
    thread = threading.Thread(target=upstream, daemon=True)
    thread.start()
    with contextlib.suppress(OSError):
        while data := outward.recv(1 << 18):
            owed = False
            client.sendall(data)
    answered.set()
    with contextlib.suppress(OSError):
        client.shutdown(socket.SHUT_RDWR)
    thread.join()
