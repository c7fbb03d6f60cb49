"""Answers FUSE requests without libfuse, for a kernel that cannot resend them: libfuse cannot read into a journal."""

import contextlib
import errno
import os
import struct
from types import SimpleNamespace
from typing import Any

from pyfuse3 import EntryAttributes, FileHandleT, FUSEError, InodeT

from casfs.fuse.device import IN_HEADER, OUT_HEADER
from casfs.fuse.handlers import Handlers

_LOOKUP, _GETATTR, _READLINK, _OPEN, _READ, _STATFS, _RELEASE = 1, 3, 5, 14, 15, 17, 18
_GETXATTR, _LISTXATTR, _READDIRPLUS = 22, 23, 44
_UNANSWERED = {2, 36, 42}  # FORGET, INTERRUPT, BATCH_FORGET
_READ_IN = struct.Struct("<QQI")
_OPEN_OUT = struct.Struct("<QI4x")
_KEEP_CACHE = 2


def _attributes(entry: EntryAttributes) -> bytes:
    seconds, nanoseconds = divmod(entry.st_mtime_ns, 10**9)
    sizes = entry.st_ino, entry.st_size, entry.st_blocks
    rest = entry.st_mode, entry.st_nlink, entry.st_uid, entry.st_gid, entry.st_rdev & 0xFFFFFFFF, entry.st_blksize
    return struct.pack("<3Q3q9I4x", *sizes, *[seconds] * 3, *[nanoseconds] * 3, *rest)


def _entry(entry: EntryAttributes) -> bytes:
    return struct.pack("<Q8xQQ8x", entry.st_ino, int(entry.entry_timeout), int(entry.attr_timeout)) + _attributes(entry)


def _sized(value: bytes, request: bytes) -> bytes:
    """A request for attributes that leaves no room for them asks for their size."""
    if not (room := struct.unpack_from("<I", request)[0]):
        return struct.pack("<I4x", len(value))
    if room < len(value):
        raise FUSEError(errno.ERANGE)
    return value


class Direct:
    def __init__(self, descriptor: int, handlers: Handlers) -> None:
        self._descriptor = descriptor
        self._handlers = handlers

    async def answer_at_once(self, request: bytes) -> bool:
        """Answer a request that cannot have to wait, which spares it a task."""
        _, code, _, inode, *_ = IN_HEADER.unpack_from(request)
        if code == _READ or not self._handlers.has_view(inode):
            return False
        await self.answer(request)
        return True

    async def answer(self, request: bytes) -> None:
        _, code, unique, inode, _, _, pid, _ = IN_HEADER.unpack_from(request)
        if code in _UNANSWERED:
            return
        try:
            number, body = (
                0,
                await self._handle(code, InodeT(inode), request[IN_HEADER.size :], SimpleNamespace(pid=pid)),
            )
        except FUSEError as error:
            number, body = error.errno, b""
        except Exception as error:
            self._handlers.report(f"opcode {code}", error)
            number, body = errno.EIO, b""
        with contextlib.suppress(OSError):  # The request was withdrawn, or the connection has ended.
            os.writev(self._descriptor, [OUT_HEADER.pack(OUT_HEADER.size + len(body), -number, unique), body])

    async def _handle(self, code: int, inode: InodeT, body: bytes, context: Any) -> bytes:
        handlers = self._handlers
        if code == _LOOKUP:
            return _entry(await handlers.lookup(inode, body.rstrip(b"\0"), context))
        if code == _READ:
            handle, offset, size = _READ_IN.unpack_from(body)
            return await handlers.read(FileHandleT(handle), offset, size)
        if code == _OPEN:
            opened = await handlers.open(inode, struct.unpack_from("<I", body)[0], context)
            return _OPEN_OUT.pack(opened.fh, _KEEP_CACHE)
        if code == _RELEASE:
            return b""
        if code == _GETXATTR:
            return _sized(await handlers.getxattr(inode, body[8:].rstrip(b"\0"), context), body)
        if code == _LISTXATTR:
            return _sized(b"".join(name + b"\0" for name in await handlers.listxattr(inode, context)), body)
        if code == _GETATTR:
            entry = await handlers.getattr(inode, context)
            return struct.pack("<Q8x", int(entry.attr_timeout)) + _attributes(entry)
        if code == _READLINK:
            return await handlers.readlink(inode, context)
        if code == _READDIRPLUS:
            return await self._list(inode, *_READ_IN.unpack_from(body)[1:])
        if code == _STATFS:
            return struct.pack("<40xIII28x", 4096, 255, 4096)
        # OPENDIR among them: the kernel then opens directories unasked, and caches their entries.
        raise FUSEError(errno.ENOSYS)

    async def _list(self, directory: InodeT, skip: int, room: int) -> bytes:
        view, rows = await self._handlers.view(directory), []
        for following, (name, inode) in enumerate(view.entries(directory, skip), skip + 1):
            entry = view.attributes(inode)
            row = _entry(entry) + struct.pack("<QQII", inode, following, len(name), entry.st_mode >> 12)
            row += name + bytes(-len(name) % 8)
            if (room := room - len(row)) < 0:
                break
            rows.append(row)
        return b"".join(rows)
