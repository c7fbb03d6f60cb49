"""Asks the kernel for what it has in memory, without ever waiting for the disk."""

import ctypes
import os
import struct

_OPENAT2 = 437
_AT_FDCWD, _RWF_NOWAIT = -100, 8
_ONLY_IF_CACHED = struct.pack("QQQ", os.O_RDONLY | os.O_CLOEXEC, 0, 0x20)

_libc = ctypes.CDLL(None)


def read_cached(path: str, offset: int, length: int) -> bytes | None:
    descriptor = _libc.syscall(_OPENAT2, _AT_FDCWD, os.fsencode(path), _ONLY_IF_CACHED, ctypes.c_size_t(24))
    if descriptor < 0:
        return None
    count = read_cached_into(descriptor, data := bytearray(length), offset)
    os.close(descriptor)
    return bytes(data) if count == length else None


def read_cached_into(descriptor: int, data: bytearray, offset: int) -> int:
    """Return the number of bytes read, or -1 if the read would wait or has failed.

    This goes through the C library because conda-forge's Python is built without the flags of `os.preadv`.
    """
    buffer = (ctypes.c_char * 0).from_buffer(data)  # ctypes would make and keep a new type for each other length.
    vector = struct.pack("PN", ctypes.addressof(buffer), len(data))
    return int(_libc.preadv2(descriptor, vector, 1, ctypes.c_long(offset), _RWF_NOWAIT))
