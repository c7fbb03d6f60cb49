"""Reads a FUSE connection's requests into memory that outlives this process, so that the next one can answer them.

Before Linux 6.9 the kernel hands out a request once, and its reader waits for ever if the answer never comes. Failing
such requests instead, by closing a cloned descriptor, would show as an error in `open` or a SIGBUS.

The kernel copies each request straight into a slot, so there is no moment at which a kill could lose one. A slot is in
use while the length in its header is not 0. Slots are first used in order, so all after an untouched one are free.
"""

import mmap
import os
from collections.abc import Iterator

from casfs import syscalls
from casfs.fuse import device
from casfs.fuse.wire import IN_HEADER

_SIZE = 32 << 20
"""Only what is used of it takes memory."""
_SLOT = 512
"""A longer request is cut short. It is either a list of inodes to forget, or has a name that is too long anyway."""
_SLOTS = _SIZE // _SLOT
_BATCH = 64


def create_journal() -> int:
    """Return memory for two connections' requests in hand. Never use it for others, whose numbers are alike."""
    descriptor = syscalls.memory_file("casfs-journal")
    os.ftruncate(descriptor, 2 * _SIZE)
    return descriptor


class Journal:
    def __init__(self, connection: int, memory: int, place: int = 0) -> None:
        """`memory` is from `create_journal`, and `place` says which of its two journals this is."""
        self.connection = connection
        self._memory = memoryview(mmap.mmap(memory, _SIZE, offset=place * _SIZE))
        self._overflow = bytearray(16 << 10)
        self._untouched = 0
        self._free: list[memoryview] = []

    def take_over(self) -> list[memoryview]:
        """Return the requests that an earlier process left, unless the kernel sends them again.

        If one was answered after all, the kernel refuses the second answer.
        """
        os.set_blocking(self.connection, False)
        resent, left = device.resend(self.connection), []
        while self._untouched < _SLOTS and IN_HEADER.unpack_from(self._memory, self._untouched * _SLOT)[1]:
            slot = self._next_untouched()
            if resent or not IN_HEADER.unpack_from(slot)[0]:
                self.release(slot)
            else:
                left.append(slot)
        return left

    def read(self) -> Iterator[memoryview]:
        """Yield some of the requests that are ready, each in its slot. Raises `OSError` when the connection ends."""
        for _ in range(_BATCH):
            slot = self._free.pop() if self._free else self._next_untouched()
            try:
                os.readv(self.connection, [slot, self._overflow])
            except (BlockingIOError, FileNotFoundError):
                self._free.append(slot)
                return
            yield slot

    def release(self, slot: memoryview) -> None:
        """The slot's request has been answered. Any thread may call this."""
        slot[:4] = bytes(4)
        self._free.append(slot)

    def _next_untouched(self) -> memoryview:
        if self._untouched == _SLOTS:  # So many threads wait that the rest are served without this protection.
            return memoryview(bytearray(_SLOT))
        self._untouched += 1
        return self._memory[(self._untouched - 1) * _SLOT : self._untouched * _SLOT]
