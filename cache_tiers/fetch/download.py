"""One file that is being downloaded: where its chunks are, which are on their way, and who waits for them."""

import contextlib
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence

import trio

from cache_tiers.digest import Buffer, Digest
from cache_tiers.disk import writeback
from cache_tiers.disk.partial import PartialFile
from cache_tiers.disk.tier import KEPT_SHARE, Disk
from cache_tiers.fetch.origin import Origin
from cache_tiers.fetch.requests import Request
from cache_tiers.fetch.unwritten import Unwritten
from cache_tiers.memory import Memory
from cache_tiers.tasks import blocking

_STREAM_PAUSE = 1.0
"""A sequential reader that has been silent for this long is no longer counted on."""
_LONGEST_UNREAD = 2.0


class Download:
    """Chunks are named by their position in the file. Ranges' threads call `store`; the rest is the trio thread's."""

    def __init__(self, file: PartialFile, chunk_list: bytes, disk: Disk, memory: Memory) -> None:
        self.file = file
        self.content = file.content
        """As the first origin to open it lists it. Its chunk IDs mean nothing to another origin: use `chunk_ids`."""
        self.chunk_list = chunk_list
        self.unwritten = Unwritten(file.content, memory)
        self.ranges: dict[int, Request] = {}
        """The range that is queued or under way for each chunk that has one."""
        self.changed = trio.Event()
        self.users = 0
        self.keepers = 0
        self.idle = trio.CancelScope()
        """At its deadline the download is closed, unless it has users."""
        self.failures = 0
        """Ranges that have failed since one succeeded."""
        self.no_room = False
        self.read_early = 0
        """Bytes that were read before their range had ended and been counted as prefetched."""
        self._disk = disk
        self._token = trio.lowlevel.current_trio_token()
        self._awaited: list[range] = []
        self._streamed = -math.inf

    def chunk_ids(self, origin: Origin) -> Sequence[int]:
        """Return the file's chunks by their IDs in an origin that has opened this download."""
        return origin.downloads[self]

    def holds(self, position: int) -> bool:
        return bool(self.file.present[position]) or position in self.unwritten

    def has(self, positions: range) -> bool:
        return self.file.has(positions) or (bool(self.unwritten) and all(map(self.holds, positions)))

    def is_all_local(self, origin: Origin, holds: Callable[[Digest], bool]) -> bool:
        """Whether it can be finished without the network. Slow."""
        chunks = zip(self.chunk_ids(origin), self.file.present, self.file.unchecked, strict=True)
        return all(
            present or unchecked or holds(origin.chunks.digest(chunk_id)) for chunk_id, present, unchecked in chunks
        )

    @contextlib.contextmanager
    def awaiting(self, positions: range) -> Iterator[None]:
        """Within the block, `changed` is set as soon as these chunks are here."""
        self._awaited.append(positions)
        try:
            yield
        finally:
            self._awaited.remove(positions)

    @contextlib.contextmanager
    def kept_whole(self) -> Iterator[None]:
        """Within the block every chunk goes to the disk, however slow that is."""
        self.keepers += 1
        try:
            yield
        finally:
            self.keepers -= 1

    def wake(self) -> None:
        self.changed.set()
        self.changed = trio.Event()

    def note_stream(self, nursery: trio.Nursery) -> None:
        """A reader is going through the file in order, so what arrives may wait for it in memory."""
        self._streamed = time.monotonic()
        if not self.unwritten.is_open:
            self.unwritten.is_open = True
            self.users += 1
            nursery.start_soon(self._write_back)

    def passes_the_disk(self) -> bool:
        """Whether chunks that arrive now are better kept in memory for the reader."""
        if self.keepers or time.monotonic() > self._streamed + _STREAM_PAUSE:
            return False
        return self.content.size > self._disk.limit * KEPT_SHARE or writeback.is_behind()

    def store(self, chunks: Mapping[int, Buffer], in_memory: bool = False) -> None:
        """Keep checked chunks on the disk or, as far as there is room, `in_memory`. Blocks."""
        # Even with no chunks a write is due: those that were confirmed in place may have made the file whole.
        if not (in_memory and self.unwritten.add(chunks)):
            self._write(chunks)
        if any(map(self.has, self._awaited.copy())):
            self._token.run_sync_soon(self.wake, idempotent=True)

    def confirm(self, origin: Origin, positions: range) -> None:
        """Check those of these chunks that an earlier download left in the file. Blocks."""
        for position in positions:
            if self.file.unchecked[position]:
                self.file.confirm(position, origin.chunks.digest(self.chunk_ids(origin)[position]))
        self.store({})

    def _write(self, chunks: Mapping[int, Buffer]) -> None:
        self.no_room = not self._disk.partials.write(self.file, chunks, self.chunk_list)

    async def _write_back(self) -> None:
        """Move to the disk what the reader has not come for."""
        while self.ranges or time.monotonic() < self._streamed + _STREAM_PAUSE or not self.unwritten.close_if_empty():
            await trio.sleep(_STREAM_PAUSE / 2)
            if unread := self.unwritten.older_than(0 if self.keepers else _LONGEST_UNREAD):
                await blocking(self._write, unread)
                self.unwritten.remove(unread)
                self.wake()
        self.users -= 1
