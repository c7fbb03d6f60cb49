"""What a whole file's metadata says about it. The kernel serves these files unchecked, so a change has to show.

The mode says whether the bytes have reached the disk. The modification time is a *seal*: a date before 2005 that
follows from the size. Any write breaks it by setting the time, and a size that changes in any other way no longer fits
it. The access time is the file's last use. Documents have the same two times.
"""

import contextlib
import errno
import fcntl
import mmap
import os
import struct
import time

UNSYNCED = 0o400
SYNCED = 0o444

_FS_IOC_ENABLE_VERITY = 0x40806685
_FS_IOC_MEASURE_VERITY = 0xC0046686
_VERITY_SHA256 = struct.pack("=III116x", 1, 1, mmap.PAGESIZE)


def _seal_for(size: int) -> int:
    """Return whole seconds, as some file systems keep no more. The modulus is prime, so round sizes differ."""
    return (size % 1_073_741_789 + 1) * 10**9


def seal(path: str, size: int, used_ns: int | None = None) -> None:
    """Mark a file as holding the right bytes, of which there are `size`. Raises `OSError`."""
    os.utime(path, ns=(used_ns or time.time_ns(), _seal_for(size)))


def is_sealed(status: os.stat_result) -> bool:
    return status.st_mtime_ns == _seal_for(status.st_size)


def break_seal(path: str) -> None:
    with contextlib.suppress(OSError):
        if is_sealed(status := os.stat(path)):
            os.utime(path, ns=(status.st_atime_ns, time.time_ns()))


def save_use(path: str, used_ns: int) -> None:
    """Raises `OSError`."""
    os.utime(path, ns=(used_ns, os.stat(path).st_mtime_ns))


def has_verity(directory: os.PathLike[str]) -> bool:
    """Whether the kernel and this file system have fs-verity."""
    try:
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            fcntl.ioctl(descriptor, _FS_IOC_MEASURE_VERITY, bytes(4))
        finally:
            os.close(descriptor)
    except OSError as error:
        return error.errno == errno.ENODATA
    return False


def enable_verity(descriptor: int) -> None:
    """Have the kernel refuse writes to the file, and check every later read against what it holds now. Reads it all."""
    # This fails harmlessly if fs-verity is on already, if the disk is full, or if the file is open for writing.
    with contextlib.suppress(OSError):
        before = os.fstat(descriptor)
        fcntl.ioctl(descriptor, _FS_IOC_ENABLE_VERITY, _VERITY_SHA256)
        os.utime(descriptor, ns=(before.st_atime_ns, before.st_mtime_ns))  # ext4 counts enabling fs-verity as a write.
