"""Cuts a file's download into long ranges, and does the work of a range's thread: check once, write once."""

import contextlib
from collections.abc import Iterator
from typing import Protocol

from cache_tiers.digest import Buffer, Digest
from cache_tiers.fetch.decoders import Stored, decode
from cache_tiers.fetch.download import Download
from cache_tiers.fetch.origin import Origin
from cache_tiers.fetch.requests import Attempt, Chunks, Priority, Request, Work
from cache_tiers.fetch.spans import GAP, Part
from cache_tiers.local import LocalChunks
from cache_tiers.tasks import working_in_batches

_MOST_SPANS = 4
_COPY_BATCH = 2 << 20


class Owner(Protocol):
    local: LocalChunks

    def is_here_soon(self, origin: Origin, digest: Digest) -> bool: ...
    async def await_chunk(self, origin: Origin, digest: Digest) -> None: ...
    def had_wrong_bytes(self, each: "Range") -> None: ...
    def ended(self, each: "Range") -> None: ...


class Range(Request):
    """Chunks of a download that lie together in one pack."""

    bulk = True

    def __init__(self, job: "Job") -> None:
        super().__init__(job.origin, job.priority)
        self.download = job.download
        self.parts: list[Part] = []
        self.positions: dict[Digest, list[int]] = {}
        self.damaged = 0
        self._owner = job.owner
        self._arrived: dict[Digest, int] = {}

    def add(self, part: Part, position: int) -> None:
        if part.digest not in self.positions:
            self.parts.append(part)
            self.left += part.location.length
        self.positions.setdefault(part.digest, []).append(position)

    def each_position(self) -> Iterator[int]:
        return (position for positions in self.positions.values() for position in positions)

    def reaches(self, part: Part) -> bool:
        last = self.parts[-1].location
        return last.pack == part.location.pack and 0 <= part.location.offset - last.offset - last.length <= GAP

    def rest(self) -> list[Part]:
        return [part for part in self.parts if part.digest not in self._arrived]

    def bring(self, attempt: Attempt) -> None:
        download = self.download
        with working_in_batches(), contextlib.closing(attempt.receive()) as pieces:
            for chunks in pieces:
                self._store(chunks)
                self._arrived.update((digest, len(stored)) for digest, stored in chunks)
                if download.no_room:
                    break
        if self.damaged:
            self._owner.had_wrong_bytes(self)

    def brought(self) -> dict[Digest, int]:
        return {self.download.content.digest: sum(self._arrived.copy().values())}

    def already_used(self, digest: Digest, size: int) -> int:
        used = min(self.download.read_early, size)
        self.download.read_early -= used
        return used

    def close(self) -> None:
        self._owner.ended(self)
        self.done.set()

    def _size(self, position: int) -> int:
        return self.download.content.ends[position] - self.download.content.start(position)

    def _store(self, chunks: Chunks) -> None:
        positions = self.positions
        stored = [Stored(data, digest, self._size(positions[digest][0]), positions[digest]) for digest, data in chunks]
        in_memory = self.download.passes_the_disk()
        self.damaged += decode(stored, lambda checked: self.download.store(checked, in_memory), writes=not in_memory)


class Copy(Range):
    """Chunks of a download that lie elsewhere on this node, or unchecked in the file itself."""

    uses_store = False

    def rest(self) -> list[Part]:
        return []

    async def prepare(self) -> None:
        for digest in self.positions:
            await self._owner.await_chunk(self.origin, digest)

    def bring(self, attempt: Attempt) -> None:
        download, file = self.download, self.download.file
        batch: dict[int, Buffer] = {}
        for digest, positions in self.positions.items():
            for position in positions:
                if file.unchecked[position]:
                    file.confirm(position, digest)
            lacking, size = [position for position in positions if not file.present[position]], self._size(positions[0])
            if lacking and (data := self._owner.local.get(digest, size)):
                batch |= dict.fromkeys(lacking, data)
            if not batch or len(batch) * size >= _COPY_BATCH:
                download.store(batch)
                batch = {}
            if download.no_room or attempt.dropped:
                return
        download.store(batch)


class Job(Work):
    """A stretch of a file that is wanted. It is cut into ranges only as the link has room."""

    bulk = True

    def __init__(self, owner: Owner, download: Download, origin: Origin, positions: range, priority: Priority) -> None:
        self.owner = owner
        self.download = download
        self.origin = origin
        self.priority = priority
        self.urgent = priority is Priority.DEMAND
        self._next, self._stop = positions.start, positions.stop
        download.users += bool(self.queued)

    @property
    def queued(self) -> int:
        content = self.download.content
        return content.ends[self._stop - 1] - content.start(self._next) if self._next < self._stop else 0

    def take(self, size: int) -> list[Range]:
        ranges = self._cut(size)
        self.download.users += len(ranges)
        if not self.queued:
            self.call_off()
        return ranges

    def call_off(self) -> None:
        self._next = self._stop
        self.download.users -= 1
        self.download.wake()

    def _cut(self, size: int) -> list[Range]:
        """Take about `size` bytes of what is neither here nor on its way."""
        download, origin = self.download, self.origin
        chunk_ids, copy = download.chunk_ids(origin), Copy(self)
        remote: list[Range] = []
        chosen: dict[Digest, Range] = {}
        taken = 0
        while taken < size and (position := self._next_missing()) is not None:
            part = origin.part(chunk_ids[position])
            if download.file.unchecked[position] or self.owner.is_here_soon(origin, part.digest):
                target: Range | None = copy
            else:
                target = chosen.get(part.digest) or next((each for each in remote if each.reaches(part)), None)
            if target is None:
                # Where a pack ends, so does the range, unless it would be a sliver.
                if remote and (len(remote) == _MOST_SPANS or taken >= size // 4):
                    break
                remote.append(target := Range(self))
            target.add(part, position)
            chosen[part.digest] = download.ranges[position] = target
            taken += part.location.length
            self._next += 1
        return [each for each in (*remote, copy) if each.positions]

    def _next_missing(self) -> int | None:
        download, unwritten = self.download, self.download.unwritten
        # A guess that the file will be read has come true for the chunks that a reader took from memory.
        is_guess = self.priority in (Priority.PROFILE, Priority.GUESS)
        while (position := download.file.present.find(0, self._next, self._stop)) >= 0:
            if not (position in download.ranges or position in unwritten or (is_guess and unwritten.skipped[position])):
                self._next = position
                return position
            self._next = position + 1
        self._next = self._stop
        return None
