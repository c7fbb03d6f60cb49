"""Reads a FUSE connection's requests into memory that outlives this process, so that the next one can answer them.

Before Linux 6.9 the kernel hands out a request once, and its reader waits for ever if the answer never comes. Failing
such requests instead, by closing a cloned descriptor, would show as an error in `open` or a SIGBUS.

The kernel copies each request straight into a slot, so there is no moment at which a kill could lose one. A slot is in
use while the length in its header is not 0. Slots are first used in order, so all after an untouched one are free.
"""

import errno
import mmap
import os
from collections.abc import Awaitable, Callable, Iterator

import trio

from casfs.fuse import device
from casfs.fuse.wire import IN_HEADER, JOURNAL_SIZE

_SLOT = 512
"""A longer request is cut short. It is either a list of inodes to forget, or has a name that is too long anyway."""
_SLOTS = JOURNAL_SIZE // _SLOT
_BATCH = 64


class Journal:
    def __init__(self, connection: int, memory: int, place: int = 0) -> None:
        """`memory` is from `create_journal`, and `place` says which of its two journals this is."""
        self.connection = connection
        self._memory = memoryview(mmap.mmap(memory, JOURNAL_SIZE, offset=place * JOURNAL_SIZE))
        self._untouched = 0
        self._free: list[memoryview] = []

    async def serve(
        self, answer: Callable[[bytes], Awaitable[None]], at_once: Callable[[bytes], Awaitable[bool]]
    ) -> None:
        """Until the connection ends, give each request to `at_once`, and to a task of `answer` if that declines."""

        async def answer_and_free(slot: memoryview) -> None:
            await answer(self._request(slot))
            self._release(slot)

        os.set_blocking(self.connection, False)
        resent, rest = device.resend(self.connection), bytearray(16 << 10)
        async with trio.open_nursery() as nursery:
            for slot in self._used():
                if resent or not self._request(slot):
                    self._release(slot)
                else:  # If it was answered after all, the kernel refuses the second answer.
                    nursery.start_soon(answer_and_free, slot)
            try:
                while True:
                    await trio.lowlevel.wait_readable(self.connection)
                    for slot in self._read(rest):
                        if await at_once(self._request(slot)):
                            self._release(slot)
                        else:
                            nursery.start_soon(answer_and_free, slot)
            except OSError as error:
                # Any other failure ends this process, so that the next one answers those who wait.
                if error.errno not in (errno.ENODEV, errno.ECONNABORTED):
                    raise

    def _read(self, rest: bytearray) -> Iterator[memoryview]:
        for _ in range(_BATCH):
            slot = self._free.pop() if self._free else self._next_untouched()
            try:
                os.readv(self.connection, [slot, rest])
            except (BlockingIOError, FileNotFoundError):
                self._free.append(slot)
                return
            yield slot

    def _used(self) -> Iterator[memoryview]:
        while self._untouched < _SLOTS and IN_HEADER.unpack_from(self._memory, self._untouched * _SLOT)[1]:
            yield self._next_untouched()

    def _next_untouched(self) -> memoryview:
        if self._untouched == _SLOTS:  # So many threads wait that the rest are served without this protection.
            return memoryview(bytearray(_SLOT))
        self._untouched += 1
        return self._memory[(self._untouched - 1) * _SLOT : self._untouched * _SLOT]

    def _request(self, slot: memoryview) -> bytes:
        return bytes(slot[: IN_HEADER.unpack_from(slot)[0]])

    def _release(self, slot: memoryview) -> None:
        slot[:4] = bytes(4)
        self._free.append(slot)
