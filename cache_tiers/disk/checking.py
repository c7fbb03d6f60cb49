"""Checks what the disk tier holds against its digests. Every function reads the disk, so call it in a worker thread."""

import contextlib
import fcntl
import mmap
import os
from collections.abc import Callable

from blake3 import blake3

from cache_tiers.digest import Digest, digest_of
from cache_tiers.disk import seals
from cache_tiers.disk.segments import data_start, read_table
from cache_tiers.disk.tier import Disk
from cache_tiers.errors import Damaged
from cache_tiers.packs import unpack_unsized

_READ = 1 << 20


class FileCheck:
    """Hashes a whole file in steps. The file is closed between them, so that it can be evicted meanwhile.

    A `direct` check reads past the page cache: it sees what the disk really holds, and displaces nobody's pages.
    """

    def __init__(self, disk: Disk, digest: Digest, direct: bool) -> None:
        self._disk = disk
        self._digest = digest
        self._direct = direct
        self._hasher = blake3()
        self._offset = 0

    def advance(self, most: int = 1 << 62) -> bool | None:
        """Read about this many bytes more. Return whether the file is sound, or None if there is more to read."""
        try:
            with self._disk.opened(self._digest) as descriptor:
                return self._advance(descriptor, self._offset + most)
        except OSError:
            return False

    def _advance(self, descriptor: int, stop: int) -> bool | None:
        size = os.fstat(descriptor).st_size
        if self._direct:
            with contextlib.suppress(OSError):  # Not every file system has direct reads.
                fcntl.fcntl(descriptor, fcntl.F_SETFL, os.O_DIRECT | os.O_NOATIME)
        # A mapping is aligned as direct reads need.
        with mmap.mmap(-1, _READ) as buffer, memoryview(buffer) as view:
            while self._offset < size and (count := os.preadv(descriptor, [view], self._offset)):
                self._hasher.update(view[:count])
                self._offset += count
                if stop <= self._offset < size:
                    return None
        return self._hasher.digest() == self._digest


def settle(disk: Disk, digest: Digest, direct: bool = False) -> bool:
    """Check a whole file now. Seal it if it is sound, and otherwise take it out of service."""
    doubt = disk.suspects.get(digest)
    return conclude(disk, digest, bool(FileCheck(disk, digest, direct).advance()), doubt)


def conclude(disk: Disk, digest: Digest, sound: bool, doubt: int | None) -> bool:
    """Act on a check's result, and return False on damage. `doubt` is what `suspects` had when the check began."""
    with disk.lock:
        if not sound:
            return not disk.drop_damaged(digest)
        if doubt is not None and disk.suspects.get(digest) == doubt:
            del disk.suspects[digest]
            with contextlib.suppress(OSError):
                status = os.stat(disk.path(digest))
                seals.seal(disk.path(digest), status.st_size, status.st_atime_ns)
    return True


def verify(disk: Disk, advance: Callable[[int, int], None]) -> tuple[int, list[int | Digest]]:
    """Check every segment and whole file, and remove the damaged. Return how many were checked, and those removed."""
    with disk.lock:
        keys = [key for key in disk.order.keys() if isinstance(key, int | bytes)]  # noqa: SIM118
    damaged = []
    for done, key in enumerate(keys):
        advance(done, len(keys))
        if not (settle(disk, key, direct=True) if isinstance(key, bytes) else _settle_segment(disk, key)):
            damaged.append(key)
    return len(keys), damaged


def _settle_segment(disk: Disk, number: int) -> bool:
    return _segment_is_sound(disk, number) or not disk.drop_damaged(number)


def _segment_is_sound(disk: Disk, number: int) -> bool:
    try:
        with disk.opened(number) as descriptor, open(descriptor, "rb", closefd=False) as file:
            table = read_table(disk.path(number))
            file.seek(data_start(len(table)))
            chunks = ((digest, file.read(length)) for digest, length in table)
            return all(
                digest == digest_of(stored) or digest == digest_of(unpack_unsized(stored)) for digest, stored in chunks
            )
    except (Damaged, OSError):
        return False
