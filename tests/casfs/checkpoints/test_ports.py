"""The bash connector, run on the host: the images that the other tests restore have only nc."""

import socket
import sys
from types import SimpleNamespace

import pytest

from casfs.checkpoints.ports import Ports
from tools.servers import free_port, wait_until

LIKE_RUNSC = "import os, sys; os.set_blocking(1, False); os.execvp(sys.argv[1], sys.argv[1:])"


def sandbox_on_the_host(inner_port):
    def command(_exec, _name, *connector):
        return [sys.executable, "-c", LIKE_RUNSC, *connector[:-1], str(inner_port)]

    tree = SimpleNamespace(find=lambda path: path == "/bin/bash")
    return SimpleNamespace(name="box", runtime=SimpleNamespace(sandboxed=True), tree=tree, command=command)


@pytest.mark.parametrize("closer", ["client", "server"])
def test_bash_carries_both_ways_and_ends_with_either_side(closer):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(30)
        ports, address = Ports(sandbox_on_the_host(listener.getsockname()[1])), ("127.0.0.1", free_port())
        ports.publish([address])
        ports.running.set()
        with socket.create_connection(address, 30) as client, listener.accept()[0] as server:
            server.settimeout(30)
            for _ in range(3):
                client.sendall(b"question")
                assert server.recv(100) == b"question"
                server.sendall(b"answer")
                assert client.recv(100) == b"answer"
            closing, other = (client, server) if closer == "client" else (server, client)
            closing.close()
            assert other.recv(100) == b""
        wait_until(lambda: not any(each.is_alive() for each in ports._connections), "the connector to end", 10)
        ports.close()
