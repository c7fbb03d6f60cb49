"""Answers each kind of FUSE request from a view. Some have to wait, and a failure fails its own request alone."""

import contextlib
import errno
import functools
import os
import struct
import time
from collections.abc import Callable, Coroutine
from types import CoroutineType
from typing import Any

import structlog
import trio

from cache_tiers.counters import Counters
from cache_tiers.disk.partial import Slice
from cache_tiers.download_reader import Found
from cache_tiers.errors import Error, Unavailable
from casfs.fuse import device, wire
from casfs.fuse.killed import process_of, stuck_dying
from casfs.fuse.views import View
from casfs.fuse.wire import Opcode, Request

Reply = Found | int
"""What to send, or an error number."""
Later = Coroutine[Any, Any, Reply]

INODE_BITS = 46
"""A file handle is the inode number, with the opener's process ID in the bits above. So it survives a restart."""
_OPENER_MASK = (1 << 64 - INODE_BITS) - 1
_STREAMS = 16

log = structlog.get_logger()


class NotYet(Unavailable):
    """The image's view is still being loaded, so the request should wait for it."""

    def __init__(self, ready: trio.Event) -> None:
        super().__init__("the image's index is neither in the cache nor to be had from the store")
        self.ready = ready


class Handlers:
    def __init__(self, connection: int, view_of: Callable[[int], View], counters: Counters, timeout: float = 0) -> None:
        """A request waits `timeout` seconds for a view that is on its way."""
        self.set_long_readahead: Callable[[bool], None] = lambda long: None
        self._connection = connection
        self._view_of = view_of
        self._counters = counters
        self._timeout = timeout
        self._reading: dict[trio.CancelScope, int] = {}
        """The handle of each read that waits."""
        self._streams: list[tuple[int, Slice]] = []
        """The last reads that had a `reach`, with their inodes."""
        self._reported = 0.0
        # Other requests get ENOSYS, and the kernel stops sending them. It then opens and caches directories by itself.
        self._operations: dict[int, Callable[[Request], Reply | Later]] = {
            Opcode.LOOKUP: self._lookup,
            Opcode.GETATTR: lambda request: view_of(request.inode).attributes(request.inode).for_getattr(),
            Opcode.READLINK: lambda request: view_of(request.inode).target(request.inode),
            Opcode.OPEN: self._open,
            Opcode.READ: self._read,
            Opcode.RELEASE: lambda request: b"",
            Opcode.STATFS: lambda request: wire.STATFS,
            Opcode.GETXATTR: self._get_xattr,
            Opcode.LISTXATTR: self._list_xattrs,
            Opcode.READDIRPLUS: self._list,
        }

    def answer(self, request: Request, waited: bool = False) -> Reply | Later:
        """Answer a request at once if it need not wait, which spares most requests a task."""
        if (operation := self._operations.get(request.opcode)) is None:
            return errno.ENOSYS
        try:
            reply = operation(request)
        except NotYet as pending:
            return self._failed(request, pending) if waited else self._answer_when(pending.ready, request)
        except Exception as error:
            return self._failed(request, error)
        return self._contained(request, reply) if isinstance(reply, CoroutineType) else reply

    def streamed(self, request: Request) -> Slice | None:
        """Answer a sequential read that an earlier one has already counted. Unlike the rest, this is thread-safe."""
        if request.opcode == Opcode.READ:
            _, offset, length = wire.READ_IN.unpack_from(request.body)
            for inode, earlier in self._streams:
                if inode == request.inode and (following := earlier.followed_by(offset, length)):
                    self._counters.fuse_reads += 1
                    return following
        return None

    async def free_the_killed(self) -> None:
        """A process that is killed in a synchronous read cannot die until that read is answered."""
        before: set[trio.CancelScope] = set()
        while True:
            await trio.sleep(0.5)
            slow = {scope: self._reading[scope] >> INODE_BITS for scope in before & self._reading.keys()}
            before = set(self._reading)
            if slow:
                dying = await trio.to_thread.run_sync(stuck_dying, set(slow.values()), _OPENER_MASK)
                for scope, opener in slow.items():
                    if opener in dying:
                        scope.cancel()

    async def _answer_when(self, ready: trio.Event, request: Request) -> Reply:
        with trio.move_on_after(self._timeout):
            await ready.wait()
        reply = self.answer(request, waited=True)
        return await reply if isinstance(reply, Coroutine) else reply

    async def _contained(self, request: Request, reply: Later) -> Reply:
        try:
            return await reply
        except Exception as error:
            return self._failed(request, error)

    def _failed(self, request: Request, error: Exception) -> int:
        expected = isinstance(error, Error)
        self._counters.errors["read" if expected else "internal"] += 1
        if time.monotonic() > self._reported + 1:
            self._reported, name = time.monotonic(), Opcode(request.opcode).name.lower()
            log.error("answered EIO", request=name, error=str(error), exc_info=None if expected else error)
        return errno.EIO

    def _lookup(self, request: Request) -> Reply | Later:
        if len(name := request.body.rstrip(b"\0")) > 255:
            return errno.ENAMETOOLONG
        view = self._view_of(request.inode)
        if not (entry := view.lookup(request.inode, name)):
            return wire.NO_SUCH_NAME
        if not (is_in_next_layer := view.is_in_next_layer) or (file_id := view.content(entry.inode)) is None:
            return entry.for_lookup()

        async def unless_in_next_layer() -> Reply:
            return errno.ENOENT if await is_in_next_layer(file_id) else entry.for_lookup()

        return unless_in_next_layer()

    def _open(self, request: Request) -> Reply:
        if wire.U32.unpack_from(request.body)[0] & os.O_ACCMODE != os.O_RDONLY:
            return errno.EROFS
        inode = request.inode
        with contextlib.suppress(Error):
            push = functools.partial(device.store_pages, self._connection, inode)
            self.set_long_readahead(self._view_of(inode).opened(inode, push))
        return wire.opened(inode | (process_of(request.thread) & _OPENER_MASK) << INODE_BITS)

    def _read(self, request: Request) -> Reply | Later:
        view, inode = self._view_of(request.inode), request.inode
        return self.streamed(request) or self._read_view(view, inode, *wire.READ_IN.unpack_from(request.body))

    async def _read_view(self, view: View, inode: int, handle: int, offset: int, length: int) -> Reply:
        with trio.CancelScope() as scope:
            self._reading[scope] = handle
            try:
                found = await view.read(inode, offset, length)
            finally:
                del self._reading[scope]
            if isinstance(found, Slice) and found.reach:
                self._streams = [(inode, found), *self._streams[: _STREAMS - 1]]
            return found
        return errno.EINTR

    def _get_xattr(self, request: Request) -> Reply:
        value = dict(self._view_of(request.inode).xattrs(request.inode)).get(request.body[8:].rstrip(b"\0"))
        return errno.ENODATA if value is None else _sized(value, request)

    def _list_xattrs(self, request: Request) -> Reply:
        return _sized(b"".join(name + b"\0" for name, _ in self._view_of(request.inode).xattrs(request.inode)), request)

    def _list(self, request: Request) -> Reply:
        _, skip, room = wire.READ_IN.unpack_from(request.body)
        view, rows = self._view_of(request.inode), []
        for following, (name, inode) in enumerate(view.entries(request.inode, skip), skip + 1):
            row = view.attributes(inode).for_listing(name, following)
            if (room := room - len(row)) < 0:
                break
            rows.append(row)
        return b"".join(rows)


def _sized(value: bytes, request: Request) -> Reply:
    """A request for extended attributes that leaves no room for them asks for their size."""
    if not (room := wire.U32.unpack_from(request.body)[0]):
        return struct.pack("<I4x", len(value))
    return errno.ERANGE if room < len(value) else value
