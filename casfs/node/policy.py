"""The prefetch policy of one image: what plans and guesses already cover, and what else each read should bring.

casfs.prefetch tells it what has been set going, and reads ask it for advice. Files are named by their file id, which is
the number of their content in the index, and chunks by their ID.
"""

import contextlib
from collections.abc import Awaitable, Callable, Iterable, Iterator, Set

import cachetools
import trio

from cache_tiers.fetch.origin import Origin
from cache_tiers.fetch.readahead import CODE, DATA, PROGRAM, Advice, Pace, Readahead
from cache_tiers.locations import FileContent
from cache_tiers.tiers import Tiers
from indexer.format.index import Index
from indexer.format.large_files import LARGE, data_files

_READAHEAD_FROM = 2 << 20
# The first few reads outside the profile fetch one chunk, since the kernel's read-around differs a little from run to
# run. After that the profile is taken to be stale, and a miss fetches a window.
_MISSES_BEFORE_STALE = 6

Predict = Callable[[int], Awaitable[bool]]
"""Told of the first read of a file that no plan has. Returns whether its misses can do without a window."""


class PrefetchPolicy:
    def __init__(self, tiers: Tiers, index: Index, origin: Origin) -> None:
        self.data_files: Set[int] = data_files(index)
        self.pages = PagePlans()
        self._tiers = tiers
        self._origin = origin
        self._sources: set[str] = set()
        self._planned: set[int] = set()
        self._profiled: frozenset[int] = frozenset()
        self._downloading: set[int] = set()
        self._predict: Predict | None = None
        self._predicted: dict[int, bool] = {}
        self._on_miss: Callable[[int], None] | None = None
        self._profile_misses = 0
        self._programs: set[int] = set()
        self._patterns: cachetools.LRUCache[int, Readahead] = cachetools.LRUCache(256)

    @property
    def sources(self) -> Set[str]:
        """Where the plans came from."""
        return self._sources

    @property
    def planned(self) -> Set[int]:
        """The chunks that plans are bringing."""
        return self._planned

    @property
    def profiled(self) -> Set[int]:
        """The files of which plans are bringing chunks."""
        return self._profiled

    @property
    def downloading(self) -> Set[int]:
        """The large files that are being fetched whole, for a plan or as shards of a set."""
        return self._downloading

    def add_plan(self, source: str, chunk_ids: Iterable[int], files: Iterable[int]) -> None:
        self._sources.add(source)
        self._planned.update(chunk_ids)
        self._profiled |= frozenset(files)

    def add_downloads(self, files: Iterable[int]) -> None:
        self._downloading.update(files)

    def distrust_plans(self) -> None:
        """A plan's chunks could not be had, so reads must bring their own windows."""
        self._profiled = frozenset()

    def predict_with(self, predict: Predict) -> None:
        """The first predictor stays until the image is unmounted."""
        self._predict = self._predict or predict

    def report_misses(self, on_miss: Callable[[int], None] | None) -> None:
        """`on_miss` is told of each chunk that is about to be used for the first time, and is in no plan."""
        self._on_miss = on_miss

    def unmounted(self) -> None:
        self._predict = self._on_miss = None
        self._downloading.clear()

    def expects_long_reads(self, file_id: int) -> bool:
        """Whether a file is large data, of which no profile says that only a little is read."""
        return file_id in self.data_files and file_id not in self._profiled

    def is_streamed(self, file_id: int) -> bool:
        """Whether the last read of a file was far into a sequential run."""
        return (pattern := self._patterns.get(file_id)) is not None and pattern.streaming

    async def advise(
        self, file_id: int, content: FileContent, offset: int, length: int, is_new: Callable[[int], bool]
    ) -> Advice:
        """Note a read, and say what else it should bring. `is_new` tells whether this start has yet to use a chunk."""
        positions = content.span(offset, length)
        self.pages.note_read(file_id, positions)
        if self._on_miss:
            for chunk_id in content.chunk_ids[positions.start : positions.stop]:
                if is_new(chunk_id) and chunk_id not in self._planned:
                    self._on_miss(chunk_id)
        if self._predict and file_id not in self._predicted and file_id not in self._profiled:
            self._predicted[file_id] = await self._predict(file_id)
        window = self._wants_window(file_id, content, positions)
        # A profile says better than a pattern which parts of its programs are read.
        if content.size < _READAHEAD_FROM or (file_id in self._profiled and file_id in self._programs):
            return Advice(window)
        is_data = file_id in self.data_files
        if (pattern := self._patterns.get(file_id)) is None:
            pattern = self._patterns[file_id] = self._new_pattern(content, DATA if is_data else CODE)
        wanted = pattern.advise(offset, length)
        ahead = range(0) if self._tiers.disk.has(content.digest) else wanted
        download = bool(ahead) and content.size >= LARGE and (is_data or pattern.streaming)
        return Advice(window, ahead, pattern.sequential, pattern.streaming, download)

    def note_program(self, file_id: int, content: FileContent) -> None:
        """A file has turned out to be in ELF format."""
        self._programs.add(file_id)
        if file_id in self._predicted and file_id not in self.data_files:
            self._patterns[file_id] = self._new_pattern(content, PROGRAM)

    def _wants_window(self, file_id: int, content: FileContent, positions: range) -> bool:
        if file_id in self._profiled and self._profile_misses < _MISSES_BEFORE_STALE:
            parts = (self._origin.part(content.chunk_ids[position]) for position in positions)
            self._profile_misses += not self._tiers.disk.has(content.digest) and bool(
                self._tiers.lacking(self._origin, parts)
            )
            return False
        # In a large data file, one miss says little about the next.
        return (file_id not in self.data_files or file_id in self._programs) and not self._predicted.get(file_id)

    def _new_pattern(self, content: FileContent, pace: Pace) -> Readahead:
        return Readahead(content.size, max(self._tiers.disk.limit, self._tiers.memory.limit) // 8, pace)


class PagePlans:
    """For files that will not be whole in time: the chunks to put into the page cache when a start opens them."""

    def __init__(self) -> None:
        self._positions: dict[int, list[int]] = {}
        self._pushing: dict[int, set[int]] = {}
        self._ended = trio.lowlevel.ParkingLot()

    def add(self, file_id: int, positions: list[int]) -> None:
        """`positions` are in the order in which a start reads them. Any thread may call this."""
        self._positions[file_id] = list(dict.fromkeys(self._positions.get(file_id, []) + positions))

    def take(self, file_id: int) -> list[int]:
        return self._positions.pop(file_id, [])

    @contextlib.contextmanager
    def pushing(self, file_id: int) -> Iterator[Set[int]]:
        """Give the chunks that readers ask for by themselves while the block lasts."""
        try:
            yield self._pushing.setdefault(file_id, set())
        finally:
            self._pushing.pop(file_id, None)
            self._ended.unpark_all()

    def being_pushed(self) -> list[int]:
        return list(self._pushing)

    async def one_ends(self) -> None:
        """Wait until a file has been pushed, if any is being pushed."""
        if self._pushing:
            await self._ended.park()

    def note_read(self, file_id: int, positions: range) -> None:
        if file_id in self._pushing:
            self._pushing[file_id].update(positions)
