"""Serves a FUSE connection that another process may have served before."""

import errno
import os
import socket

import pyfuse3
import trio

from casfs.fuse import device


class Session:
    def __init__(self, descriptor: int, operations: pyfuse3.Operations) -> None:
        self.resend = False
        self._descriptor = descriptor
        self._operations = operations
        self._ended = trio.Event()

    async def serve(self, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        """Return when the file system is unmounted, or after `stop`."""
        await self._attach()
        self.resend = device.resend(self._descriptor)
        # A request that is withdrawn between poll and read would block the whole process until the next one comes.
        # Not blocking ends pyfuse3's loop instead, which is harmless only when the requests in hand can be resent.
        os.set_blocking(self._descriptor, not self.resend)
        task_status.started()
        while not self._ended.is_set():
            try:
                await pyfuse3.main(min_tasks=8, max_tasks=2 * device.MAX_BACKGROUND)
                self._ended.set()
            except* OSError as group:
                if any(getattr(error, "errno", None) != errno.EAGAIN for error in group.exceptions):
                    raise
                device.resend(self._descriptor)

    async def stop(self) -> None:
        """Take no more requests. Those in hand are left to the next process if the kernel can resend them."""
        pyfuse3.terminate()
        with trio.move_on_after(0 if self.resend else 30):
            await self._ended.wait()

    async def _attach(self) -> None:
        """libfuse answers EIO until it has seen INIT, so start it on a socket, and then swap in the real descriptor."""
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with ours:
            number = theirs.detach()
            pyfuse3.init(self._operations, f"/dev/fd/{number}", set())
            ours.send(device.made_up_init())
            async with trio.open_nursery() as nursery:
                nursery.start_soon(pyfuse3.main)
                await trio.lowlevel.wait_readable(ours)
                nursery.cancel_scope.cancel()
            os.dup2(self._descriptor, number, inheritable=False)
