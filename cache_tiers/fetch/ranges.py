"""One large file's download, cut into long ranges, and the work of a range's thread: check once, write once."""

import contextlib
import os
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass, field

import trio

from cache_tiers.digest import Buffer, Digest, digest_of
from cache_tiers.disk.partial import PartialFile
from cache_tiers.errors import Damaged
from cache_tiers.fetch.requests import Origin, Priority, split_pieces
from cache_tiers.fetch.spans import GAP, Part, Span
from cache_tiers.packs import decode_chunk

Batch = dict[int, Buffer]
"""Checked chunks, by their position in the file."""

_MOST_SPANS = 4
_COPY_BATCH = 2 << 20


class Download:
    """A partial file, and the work on it. The trio thread changes it, but for `no_room`, which ranges set."""

    def __init__(self, file: PartialFile, chunk_list: bytes) -> None:
        self.file = file
        self.content = file.content
        """As the first origin to open it lists it. Its rows mean nothing to another origin: use `rows`."""
        self.chunk_list = chunk_list
        self.ranges: dict[int, Range] = {}
        """The range under way for each chunk that has one."""
        self.awaited: dict[int, int] = {}
        """How many reads wait for each chunk."""
        self.changed = trio.Event()
        self.users = 0
        self.idle = trio.CancelScope()
        """At its deadline the download is closed, unless it has users."""
        self.failures = 0
        """Ranges that have failed since one succeeded."""
        self.no_room = False
        self.read_early = 0
        """Bytes that were read before their range had ended and been counted as prefetched."""

    def rows(self, origin: Origin) -> Sequence[int]:
        """Return the file's chunks as rows of an origin that has opened this download."""
        return origin.downloads[self]

    def is_all_local(self, origin: Origin, holds: Callable[[Digest], bool]) -> bool:
        """Whether it can be finished without the network. Slow."""
        chunks = zip(self.rows(origin), self.file.present, self.file.unchecked, strict=True)
        return all(present or unchecked or holds(origin.chunks.digest(row)) for row, present, unchecked in chunks)

    def wake(self) -> None:
        self.changed.set()
        self.changed = trio.Event()


@dataclass(eq=False)
class Range:
    """What one thread brings: a span of a pack or, with no `parts`, chunks that are on this node already."""

    download: Download
    origin: Origin
    priority: Priority
    parts: list[Part] = field(default_factory=list)
    positions: dict[Digest, list[int]] = field(default_factory=dict)
    size: int = 0
    received: int = 0
    damaged: int = 0
    progressed: float = field(default_factory=time.monotonic)
    abandoned: bool = False

    def each_position(self) -> Iterator[int]:
        return (position for positions in self.positions.values() for position in positions)

    def reaches(self, part: Part) -> bool:
        last = self.parts[-1].location
        return last.pack == part.location.pack and 0 <= part.location.offset - last.offset - last.length <= GAP

    def receive(self, pieces: Generator[bytes | memoryview, None, None]) -> Generator[Batch, None, None]:
        """Yield the chunks that each piece of the span completes. A raw chunk stays a view of its piece. Blocks."""
        sizes, rows = self.origin.chunks.sizes, self.download.rows(self.origin)
        with contextlib.closing(pieces):
            for chunks in split_pieces(Span(self.parts), pieces):
                batch: Batch = {}
                for digest, stored in chunks:
                    self.received += len(stored)
                    positions = self.positions[digest]
                    try:
                        batch |= dict.fromkeys(positions, decode_chunk(stored, digest, sizes[rows[positions[0]]]))
                    except Damaged:
                        self.damaged += 1
                yield batch

    def copy(self, local: Callable[[Digest, int], bytes | None]) -> Generator[Batch, None, None]:
        """Yield the chunks that lie elsewhere on this node, and check those that lie in the file already. Blocks."""
        batch: Batch = {}
        for digest, positions in self.positions.items():
            size = self.origin.chunks.sizes[self.download.rows(self.origin)[positions[0]]]
            lacking = [position for position in positions if not self._confirm(position, digest, size)]
            if lacking and (data := local(digest, size)):
                batch |= dict.fromkeys(lacking, data)
            if not batch or len(batch) * size >= _COPY_BATCH:
                yield batch
                batch = {}
        yield batch

    def _confirm(self, position: int, digest: Digest, size: int) -> bool:
        file = self.download.file
        if file.unchecked[position]:
            file.unchecked[position], evictions = 0, file.evictions
            with contextlib.suppress(OSError):
                if digest_of(os.pread(file.descriptor, size, file.content.start(position))) == digest:
                    file.confirm(position, evictions)
        return bool(file.present[position])


@dataclass(eq=False)
class Job:
    """A stretch of a file that is wanted. It is cut into ranges only as connections come free."""

    download: Download
    origin: Origin
    priority: Priority
    next: int
    stop: int

    @property
    def left(self) -> int:
        content = self.download.content
        return content.ends[self.stop - 1] - content.start(self.next) if self.next < self.stop else 0

    def cut(self, size: int, is_local: Callable[[Digest], bool]) -> list[Range]:
        """Take about `size` bytes of what is neither present nor under way."""
        download, origin, file = self.download, self.origin, self.download.file
        rows, local = download.rows(origin), Range(download, origin, self.priority)
        remote: list[Range] = []
        chosen: dict[Digest, Range] = {}
        taken = 0
        while taken < size and (position := self._next_missing()) is not None:
            part = origin.part(row := rows[position])
            if file.unchecked[position] or is_local(part.digest):
                target = local
            elif part.digest in chosen:
                target = chosen[part.digest]
            else:
                if not any(each.reaches(part) for each in remote):
                    # Where a pack ends, so does the range, unless it would be a sliver.
                    if remote and (len(remote) == _MOST_SPANS or taken >= size // 4):
                        break
                    remote.append(Range(download, origin, self.priority))
                target = chosen[part.digest] = next(each for each in remote if not each.parts or each.reaches(part))
                target.parts.append(part)
            target.positions.setdefault(part.digest, []).append(position)
            target.size += origin.chunks.sizes[row]
            taken += origin.chunks.sizes[row]
            download.ranges[position] = target
            self.next += 1
        return [each for each in (*remote, local) if each.positions]

    def _next_missing(self) -> int | None:
        while (position := self.download.file.present.find(0, self.next, self.stop)) >= 0:
            if position not in self.download.ranges:
                self.next = position
                return position
            self.next = position + 1
        self.next = self.stop
        return None
