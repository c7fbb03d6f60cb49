"""Reads every whole file in turn, a little at a time, to find damage that has left no trace in its metadata."""

import contextlib
import time
from collections.abc import Iterable

from cache_tiers.digest import Digest
from cache_tiers.disk import seals
from cache_tiers.disk.checking import FileCheck, conclude
from cache_tiers.disk.tier import Disk

_STEP = 8 << 20


class Scrub:
    """Every method may wait for the disk. Only one thread at a time may call `advance`."""

    def __init__(self, disk: Disk) -> None:
        self._disk = disk
        self._verity = seals.has_verity(disk.root)
        self._due: set[Digest] = set()
        """A set has another order in each process, so a daemon that restarts often still gets to every file."""
        self._first: list[Digest] = []
        self._current: tuple[Digest, FileCheck, int | None] | None = None

    @property
    def is_done(self) -> bool:
        return not (self._due or self._current or self._disk.suspects)

    def begin(self) -> None:
        self._due = {key for key in self._disk.order.keys() if isinstance(key, bytes)}  # noqa: SIM118

    def prefer(self, digests: Iterable[Digest]) -> None:
        """Check these files before the others, unless this round has checked them already."""
        self._first += self._due.intersection(digests)

    def note_synced(self, digests: Iterable[Digest]) -> None:
        """A new file is first checked in the next round, unless checking it now would put it under fs-verity."""
        if self._verity:
            self._due.update(digests)

    def advance(self, seconds: float) -> None:
        end = time.monotonic() + seconds
        while time.monotonic() < end and (self._current or self._take_next()):
            assert self._current
            digest, check, doubt = self._current
            if (sound := check.advance(_STEP)) is not None:
                self._current = None
                conclude(self._disk, digest, sound, doubt)
                if sound and self._verity:
                    with contextlib.suppress(OSError), self._disk.opened(digest) as descriptor:
                        seals.enable_verity(descriptor)

    def _take_next(self) -> bool:
        with self._disk.lock:
            while self._first and self._first[-1] not in self._due:
                self._first.pop()
            if self._first:
                digest = self._first.pop()
            elif self._disk.suspects:
                digest = next(reversed(self._disk.suspects))
            elif self._due:
                digest = self._due.pop()
            else:
                return False
            self._due.discard(digest)
            self._current = digest, FileCheck(self._disk, digest, direct=True), self._disk.suspects.get(digest)
            return True
