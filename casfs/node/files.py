"""Reads an image's files for containers, from the tiers and with the prefetch policy's advice.

A *file id* is the number of a file's content in the index.
"""

import time
from collections.abc import Callable

from cache_tiers.disk.partial import Slice
from cache_tiers.download_reader import Found
from cache_tiers.errors import Damaged, Error
from cache_tiers.fetch.origin import Origin
from cache_tiers.tiers import Tiers
from cache_tiers.timeline import task_waited
from casfs.node.metadata import Metadata
from casfs.node.policy import PrefetchPolicy
from casfs.node.start import Start
from indexer.format.index import Index

_REACH = 32 << 20


class FileReader:
    def __init__(self, tiers: Tiers, index: Index, origin: Origin, metadata: Metadata, policy: PrefetchPolicy) -> None:
        self._tiers = tiers
        self._index = index
        self._origin = origin
        self._metadata = metadata
        self._policy = policy
        self.mounted = False
        self.start = Start(origin, tiers.counters)
        self.last_read = 0.0
        """When the kernel last got some of the image's bytes from us."""
        self.demanded: set[int] = set()
        """Files that were read through FUSE, and are worth making whole."""
        self.on_demanded: Callable[[], None] | None = None
        """Called when `demanded` stops being empty."""

    async def read(self, file_id: int, offset: int, length: int) -> bytes | bytearray:
        self._tiers.counters.fuse_reads += 1
        while isinstance(found := await self._locate(file_id, offset, length), Slice):
            if data := await found.read():
                return data
        return b"".join(found) if isinstance(found, list) else found

    async def locate(self, file_id: int, offset: int, length: int) -> Found:
        """Return where the bytes lie, without copying them. In a long sequential run, count the next reads now too."""
        self._tiers.counters.fuse_reads += 1
        found = await self._locate(file_id, offset, length)
        if isinstance(found, Slice) and self._policy.is_streamed(file_id):
            end = offset + found.length
            if more := min(found.file.present_from(end), _REACH) // length * length:
                await self._locate(file_id, end, more)
                return found._replace(reach=end + more)
        return found

    async def _locate(self, file_id: int, offset: int, length: int) -> Found:
        content, start = self._index.content(file_id), self.start
        self.last_read = time.monotonic()
        if not self.demanded and self.on_demanded:
            self.on_demanded()
        self.demanded.add(file_id)
        waited = task_waited.get()
        advice = await self._policy.advise(
            file_id, content, offset, length, lambda chunk_id: not start.has_used(chunk_id)
        )
        try:
            found = await self._tiers.read(self._origin, content, offset, length, advice)
            # The kernel would take a short reply for the end of the file, and fill the rest of the page with zeros.
            if _length(found) != max(min(length, content.size - offset), 0):
                raise Damaged(f"the chunks of file {content.digest.hex()} do not add up to its size")
        except Error as error:
            # A container sees only EIO, so the cause is kept for `casfs run` to print.
            self._origin.timeline.warn(f"a read of {self._metadata.name} failed on this node: {error}")
            raise
        self.start.use(file_id, content, content.span(offset, length), task_waited.get() - waited)
        if offset == 0 and isinstance(found, bytes) and found[:4] == b"\x7fELF":
            self._policy.note_program(file_id, content)
        return found


def _length(found: Found) -> int:
    if isinstance(found, Slice):
        return found.length
    return sum(map(len, found)) if isinstance(found, list) else len(found)
