"""Serves a FUSE connection that another process may have served before: reads requests, and sends their replies."""

import errno
import functools
import itertools
import os
from collections.abc import Callable

import trio

from cache_tiers.disk.partial import Slice
from cache_tiers.tasks import blocking, together
from casfs.fuse.handlers import Handlers, Later, Reply
from casfs.fuse.journal import Journal
from casfs.fuse.replies import Replies
from casfs.fuse.wire import UNANSWERED, Request

_BATCH = 64
_SHORT = 128 << 10
"""The kernel copies a reply as it is written. A longer one than this gets a thread, so that copies use every core."""


class Session:
    """The process may end at any moment. The kernel then resends unanswered requests, or the journal has them."""

    _nursery: trio.Nursery

    def __init__(self, journal: Journal, handlers: Handlers, threads: int = 0) -> None:
        """A connection for large files is read by `threads`, which answer a sequential reader without the trio loop."""
        self._journal = journal
        self._handlers = handlers
        self._threads = threads
        self._replies = Replies(journal.connection)
        self._token = trio.lowlevel.current_trio_token()

    async def serve(self, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        """Return when the file system is unmounted."""
        os.set_blocking(self._journal.connection, bool(self._threads))
        async with trio.open_nursery() as self._nursery:
            self._nursery.start_soon(self._handlers.free_the_killed)
            for slot in self._journal.take_over():
                self._answer(slot)
            task_status.started()
            try:
                in_thread = functools.partial(blocking, self._read_in_thread)
                await (together(*[in_thread] * self._threads) if self._threads else self._read())
            except OSError as error:
                # Any other failure ends this process, so that the next one answers those who wait.
                if error.errno not in (errno.ENODEV, errno.ECONNABORTED):
                    raise
            self._nursery.cancel_scope.cancel()

    async def _read(self) -> None:
        while True:
            await trio.lowlevel.wait_readable(self._journal.connection)
            for slot in itertools.islice(iter(self._journal.read, None), _BATCH):
                self._answer(slot)

    def _read_in_thread(self) -> None:
        while True:
            if (slot := self._journal.read()) is not None:
                request = Request.decode(slot)
                if (data := self._handlers.streamed(request)) and self._replies.send_slice(request.unique, data):
                    self._journal.release(slot)
                else:
                    self._token.run_sync_soon(self._answer, slot)

    def _answer(self, slot: memoryview) -> None:
        request = Request.decode(slot)
        if request.opcode in UNANSWERED:
            self._journal.release(slot)
        else:
            self._send(slot, request.unique, self._handlers.answer(request))

    async def _send_later(self, slot: memoryview, unique: int, reply: Later) -> None:
        self._send(slot, unique, await reply)

    def _send(self, slot: memoryview, unique: int, reply: Reply | Later) -> None:
        if isinstance(reply, bytes | bytearray):
            self._replies.send(unique, [reply])
        elif isinstance(reply, int):
            self._replies.send(unique, error=reply)
        elif isinstance(reply, list):
            return self._in_thread(slot, functools.partial(self._send_pieces, unique, reply))
        elif isinstance(reply, Slice):
            if not (reply.length <= _SHORT and (data := reply.read_cached())):
                return self._in_thread(slot, functools.partial(self._replies.send_slice, unique, reply))
            self._replies.send(unique, [data])
        else:
            return self._nursery.start_soon(self._send_later, slot, unique, reply)
        self._journal.release(slot)

    def _send_pieces(self, unique: int, pieces: list[memoryview]) -> bool:
        self._replies.send(unique, pieces)
        return True

    def _in_thread(self, slot: memoryview, send: Callable[[], bool]) -> None:
        """Send a reply from a thread. Only if `send` cannot answer does the request come back, to be started afresh."""

        def run() -> None:
            if send():
                self._journal.release(slot)
            else:
                self._token.run_sync_soon(self._answer, slot)

        trio.lowlevel.start_thread_soon(run, lambda outcome: outcome.unwrap())
