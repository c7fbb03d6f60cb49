"""Keeps a virtual machine's free memory real while large files are measured.

Some hypervisors take back each free block of 2 MiB within seconds, and the first write to it then costs several times
as much. Whichever side runs right after the other has freed its pages would win by that alone.
"""

import contextlib
import mmap
from collections.abc import Iterator

import psutil

_MOST = 8 << 30
_STEP = 2 << 20
_POPULATE_WRITE = 23


@contextlib.contextmanager
def backed_memory() -> Iterator[None]:
    """Touch some gigabytes and free all but one page in each 2 MiB, so that no block of them is ever wholly free."""
    size = min(_MOST, psutil.virtual_memory().free * 3 // 4) // _STEP * _STEP
    with mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS) as pages:
        pages.madvise(mmap.MADV_NOHUGEPAGE)
        pages.madvise(mmap.MADV_DONTFORK)
        pages.madvise(_POPULATE_WRITE)
        for offset in range(0, size, _STEP):
            pages.madvise(mmap.MADV_DONTNEED, offset + mmap.PAGESIZE, _STEP - mmap.PAGESIZE)
        yield
