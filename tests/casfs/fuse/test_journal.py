import errno
import os

import pytest

from cache_tiers.counters import Counters
from casfs.fuse.handlers import Handlers
from casfs.fuse.journal import Journal, create_journal
from casfs.fuse.session import Session


async def serve_until_reading_fails(number, monkeypatch):
    def readv(*_):
        raise OSError(number, os.strerror(number))

    connection, other_end = os.pipe()
    memory = create_journal()
    os.write(other_end, b"x")
    monkeypatch.setattr(os, "readv", readv)
    try:
        await Session(Journal(connection, memory), Handlers(connection, None, Counters())).serve()
    finally:
        for descriptor in (connection, other_end, memory):
            os.close(descriptor)


@pytest.mark.parametrize("number", [errno.ENODEV, errno.ECONNABORTED])
async def test_serving_ends_with_the_connection(number, monkeypatch):
    await serve_until_reading_fails(number, monkeypatch)


async def test_another_failure_is_not_taken_for_the_end_of_the_connection(monkeypatch):
    with pytest.RaisesGroup(pytest.RaisesExc(OSError, match="Cannot allocate memory")):
        await serve_until_reading_fails(errno.ENOMEM, monkeypatch)
