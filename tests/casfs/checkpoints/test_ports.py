"""The bash connector, run on the host: the images that the other tests restore have only nc."""

import socket
import subprocess

import pytest

from casfs.checkpoints.ports import _CONNECTORS


@pytest.mark.parametrize("closer", ["client", "server"])
def test_bash_carries_both_ways_and_ends_with_either_side(closer):
    client, theirs = socket.socketpair()
    with socket.create_server(("127.0.0.1", 0)) as listener, client:
        command = ["bash", "-c", _CONNECTORS["bash"], str(listener.getsockname()[1])]
        with theirs:
            carrier = subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=subprocess.DEVNULL)
        with listener.accept()[0] as server:
            client.sendall(b"question")
            assert server.recv(100) == b"question"
            server.sendall(b"answer")
            assert client.recv(100) == b"answer"
            closing, other = (client, server) if closer == "client" else (server, client)
            closing.close()
            assert other.recv(100) == b""
        carrier.wait(10)
