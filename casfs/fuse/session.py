"""Serves a FUSE connection that another process may have served before."""

import errno
import os
import socket

import pyfuse3
import trio

from casfs.fuse import device
from casfs.fuse.direct import Direct
from casfs.fuse.handlers import Handlers
from casfs.fuse.journal import Journal


class Session:
    """The process may end at any moment: the requests in hand are resent by the kernel, or else kept in the journal."""

    def __init__(self, journal: Journal, handlers: Handlers) -> None:
        self._journal = journal
        self._descriptor = journal.connection
        self._handlers = handlers

    async def serve(self, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        """Return when the file system is unmounted."""
        await self._attach()  # Notifications go through libfuse in either case.
        resent = device.resend(self._descriptor)
        task_status.started()
        if not resent:
            direct = Direct(self._descriptor, self._handlers)
            return await self._journal.serve(direct.answer, direct.answer_at_once)
        # A request that is withdrawn between poll and read would block the whole process until the next one comes.
        # Not blocking ends pyfuse3's loop instead, and the requests that it had are resent.
        os.set_blocking(self._descriptor, False)
        ended = False
        while not ended:
            try:
                await pyfuse3.main(min_tasks=8, max_tasks=2 * device.MAX_BACKGROUND)
                ended = True
            except* OSError as group:
                if any(getattr(error, "errno", None) != errno.EAGAIN for error in group.exceptions):
                    raise
                device.resend(self._descriptor)

    async def _attach(self) -> None:
        """libfuse answers EIO until it has seen INIT, so start it on a socket, and then swap in the real descriptor."""
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with ours:
            number = theirs.detach()
            pyfuse3.init(self._handlers, f"/dev/fd/{number}", set())
            ours.send(device.made_up_init())
            async with trio.open_nursery() as nursery:
                nursery.start_soon(pyfuse3.main)
                await trio.lowlevel.wait_readable(ours)
                nursery.cancel_scope.cancel()
            os.dup2(self._descriptor, number, inheritable=False)
