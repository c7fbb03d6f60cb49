"""Read-ahead across files, for a program such as `tar` or `cp -r` that reads one after another in path order.

A small file costs several round trips through FUSE, which is more than writing it out for the kernel to read by itself.
Chunks are numbered in path order, so a file's *place* is the number of its last new chunk.
"""

import bisect
from array import array
from collections.abc import Awaitable, Callable

import trio

from cache_tiers.fetch.requests import Priority
from cache_tiers.locations import FileContent
from cache_tiers.tasks import blocking
from casfs.node.image import OpenImage
from casfs.prefetch.whole_files import make_whole

_NEAR = 16
# A step forward adds 1 to the evidence, and a jump takes this much away.
_JUMP = 4
_ENOUGH = 100
_LONGEST_PAUSE = 0.5
_LEAD_FILES = 1500
_LEAD_BYTES = 96 << 20
_BATCH = 200
_LARGEST = 8 << 20


class Scan:
    def __init__(self, image: OpenImage, spawn: Callable[[Callable[[], Awaitable[None]]], None]) -> None:
        """`spawn` runs work in the background, unless the last is still running."""
        self._image = image
        self._spawn = spawn
        self._advanced = trio.Event()
        self._evidence = 0
        self._position = 0
        self._reach = 0
        """The place up to which files have been made whole, and so are read unseen."""
        self._order: tuple[array[int], array[int]] | None = None

    async def before_read(self, inode: int, file_id: int, offset: int, length: int) -> None:
        if offset == 0 and self._continues(content := self._image.index.content(file_id)):
            self._spawn(self._run_ahead)
            # The reader has caught up. Pause it, or it would open the next files before they are whole.
            if content.size <= _LARGEST:
                with trio.move_on_after(_LONGEST_PAUSE):
                    await self._advanced.wait()

    def _continues(self, content: FileContent) -> bool:
        chunk_ids = content.chunk_ids
        place = max(chunk_ids, default=0)
        if self._position < place <= max(self._position, self._reach) + len(chunk_ids) + _NEAR:
            self._evidence, self._position = min(self._evidence + 1, 2 * _ENOUGH), place
            return self._evidence >= _ENOUGH
        # A copy of an earlier file has that one's place, so one jump does not end a scan.
        self._evidence = max(self._evidence - _JUMP, 0)
        if self._evidence < _ENOUGH:
            self._position = self._reach = place
        return False

    async def _run_ahead(self) -> None:
        """Make whole the files that follow the reader's, up to a bound. Each further miss calls for this again."""
        image = self._image
        self._order = self._order or await blocking(self._small_files)
        batch = self._coming()
        while batch and self._evidence >= _ENOUGH:
            chunk_ids = [chunk_id for content in batch for chunk_id in content.chunk_ids]
            image.tiers.fetch(image.origin, chunk_ids, Priority.READAHEAD)
            for start in range(0, len(batch), _BATCH):
                await self._make(batch[start : start + _BATCH])
                self._release_reader()
            batch = self._coming()
        self._release_reader()

    def _release_reader(self) -> None:
        self._advanced.set()
        self._advanced = trio.Event()

    def _coming(self) -> list[FileContent]:
        assert self._order
        places, numbers = self._order
        here, made = bisect.bisect(places, self._position), bisect.bisect(places, self._reach)
        coming: list[FileContent] = []
        room = min(_LEAD_BYTES, self._image.tiers.disk.limit // 8)
        for turn in range(here, min(here + _LEAD_FILES, len(places))):
            content = self._image.index.content(numbers[turn])
            if (room := room - content.size) < 0:
                break
            if turn >= made:
                coming.append(content)
        return coming

    async def _make(self, contents: list[FileContent]) -> None:
        image = self._image
        for content in contents:
            for chunk_id in content.chunk_ids:
                await image.tiers.fetcher.landed(image.origin, image.index.chunks.digest(chunk_id))
        wanted = [content for content in contents if max(content.chunk_ids) > self._position]
        if wanted and not await blocking(lambda: sum(make_whole(image, content) for content in wanted)):
            self._evidence = 0  # The cache has no room, or the store is down.
        self._reach = max(self._reach, *contents[-1].chunk_ids)

    def _small_files(self) -> tuple["array[int]", "array[int]"]:
        """Return their places, in order, and their numbers."""
        contents = enumerate(map(self._image.index.content, range(self._image.index.content_count)))
        keys = sorted(
            max(each.chunk_ids) << 32 | number for number, each in contents if each.chunk_ids and each.size <= _LARGEST
        )
        return array("I", (key >> 32 for key in keys)), array("I", (key & 0xFFFFFFFF for key in keys))
