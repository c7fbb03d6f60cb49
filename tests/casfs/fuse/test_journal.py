"""The loop that reads FUSE requests. A packet socket stands in for /dev/fuse: each read gives one request."""

import errno
import os
import socket
from unittest import mock

import pytest
import trio

from cache_tiers.counters import Counters
from casfs.fuse import device
from casfs.fuse.handlers import Handlers
from casfs.fuse.journal import Journal, create_journal
from casfs.fuse.session import Session
from casfs.fuse.wire import IN_HEADER, Request

UNKNOWN_OPCODE = 999


class Connection:
    def __init__(self, kernel, ours, memory):
        self.kernel, self.descriptor, self.memory = kernel, ours.fileno(), memory

    def ask(self, unique):
        header = bytearray(IN_HEADER.size)
        header[:16] = b"".join(
            n.to_bytes(size, "little") for n, size in [(len(header), 4), (UNKNOWN_OPCODE, 4), (unique, 8)]
        )
        self.kernel.send(header)

    def journal(self):
        return Journal(self.descriptor, self.memory)

    def session(self):
        return Session(self.journal(), Handlers(self.descriptor, None, Counters()))


@pytest.fixture
def connection(monkeypatch):
    monkeypatch.setattr(device, "resend", lambda _: False)  # As before Linux 6.9.
    kernel, ours = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with kernel, ours, open(create_journal(), "rb") as memory:
        yield Connection(kernel, ours, memory.fileno())


def test_the_next_process_gets_the_requests_that_were_not_answered(connection):
    first = connection.journal()
    assert first.take_over() == []
    for unique in (1, 2, 3):
        connection.ask(unique)
    first.release([first.read() for _ in range(3)][1])
    assert [Request.decode(slot).unique for slot in connection.journal().take_over()] == [1, 3]


async def serve_one_request_and_then_fail(connection, number, nursery):
    """Have a session answer one request, and fail its next read with this errno. Return that error, if it came."""

    async def ask():
        connection.ask(7)
        await trio.lowlevel.wait_readable(connection.kernel)
        assert int.from_bytes(connection.kernel.recv(100)[8:16], "little") == 7
        readv.side_effect = OSError(number, os.strerror(number))
        connection.ask(8)

    with mock.patch("os.readv", wraps=os.readv) as readv, trio.fail_after(20):
        nursery.start_soon(ask)
        await connection.session().serve()
    return readv.side_effect


@pytest.mark.parametrize("number", [errno.ENODEV, errno.ECONNABORTED])
async def test_serving_ends_with_the_connection_and_not_before(connection, number, nursery):
    assert (await serve_one_request_and_then_fail(connection, number, nursery)).errno == number


async def test_another_failure_is_not_taken_for_the_end_of_the_connection(connection, nursery):
    with pytest.RaisesGroup(pytest.RaisesExc(OSError, match="Cannot allocate memory")):
        await serve_one_request_and_then_fail(connection, errno.ENOMEM, nursery)
