"""The slow work on the disk tier: counting it at start, making writes durable, and checking for rot."""

import contextlib
import ctypes
import itertools
import os
import random
import re
import stat
from collections.abc import Callable, Iterator
from pathlib import Path

import structlog
from blake3 import blake3

from cache_tiers.digest import Digest, digest_of
from cache_tiers.disk.partial import extents
from cache_tiers.disk.partials import Block
from cache_tiers.disk.segments import data_start, read_table
from cache_tiers.disk.tier import SYNCED, Disk, Key, footprint
from cache_tiers.errors import Damaged
from cache_tiers.packs import unpack_unsized

log = structlog.get_logger()

_libc = ctypes.CDLL(None)


def load(disk: Disk) -> None:
    """Count what is on the disk. After a reboot, a whole file that was never synced stays only if it is sound."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_bytes()
    last_boot = disk.root / "boot"
    rebooted = not last_boot.exists() or last_boot.read_bytes() != boot
    found = sorted([*_segments(disk), *_whole_files(disk, rebooted), *_documents(disk)], key=lambda item: item[0])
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
        last_boot.write_bytes(boot)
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


def _whole_files(disk: Disk, rebooted: bool) -> Iterator[tuple[int, Key, int]]:
    for name, status in _listed(disk.files, "[0-9a-f]{64}"):
        digest = bytes.fromhex(name)
        if stat.S_IMODE(status.st_mode) != SYNCED:
            if rebooted and not _file_is_sound(disk, digest):
                log.warning("removed a cached file that was half written when the machine stopped", file=name)
                disk.drop(digest)
                continue
            disk.unsynced.add(digest)
        yield status.st_mtime_ns, digest, status.st_size


def _load_partial_files(disk: Disk) -> None:
    """Count what downloads have left. Anything else there is a write that was cut short."""
    for entry in os.scandir(disk.root / "partial"):
        digest = bytes.fromhex(entry.name) if re.fullmatch("[0-9a-f]{64}", entry.name) else b""
        with disk.lock, contextlib.suppress(OSError):
            if digest and not disk.has(digest):
                os.chmod(entry, 0o600)
                with open(entry, "rb") as file:
                    for extent in extents(file.fileno()):
                        disk.partials.count(digest, extent)
            if digest not in disk.partials:
                os.unlink(entry)


def _documents(disk: Disk) -> Iterator[tuple[int, Key, int]]:
    return ((status.st_mtime_ns, name, status.st_size) for name, status in _listed(disk.root / "documents", ".+"))


def looks_whole(disk: Disk) -> bool:
    """Look for the folders, and for one thing at random, so that what something else deletes is soon noticed."""
    with disk.lock:
        keys = disk.order.keys()
        return all(map(os.path.exists, disk.folders)) and (not keys or _is_there(disk, random.choice(keys)))


def forget_missing(disk: Disk) -> None:
    disk.make_folders()
    for key in disk.order.keys():  # noqa: SIM118
        with disk.lock:
            if disk.has(key) and not _is_there(disk, key):
                disk.partials.discard(key.digest) if isinstance(key, Block) else disk.drop(key)


def _is_there(disk: Disk, key: Key) -> bool:
    return os.path.exists(disk.partials.path(key.digest) if isinstance(key, Block) else disk.path(key))


def sync(disk: Disk) -> None:
    """One sync for a batch of whole files, since an fsync each would slow a start."""
    with disk.lock:
        batch, disk.unsynced = disk.unsynced, set()
    if not batch:
        return
    directory = os.open(disk.root, os.O_RDONLY)
    try:
        if _libc.syncfs(directory) != 0:
            return
    finally:
        os.close(directory)
    for digest in batch:
        with disk.lock, contextlib.suppress(OSError):
            # One that was evicted and written anew meanwhile is not covered by this sync.
            if digest not in disk.unsynced:
                os.chmod(disk.path(digest), SYNCED)


def save_recency(disk: Disk) -> None:
    """Keep the order of eviction across restarts, as modification times."""
    with disk.lock:
        touched, disk.touched = disk.touched, {}
    for key, used in list(touched.items()):
        with contextlib.suppress(OSError):
            if not isinstance(key, Block):
                os.utime(disk.path(key), ns=(used, used))


def verify(disk: Disk, advance: Callable[[int, int], None]) -> tuple[int, list[Key]]:
    """Check every segment and whole file, and remove the damaged. Return how many were checked, and those removed."""
    with disk.lock:
        keys = [key for key in disk.order.keys() if isinstance(key, int | bytes)]  # noqa: SIM118
    damaged: list[Key] = []
    for done, key in enumerate(keys):
        advance(done, len(keys))
        sound = _file_is_sound(disk, key) if isinstance(key, bytes) else _segment_is_sound(disk, key)
        if not sound and disk.drop(key):
            damaged.append(key)
    return len(keys), damaged


def _file_is_sound(disk: Disk, digest: Digest) -> bool:
    hasher = blake3()
    try:
        with disk.opened(digest) as descriptor:
            while block := os.read(descriptor, 1 << 20):
                hasher.update(block)
    except OSError:
        return False
    return hasher.digest() == digest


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
