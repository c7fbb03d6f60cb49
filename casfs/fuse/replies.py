"""Writes replies to a FUSE connection. The bytes of a file that is arriving go from the page cache by `splice`."""

import contextlib
import fcntl
import mmap
import os
from collections.abc import Sequence

from cache_tiers.digest import Buffer
from cache_tiers.disk.partial import Slice
from casfs.fuse.wire import OUT_HEADER, reply_header

_PIPE_SIZE = 1 << 20
"""The largest pipe that needs no privilege. The reply's header takes one of its pages."""


class Replies:
    """Any thread may call any method."""

    def __init__(self, connection: int) -> None:
        self._connection = connection
        self._pipes: list[tuple[int, int]] = []

    def send(self, unique: int, pieces: Sequence[Buffer] = (), error: int = 0) -> None:
        with contextlib.suppress(OSError):  # The request was withdrawn, or the connection has ended.
            os.writev(self._connection, [reply_header(unique, sum(map(len, pieces)), error), *pieces])

    def send_slice(self, unique: int, data: Slice) -> bool:
        """Return False, and leave the request unanswered, if the bytes have been evicted. May wait for the disk."""
        if self._splice(unique, data):
            return True
        if (copy := data.read_now()) is not None:
            self.send(unique, [copy])
        return copy is not None

    def _splice(self, unique: int, data: Slice) -> bool:
        if data.offset % mmap.PAGESIZE + data.length > _PIPE_SIZE - mmap.PAGESIZE or not (pipe := self._take_pipe()):
            return False
        with contextlib.suppress(OSError):
            os.write(pipe[1], reply_header(unique, data.length))
            with data.spliced_into(pipe[1]) as whole:
                if whole:
                    os.splice(pipe[0], self._connection, OUT_HEADER.size + data.length)
                    self._pipes.append(pipe)
                    return True
        for end in pipe:  # The pipe still holds part of a reply.
            os.close(end)
        return False

    def _take_pipe(self) -> tuple[int, int] | None:
        with contextlib.suppress(IndexError):
            return self._pipes.pop()
        try:
            pipe = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        except OSError:
            return None
        with contextlib.suppress(OSError):
            fcntl.fcntl(pipe[1], fcntl.F_SETPIPE_SZ, _PIPE_SIZE)
        return pipe
