"""Reads an image's files for containers: decides what else each read should bring, and hands it to the tiers.

A *file id* is the number of a file's content in the index.
"""

import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

import cachetools
import trio

from cache_tiers.disk.partial import Slice
from cache_tiers.errors import Error
from cache_tiers.fetch.readahead import CODE, DATA, PROGRAM, Advice, Pace, Readahead
from cache_tiers.fetch.requests import Origin
from cache_tiers.locations import FileContent
from cache_tiers.tiers import Tiers
from cache_tiers.timeline import task_waited
from casfs.node.metadata import Metadata
from casfs.node.start import Start
from indexer.format.index import Index
from indexer.format.large_files import LARGE, data_files

_READAHEAD_FROM = 2 << 20
_REACH = 32 << 20
# The first few reads outside the profile fetch one chunk, since the kernel's read-around differs a little from run to
# run. After that the profile is taken to be stale, and a miss fetches a window.
_STRAYS = 6


@dataclass
class PrefetchState:
    """What prefetch is doing for an image's files, by file id. casfs.prefetch writes it, and reads consult it."""

    profiled: frozenset[int] = frozenset()
    """Files whose chunks a profile is bringing."""
    planned: set[int] = field(default_factory=set)
    """The rows of those chunks."""
    sources: set[str] = field(default_factory=set)
    """Where the plans came from."""
    on_stray: Callable[[int], None] | None = None
    """Called with the row of a chunk that is about to be used for the first time, and is in no plan."""
    on_first_read: Callable[[int], Awaitable[bool]] | None = None
    """Called for a file that no plan has. Returns whether its misses can do without a window."""
    downloading: set[int] = field(default_factory=set)
    """Large files that are being fetched whole, for a profile or as shards of a set."""
    to_push: dict[int, list[int]] = field(default_factory=dict)
    """For files that will not be whole in time: the positions of the chunks that a start reads, in that order."""
    pushing: dict[int, set[int]] = field(default_factory=dict)
    """Files being pushed into the page cache, with the chunks to skip because a reader already asked for them."""
    push_ended: trio.lowlevel.ParkingLot = field(default_factory=trio.lowlevel.ParkingLot)


class FileReader:
    def __init__(self, tiers: Tiers, index: Index, origin: Origin, metadata: Metadata, prefetch: PrefetchState) -> None:
        self._tiers = tiers
        self._index = index
        self._origin = origin
        self._metadata = metadata
        self._prefetch = prefetch
        self._programs: set[int] = set()
        self._predicted: dict[int, bool] = {}
        self._strays = 0
        self._patterns: cachetools.LRUCache[int, Readahead] = cachetools.LRUCache(256)
        self.data_files = data_files(index)
        self.mounted = False
        self.start = Start(origin, tiers.counters)
        self.last_read = 0.0
        """When the kernel last got some of the image's bytes from us."""
        self.demanded: set[int] = set()
        """Files that were read through FUSE, and are worth making whole."""
        self.on_demanded: Callable[[], None] | None = None
        """Called when `demanded` stops being empty."""

    def expects_long_reads(self, file_id: int) -> bool:
        """Whether a file is large data, of which no profile says that only a little is read."""
        return file_id in self.data_files and file_id not in self._prefetch.profiled

    async def read(self, file_id: int, offset: int, length: int) -> bytes | bytearray:
        self._tiers.counters.fuse_reads += 1
        while isinstance(found := await self._locate(file_id, offset, length), Slice):
            if data := await found.read():
                return data
        return found

    async def locate(self, file_id: int, offset: int, length: int) -> bytes | Slice:
        """Read for a caller that can splice. Far into a run, the next reads are accounted for in the same step."""
        self._tiers.counters.fuse_reads += 1
        found = await self._locate(file_id, offset, length)
        if isinstance(found, Slice) and (pattern := self._patterns.get(file_id)) and pattern.streaming:
            end = offset + found.length
            if more := min(found.file.present_from(end), _REACH) // length * length:
                await self._locate(file_id, end, more)
                return found._replace(reach=end + more)
        return found

    async def _locate(self, file_id: int, offset: int, length: int) -> bytes | Slice:
        content = self._index.content(file_id)
        self.last_read = time.monotonic()
        if not self.demanded and self.on_demanded:
            self.on_demanded()
        self.demanded.add(file_id)
        positions, waited = content.span(offset, length), task_waited.get()
        if file_id in self._prefetch.pushing:
            self._prefetch.pushing[file_id].update(positions)
        for position in self.start.unseen(content, positions) if self._prefetch.on_stray else ():
            if self._prefetch.on_stray and content.rows[position] not in self._prefetch.planned:
                self._prefetch.on_stray(content.rows[position])
        predict = self._prefetch.on_first_read
        if predict and file_id not in self._predicted and file_id not in self._prefetch.profiled:
            self._predicted[file_id] = await predict(file_id)
        try:
            found = await self._tiers.read(
                self._origin, content, offset, length, self._advise(file_id, content, offset, length)
            )
        except Error as error:
            # A container sees only EIO, so the cause is kept for `casfs run` to print.
            self._origin.timeline.warn(f"a read of {self._metadata.name} failed on this node: {error}")
            raise
        self.start.use(file_id, content, positions, task_waited.get() - waited)
        if offset == 0 and isinstance(found, bytes) and found[:4] == b"\x7fELF":
            self._programs.add(file_id)
            if file_id in self._predicted and file_id not in self.data_files:
                self._patterns[file_id] = self._new_pattern(content, PROGRAM)
        return found

    def _new_pattern(self, content: FileContent, pace: Pace) -> Readahead:
        return Readahead(content.size, max(self._tiers.disk.limit, self._tiers.memory.limit) // 8, pace)

    def _advise(self, file_id: int, content: FileContent, offset: int, length: int) -> Advice:
        tiers, is_data, profiled = self._tiers, file_id in self.data_files, file_id in self._prefetch.profiled
        # In a large data file, one miss says little about the next.
        window = (not is_data or file_id in self._programs) and not self._predicted.get(file_id)
        if profiled and self._strays < _STRAYS:
            parts = (self._origin.part(content.rows[position]) for position in content.span(offset, length))
            self._strays += not tiers.disk.has(content.digest) and bool(tiers.lacking(self._origin, parts))
            window = False
        # A profile says better than a pattern which parts of its programs are read.
        if content.size < _READAHEAD_FROM or (profiled and file_id in self._programs):
            return Advice(window)
        if (pattern := self._patterns.get(file_id)) is None:
            pattern = self._patterns[file_id] = self._new_pattern(content, DATA if is_data else CODE)
        wanted = pattern.advise(offset, length)
        ahead = range(0) if tiers.disk.has(content.digest) else wanted
        download = bool(ahead) and content.size >= LARGE and (is_data or pattern.streaming)
        return Advice(window, ahead, pattern.sequential, pattern.streaming, download)
