"""The mounted file system under the cache. Writes that are not yet synced last only as long as that mount.

A power cut ends the mount, and so does a volume that is detached and mounted again with no reboot. Files that were not
synced then come back empty or with holes, and no error.
"""

import contextlib
import ctypes
import os
import struct
import weakref
from pathlib import Path

_AT_EMPTY_PATH = 0x1000
_STATX_MNT_ID_UNIQUE = 0x4000
_STATX = struct.Struct("=I140xQ104x")
"""The fields `stx_mask` and `stx_mnt_id`."""

_libc = ctypes.CDLL(None)


class Volume:
    """Keeps `root` open. That keeps its file system alive, so no later mount can be given the same device number."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._descriptor = -1
        self._device: int | None = None
        self.has_lost_writes = False
        """Whether a sync has ever failed. The page cache may then hold bytes that the disk does not."""
        with contextlib.suppress(OSError):
            self._descriptor = os.open(root, os.O_RDONLY | os.O_DIRECTORY)
            weakref.finalize(self, os.close, self._descriptor)
            self._device = os.fstat(self._descriptor).st_dev

    def identity(self) -> bytes | None:
        """Return an ID of this mount that is never reused, or None before Linux 6.8, which has no such IDs."""
        status = ctypes.create_string_buffer(_STATX.size)
        _libc.statx(self._descriptor, b"", _AT_EMPTY_PATH, _STATX_MNT_ID_UNIQUE, status)
        mask, mount_id = _STATX.unpack(status.raw)
        if not mask & _STATX_MNT_ID_UNIQUE:
            return None
        return b"%s %d\n" % (Path("/proc/sys/kernel/random/boot_id").read_bytes().strip(), mount_id)

    def holds(self, descriptor: int) -> bool:
        return os.fstat(descriptor).st_dev == self._device

    def is_replaced(self) -> bool:
        """Whether the path now leads to another file system."""
        try:
            return os.stat(self._root).st_dev != self._device
        except OSError:
            return False

    def sync(self) -> bool:
        """Return False if a write has failed. The kernel tells only descriptors that were open at the time."""
        failed = bool(_libc.syncfs(self._descriptor))
        self.has_lost_writes |= failed
        return not failed
