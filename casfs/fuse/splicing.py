"""Serves the second FUSE connection, which has only large data files, and splices their bytes from the disk tier.

pyfuse3 copies each reply while it holds the interpreter's lock, which starves the download's threads and halves the
rate. So this reads /dev/fuse itself, for the few requests that overlay makes of a data-only layer, and hands them to
the same handlers.
"""

import contextlib
import errno
import fcntl
import os
import struct
from collections import deque
from types import SimpleNamespace
from typing import Any, cast

from pyfuse3 import EntryAttributes, FileHandleT, FUSEError, InodeT

from cache_tiers.counters import Counters
from cache_tiers.disk.partial import Slice
from cache_tiers.tasks import blocking
from casfs.fuse.device import IN_HEADER, OUT_HEADER
from casfs.fuse.handlers import Handlers
from casfs.fuse.journal import Journal

_LOOKUP, _GETATTR, _OPEN, _READ, _STATFS, _RELEASE = 1, 3, 14, 15, 17, 18
_UNANSWERED = {2, 36, 42}  # FORGET, INTERRUPT, BATCH_FORGET
_READ_IN = struct.Struct("<QQI")
_KEEP_CACHE = 2
_FOREVER = 365 * 86400
_PIPE_SIZE = 1 << 20
"""The most that needs no privilege. The connection's longest read is a page less, which leaves room for the header."""


def _attributes(entry: EntryAttributes) -> bytes:
    return struct.pack("<QQQ36xII12xI4x", entry.st_ino, entry.st_size, entry.st_blocks, entry.st_mode, 1, 1 << 20)


class SplicingSession:
    def __init__(self, journal: Journal, handlers: Handlers, counters: Counters) -> None:
        self._counters = counters
        self._journal = journal
        self._descriptor = journal.connection
        self._handlers = handlers
        self._pipes: list[tuple[int, int]] = []
        self._recent: deque[tuple[int, Slice]] = deque(maxlen=16)

    async def serve(self) -> None:
        """Return when the connection ends."""
        await self._journal.serve(self._answer, self._answer_at_once)

    async def _answer_at_once(self, request: bytes) -> bool:
        """Splice a read that lies within the reach of an earlier one, which spares it the way through the tiers."""
        _, code, unique, inode, *_ = IN_HEADER.unpack_from(request)
        if code != _READ:
            return False
        _, offset, size = _READ_IN.unpack_from(request, IN_HEADER.size)
        for earlier_inode, earlier in self._recent:
            if earlier_inode == inode and earlier.offset < offset and offset + size <= earlier.reach:
                data = Slice(earlier.file, offset, size)
                answered = data.in_memory() and self._splice(unique, data)
                self._counters.fuse_reads += answered
                return answered
        return False

    async def _answer(self, request: bytes) -> None:
        _, code, unique, inode, _, _, pid, _ = IN_HEADER.unpack_from(request)
        if code in _UNANSWERED:
            return
        try:
            reply = await self._handle(code, InodeT(inode), request[IN_HEADER.size :], SimpleNamespace(pid=pid))
            while isinstance(reply, Slice):
                if reply.reach:
                    self._recent.appendleft((inode, reply))
                if self._splice(unique, reply) if reply.in_memory() else await blocking(self._splice, unique, reply):
                    return
                reply = await reply.read() or await self._handle(code, InodeT(inode), request[IN_HEADER.size :], None)
            self._reply(unique, 0, reply)
        except FUSEError as error:
            self._reply(unique, error.errno, b"")

    async def _handle(self, code: int, inode: InodeT, body: bytes, context: Any) -> bytes | bytearray | Slice:
        handlers = self._handlers
        if code == _READ:
            handle, offset, size = _READ_IN.unpack_from(body)
            return cast(bytes | Slice, await handlers.read(FileHandleT(handle), offset, size))
        if code == _LOOKUP:
            entry = await handlers.lookup(inode, body.rstrip(b"\0"), context)
            return struct.pack("<Q8xQQ8x", entry.st_ino, _FOREVER, _FOREVER) + _attributes(entry)
        if code == _GETATTR:
            return struct.pack("<Q8x", _FOREVER) + _attributes(await handlers.getattr(inode, context))
        if code == _OPEN:
            opened = await handlers.open(inode, struct.unpack_from("<I", body)[0], context)
            return struct.pack("<QI4x", opened.fh, _KEEP_CACHE)
        if code == _STATFS:
            return struct.pack("<40xIII28x", 4096, 255, 4096)
        if code == _RELEASE:
            return b""
        raise FUSEError(errno.ENOSYS)

    def _reply(self, unique: int, number: int, body: bytes | bytearray) -> None:
        with contextlib.suppress(OSError):  # The request was withdrawn, or the connection has ended.
            os.writev(self._descriptor, [OUT_HEADER.pack(OUT_HEADER.size + len(body), -number, unique), body])

    def _splice(self, unique: int, data: Slice) -> bool:
        """Return False if the request is still to be answered."""
        try:
            pipe = self._pipes.pop()
        except IndexError:
            pipe = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
            with contextlib.suppress(OSError):
                fcntl.fcntl(pipe[1], fcntl.F_SETPIPE_SZ, _PIPE_SIZE)
        size = OUT_HEADER.size + data.length
        with contextlib.suppress(OSError), data.held() as present:
            os.write(pipe[1], OUT_HEADER.pack(size, 0, unique))
            if present and os.splice(data.file.descriptor, pipe[1], data.length, data.offset) == data.length:
                os.splice(pipe[0], self._descriptor, size)
                self._pipes.append(pipe)
                return True
        for end in pipe:
            os.close(end)
        return False
