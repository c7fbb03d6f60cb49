"""Guesses what a start will read next, where no profile says: from the kind of file that it has just begun to read.

A module is followed by others of its package, but not by their sources or tests. A program is followed by the libraries
that it names, and Python by its standard library. Most of a small program is read. Of a large one, the loader reads
what its headers point to, and then the same parts run as in any other image that has that file.
"""

import contextlib
import functools
import itertools
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable

import trio

from cache_tiers.errors import Error
from cache_tiers.fetch.requests import Priority
from cache_tiers.fetch.spans import WINDOW, Span, chunks_from, chunks_within, gather
from cache_tiers.locations import FileContent
from cache_tiers.tasks import blocking
from casfs.node.image import OpenImage
from casfs.prefetch import elf
from casfs.prefetch.related import Related
from casfs.prefetch.whole_files import make_whole
from indexer.format.large_files import is_program
from indexer.format.learned import Job, load_records

# Sizes as stored.
WHOLE_PROGRAM = 16 << 20
_WHOLE_EXTENSION = 3 << 20
_PACKAGE = 32 << 20
_SEGMENT = 16 << 20
_PROGRAM_REQUESTS = [512 << 10, 1 << 20, *[2 << 20] * 8]
_NEAR = 512 << 10
# Beyond these, the container is copying or searching files, or its data is marked as executable.
_MOST_PROGRAMS, _MOST_SCRIPTS = 400, 16


def stored_size(image: OpenImage, content: FileContent) -> int:
    return sum(map(image.origin.locations.length.__getitem__, content.chunk_ids))


def _sizes(priority: Priority) -> list[int]:
    """A program that the container is loading comes sooner in several requests. A guess has time for long ones."""
    return [] if priority is Priority.GUESS else _PROGRAM_REQUESTS


