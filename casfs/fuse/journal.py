"""Reads a FUSE connection's requests into memory that outlives this process, so that the next one can answer them.

Before Linux 6.9 the kernel hands out a request once, and its reader waits for ever if the answer never comes. Failing
such requests instead, by closing a cloned descriptor, would show as an error in `open` or a SIGBUS.

The kernel copies each request straight into a slot, so there is no moment at which a kill could lose one. A slot is in
use while the length in its header is not 0. Slots are first used in order, and their opcode is never 0 again, so
all after an untouched one are free.
"""

import mmap
import os
import threading

from casfs import syscalls
from casfs.fuse import device
from casfs.fuse.wire import IN_HEADER

_SIZE = 32 << 20
"""Only the pages that are used take memory."""
_SLOT = 512
"""A longer request is cut short. It is either a list of inodes to forget, or has a name that is too long anyway."""
_SLOTS = _SIZE // _SLOT


def create_journal() -> int:
    """Return memory for two connections' unanswered requests. Never reuse it, as request numbers start afresh."""
    descriptor = syscalls.memory_file("casfs-journal")
    os.ftruncate(descriptor, 2 * _SIZE)
    return descriptor


class Journal:
    """Once `take_over` has returned, any thread may call any method."""

    def __init__(self, connection: int, memory: int, place: int = 0) -> None:
        """`memory` is from `create_journal`, and `place` says which of its two journals this is."""
        self.connection = connection
        self._memory = memoryview(mmap.mmap(memory, _SIZE, offset=place * _SIZE))
        self._overflow = bytearray(16 << 10)
        self._untouched = 0
        self._lock = threading.Lock()
        self._free: list[memoryview] = []

    def take_over(self) -> list[memoryview]:
        """Return the requests that an earlier process left, unless the kernel sends them again.

        If one was answered after all, the kernel refuses the second answer.
        """
        resent, left = device.resend(self.connection), []
        while self._untouched < _SLOTS and IN_HEADER.unpack_from(self._memory, self._untouched * _SLOT)[1]:
            slot = self._slot(self._untouched)
            self._untouched += 1
            if resent or not IN_HEADER.unpack_from(slot)[0]:
                self.release(slot)
            else:
                left.append(slot)
        return left

    def read(self) -> memoryview | None:
        """Return the next request in its slot, or None if there is none after all. Raises `OSError` at the end."""
        try:
            slot = self._free.pop()
        except IndexError:
            slot = self._next_untouched()
        try:
            os.readv(self.connection, [slot, self._overflow])
        except (BlockingIOError, FileNotFoundError):
            self._free.append(slot)
            return None
        return slot

    def release(self, slot: memoryview) -> None:
        """The slot's request has been answered."""
        slot[:4] = bytes(4)
        self._free.append(slot)

    def _next_untouched(self) -> memoryview:
        with self._lock:
            # Every slot is taken, so further requests are served without being journalled.
            if self._untouched == _SLOTS:
                return memoryview(bytearray(_SLOT))
            slot = self._slot(self._untouched)
            slot[4] = 1
            self._untouched += 1
        return slot

    def _slot(self, number: int) -> memoryview:
        return self._memory[number * _SLOT : (number + 1) * _SLOT]
