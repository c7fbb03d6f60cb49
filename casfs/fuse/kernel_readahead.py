"""The kernel's read-ahead on the FUSE connection: long for large data files, and the default for all others.

Weights need long requests to be fast, but a long read-ahead also widens every page fault in a library. The kernel has
one setting for a connection, which each file copies as it is opened. So it is set just before each open is answered.
Two opens at the same instant may get each other's, which costs only time.
"""

import os
from pathlib import Path

import structlog

from cache_tiers.fetch.readahead import DATA_READ_AROUND
from casfs import syscalls

_DEFAULT = 128 << 10

log = structlog.get_logger()


class KernelReadahead:
    def __init__(self, mountpoint: Path) -> None:
        self._setting: int | None = None
        self._long = True
        try:
            device = syscalls.our_mounts()[str(mountpoint)].split()[0]
            self._setting = os.open(f"/sys/class/bdi/{device}/read_ahead_kb", os.O_WRONLY)
        except (KeyError, OSError) as error:
            log.warning("large files will be read more slowly, as /sys/class/bdi is not writable", error=str(error))
        self.set_long(False)

    def set_long(self, long: bool) -> None:
        if long != self._long and self._setting is not None:
            self._long = long
            os.pwrite(self._setting, b"%d" % ((DATA_READ_AROUND if long else _DEFAULT) >> 10), 0)