class Predictor:
    def __init__(self, image: OpenImage, spawn: Callable[[str, Callable[[], Awaitable[None]]], None]) -> None:
        self._image = image
        self._spawn = spawn
        self._related: Related | None = None
        self._loading = trio.Lock()
        self._packages: set[tuple[int, bytes]] = set()
        self._programs: set[int] = set()
        self._windows: set[tuple[int, int]] = set()
        self._missed_names: Counter[tuple[bytes, int]] = Counter()
        self._scripts = 0

    async def first_read(self, file_id: int) -> bool:
        """Start fetching what follows from a file. Return True if a miss in it need not bring its neighbours."""
        image, content = self._image, self._image.index.content(file_id)
        if file_id in image.prefetch.data_files or (content.head and self._has_come(content)):
            return False
        async with self._loading:
            related = self._related = self._related or await blocking(Related, image.index)
        name, mode, directory = related.describe(file_id)
        if is_program(name, mode):
            if len(self._programs) >= _MOST_PROGRAMS or (b"." not in name and self._scripts >= _MOST_SCRIPTS):
                return False
            first = not self._programs
            self._take_programs(related, [file_id], Priority.READAHEAD)
            if first and self._programs:
                self._take_small(related.read_by_libc())
            if library := related.standard_library(name, directory):
                self._begin_package(related, *library)
                self._take_small(related.read_by_site(library[0]))
            return stored_size(image, content) <= WHOLE_PROGRAM
        # Python reads a source that has bytecode only to quote it.
        is_module = content.head or (name.endswith(b".py") and not related.has(directory, b"__pycache__"))
        if self._has_come(content):
            return False
        if is_module and (package := related.package_of(directory)) is not None:
            return self._begin_package(related, package, b".pyc" if content.head else b".py")
        return self._take_namesakes(related, name, directory) or self._take_nearest(content)

    def _begin_package(self, related: Related, package: int, suffix: bytes) -> bool:
        if (key := (package, suffix)) in self._packages:
            return False
        self._packages.add(key)
        self._spawn(f"package {key}", functools.partial(self._take_package, related, *key))
        return True

    def _take_namesakes(self, related: Related, name: bytes, directory: int) -> bool:
        """A second miss on one name in neighbouring folders is a search of them all, as for plug-ins."""
        key = (name, self._image.index.inode(directory).parent)
        self._missed_names[key] += 1
        if self._missed_names[key] != 2:
            return False
        self._take_small(related.namesakes(*key))
        return True

    def _take_small(self, file_ids: Iterable[int]) -> None:
        image = self._image
        contents = (image.index.content(each) for each in file_ids if each not in image.prefetch.profiled)
        chunk_ids = (
            chunk_id for content in contents if stored_size(image, content) <= _NEAR for chunk_id in content.chunk_ids
        )
        image.tiers.fetch(image.origin, chunk_ids, Priority.READAHEAD)

    def _take_nearest(self, content: FileContent) -> bool:
        """One small file, like a setting, is often all that a start reads in its window. A second brings it all."""
        origin, chunk_id = self._image.origin, content.chunk_ids[0]
        pack, offset = origin.locations.pack[chunk_id], origin.locations.offset[chunk_id]
        if len(content.chunk_ids) > 1 or (pack, offset // WINDOW) in self._windows:
            return False
        self._windows.add((pack, offset // WINDOW))
        self._image.tiers.fetch(origin, chunks_from(origin.locations, pack, offset, _NEAR), Priority.DEMAND)
        return True

    def _has_come(self, content: FileContent) -> bool:
        return not self._image.tiers.lacking(self._image.origin, map(self._image.origin.part, content.chunk_ids[:1]))

    async def _take_package(self, related: Related, package: int, suffix: bytes) -> None:
        image, origin = self._image, self._image.origin
        contents: list[FileContent] = []

        def plan() -> list[Span]:
            chunk_ids: list[int] = []
            room = _PACKAGE
            for content in map(image.index.content, related.modules(package, suffix)):
                if (size := stored_size(image, content)) <= _WHOLE_EXTENSION:
                    if (room := room - size) < 0:
                        break
                    chunk_ids += content.chunk_ids
                    contents.append(content)
            absent = (part for part in map(origin.part, chunk_ids) if not image.tiers.local.holds(part.digest))
            spans = gather(absent)
            # What a request reads through on its way costs nothing more to keep.
            return [Span(list(map(origin.part, chunks_within(origin.locations, span)))) for span in spans]

        lacking = [image.tiers.lacking(origin, span.parts) for span in await blocking(plan)]
        requests = image.tiers.fetcher.fetch(origin, (Span(parts) for parts in lacking if parts), Priority.GUESS)
        programs = itertools.chain(related.core_extensions(package), related.bundled_libraries(package))
        self._take_programs(related, programs, Priority.GUESS)
        for request in requests:
            await request.done.wait()
        # FUSE would cost four requests for each module, and one more for each 128 KiB of an extension.
        await blocking(lambda: [make_whole(image, each) for each in contents])

    def _take_programs(self, related: Related, file_ids: Iterable[int], priority: Priority) -> None:
        image = self._image
        for file_id in file_ids:
            content = image.index.content(file_id)
            if file_id in self._programs or file_id in image.prefetch.profiled or image.tiers.disk.has(content.digest):
                continue
            self._programs.add(file_id)
            whole = stored_size(image, content) <= WHOLE_PROGRAM
            image.tiers.fetch(
                image.origin, content.chunk_ids if whole else content.chunk_ids[:1], priority, _sizes(priority)
            )
            self._spawn(f"program {file_id}", functools.partial(self._follow, related, file_id, whole, priority))
            if not whole:
                self._spawn(f"borrow {file_id}", functools.partial(self._borrow, file_id))

    async def _follow(self, related: Related, file_id: int, whole: bool, priority: Priority) -> None:
        image, content = self._image, self._image.index.content(file_id)
        chunks: dict[int, bytes] = {}

        async def read(offset: int, length: int) -> bytes:
            positions = content.span(offset, length)
            for position in positions:
                if position not in chunks:
                    chunk_id = content.chunk_ids[position]
                    chunks[position] = await image.tiers.peek(image.origin, chunk_id)
            data = b"".join(chunks[position] for position in positions)
            return data[offset - content.start(positions.start) :][:length] if positions else b""

        with contextlib.suppress(Error):  # The container's own reads report what is wrong.
            if not (segments := elf.segments(await read(0, elf.HEAD))):
                self._scripts += 1
            for segment in [] if whole else elf.read_by_loader(segments):
                self._fetch_ranges(content, [(segment.offset, min(segment.size, _SEGMENT))], priority)
            directory = related.describe(file_id)[2]
            found = (related.library(name, directory) for name in await elf.needed(segments, read))
            if len(self._programs) < _MOST_PROGRAMS:
                self._take_programs(related, (each for each in found if each is not None), priority)

    async def _borrow(self, file_id: int) -> None:
        """Fetch what nodes have read of this file in any image, and have it put into the page cache at its opening."""
        image, content = self._image, self._image.index.content(file_id)
        with contextlib.suppress(Error):
            if records := await blocking(load_records, image.origin.store, content.digest):
                reads = Job(records).reads()[: len(content.chunk_ids)]
                ranges = [(read.offset, 1) for read in reads if read.offset >= 0]
                self._fetch_ranges(content, ranges, Priority.READAHEAD)
                image.prefetch.pages.add(file_id, [each for part in ranges for each in content.span(*part)])

    def _fetch_ranges(self, content: FileContent, ranges: list[tuple[int, int]], priority: Priority) -> None:
        positions = itertools.chain.from_iterable(itertools.starmap(content.span, ranges))
        chunk_ids = map(content.chunk_ids.__getitem__, positions)
        self._image.tiers.fetch(self._image.origin, chunk_ids, priority, _sizes(priority))
