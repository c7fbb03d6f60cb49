"""Asks the kernel for what it has in memory, without ever waiting for the disk."""

import contextlib
import ctypes
import mmap
import os
import struct

_OPENAT2, _CACHESTAT = 437, 451
_AT_FDCWD = -100
_ONLY_IF_CACHED = struct.pack("QQQ", os.O_RDONLY | os.O_CLOEXEC, 0, 0x20)

_libc = ctypes.CDLL(None)


def read_cached(path: str, offset: int, length: int) -> bytes | None:
    descriptor = _libc.syscall(_OPENAT2, _AT_FDCWD, os.fsencode(path), _ONLY_IF_CACHED, ctypes.c_size_t(24))
    if descriptor < 0:
        return None
    data, count = bytearray(length), 0
    with contextlib.suppress(OSError):
        count = os.preadv(descriptor, [data], offset, os.RWF_NOWAIT)
    os.close(descriptor)
    return bytes(data) if count == length else None


def is_cached(descriptor: int, offset: int, length: int) -> bool:
    """Before Linux 6.5 the answer is always no."""
    pages = (ctypes.c_uint64 * 5)()
    _libc.syscall(_CACHESTAT, descriptor, struct.pack("QQ", offset, length), pages, 0)
    return bool(pages[0] * mmap.PAGESIZE >= length + offset % mmap.PAGESIZE)
