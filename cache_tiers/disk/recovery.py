"""Carries the disk tier over a restart: counts its files at start, syncs new ones, and saves their last use."""

import contextlib
import itertools
import os
import random
import re
import stat
from collections.abc import Iterator
from pathlib import Path

from cache_tiers.digest import Digest
from cache_tiers.disk import checking, seals
from cache_tiers.disk.budget import Block, Key
from cache_tiers.disk.partial import extents
from cache_tiers.disk.segments import data_start, read_table
from cache_tiers.disk.space import footprint
from cache_tiers.disk.tier import Disk
from cache_tiers.errors import Damaged


def load(disk: Disk) -> None:
    """Count what is on the disk. Whole files that may have changed or been lost in the meantime become suspects."""
    mount, last_mount, stayed_mounted = disk.volume.identity(), disk.root / "boot", False
    with contextlib.suppress(OSError):
        stayed_mounted = last_mount.read_bytes() == mount
    found = sorted([*_segments(disk), *_whole_files(disk, stayed_mounted), *_documents(disk)], key=lambda item: item[0])
    listed = {bytes.fromhex(name) for name, _ in _listed(disk.root / "chunks", "[0-9a-f]{64}")}
    for _, key, size in found:
        with disk.lock:
            disk.order.add(key, footprint(size))
            if key in listed and isinstance(key, bytes):
                with contextlib.suppress(OSError, Damaged):
                    disk.add_listed_file(key, size, disk.chunk_list_path(key).read_bytes())
    _load_partial_files(disk)
    for digest in listed - disk.file_chunks.keys.keys():
        disk.drop(digest)
    with contextlib.suppress(OSError):
        last_mount.write_bytes(mount or b"")
    disk.numbers = itertools.count(max(disk.chunks.keys, default=0) + 1)
    disk.generation += 1
    disk.loaded = True


def _listed(directory: Path, pattern: str) -> Iterator[tuple[str, os.stat_result]]:
    for entry in os.scandir(directory):
        with contextlib.suppress(FileNotFoundError):
            if re.fullmatch(pattern, entry.name) and entry.is_file(follow_symlinks=False):
                yield entry.name, entry.stat()


def _segments(disk: Disk) -> Iterator[tuple[int, Key, int]]:
    # Oldest first: a chunk that was fetched again because it was damaged is then found in the later segment.
    for number, status in sorted((int(name), status) for name, status in _listed(disk.root / "segments", r"[1-9]\d*")):
        try:
            table = read_table(disk.path(number))
            disk.chunks.add(number, table, data_start(len(table)))
        except (Damaged, OSError):
            disk.drop(number)
        else:
            yield status.st_mtime_ns, number, status.st_size


def _whole_files(disk: Disk, stayed_mounted: bool) -> Iterator[tuple[int, Key, int]]:
    for name, status in _listed(disk.files, "[0-9a-f]{64}"):
        digest, synced = bytes.fromhex(name), stat.S_IMODE(status.st_mode) == seals.SYNCED
        if not synced:
            disk.unsynced.add(digest)
        if not (seals.is_sealed(status) and (synced or stayed_mounted)):
            disk.suspect(digest)
        yield status.st_atime_ns, digest, status.st_size


def _load_partial_files(disk: Disk) -> None:
    """Count what downloads have left. Anything else there is a write that was cut short."""
    for entry in os.scandir(disk.root / "partial"):
        digest = bytes.fromhex(entry.name) if re.fullmatch("[0-9a-f]{64}", entry.name) else b""
        with disk.lock, contextlib.suppress(OSError):
            if digest and not disk.has(digest):
                with open(entry, "rb") as file:
                    for extent in extents(file.fileno()):
                        disk.partials.count(digest, extent)
                os.chmod(entry, 0o600)  # This comes last, because it fails on a read-only file system.
            if digest not in disk.partials:
                os.unlink(entry)


def delete_uncounted(disk: Disk) -> None:
    """Delete the segments and partial files that could not be deleted while the file system was read-only."""
    with disk.lock, contextlib.suppress(OSError):
        for name, _ in _listed(disk.root / "segments", r"[1-9]\d*"):
            if not disk.has(int(name)):
                disk.drop(int(name))
        for name, _ in _listed(disk.root / "partial", "[0-9a-f]{64}"):
            disk.partials.remove_if_empty(bytes.fromhex(name))


def _documents(disk: Disk) -> Iterator[tuple[int, Key, int]]:
    return ((status.st_atime_ns, name, status.st_size) for name, status in _listed(disk.root / "documents", ".+"))


def looks_whole(disk: Disk) -> bool:
    """Check that the folders and one random entry exist, so that deletions by other programs are soon noticed."""
    with disk.lock:
        keys = disk.order.keys()
        return all(map(os.path.exists, disk.folders)) and (not keys or _is_there(disk, random.choice(keys)))


def forget_missing(disk: Disk) -> None:
    disk.make_folders()
    for key in disk.order.keys():  # noqa: SIM118
        with disk.lock:
            if disk.has(key) and not _is_there(disk, key):
                disk.losses += 1
                disk.partials.discard(key.digest) if isinstance(key, Block) else disk.drop(key)


def _is_there(disk: Disk, key: Key) -> bool:
    return os.path.exists(disk.partials.path(key.digest) if isinstance(key, Block) else disk.path(key))


def sync(disk: Disk) -> list[Digest]:
    """Sync a batch of whole files at once, since an fsync each would slow a start. Return those marked as synced."""
    with disk.lock:
        batch, disk.unsynced = [*disk.unsynced - disk.suspects.keys()], disk.unsynced & disk.suspects.keys()
    if not batch:
        return []
    synced = disk.volume.sync()
    if disk.volume.has_lost_writes:
        batch = [digest for digest in batch if checking.settle(disk, digest, direct=True)]
    if not synced:
        return []
    try:
        folder = os.open(disk.files, os.O_RDONLY)
    except FileNotFoundError:
        return []
    try:
        # Another file system may have been mounted here, with files of the same names that were never synced.
        return [digest for digest in batch if _mark_synced(disk, folder, digest)] if disk.volume.holds(folder) else []
    finally:
        os.close(folder)


def _mark_synced(disk: Disk, folder: int, digest: Digest) -> bool:
    with disk.lock, contextlib.suppress(OSError):
        # A file that was evicted and written anew meanwhile is not covered by the sync.
        if digest not in disk.unsynced:
            os.chmod(digest.hex(), seals.SYNCED, dir_fd=folder)
            return True
    return False


def save_recency(disk: Disk) -> None:
    """Keep the order of eviction across restarts, in the files' times."""
    with disk.lock:
        touched, disk.touched = disk.touched, {}
    for key, used in list(touched.items()):
        with contextlib.suppress(OSError):
            if isinstance(key, int):
                os.utime(disk.path(key), ns=(used, used))
            elif not isinstance(key, Block):
                seals.save_use(disk.path(key), used)
