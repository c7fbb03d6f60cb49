"""The chunks that `casfs://` has read, shared by a user's processes. It holds them as stored, and readers check them.

The cache only saves time: when it cannot be used, every chunk is a miss.
"""

import contextlib
import fcntl
import os
import shutil
import sqlite3
import struct
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import diskcache

from cache_tiers.digest import Buffer, Digest
from cache_tiers.errors import Denied
from cache_tiers.fetch.spans import Span
from casfs.api import user_cache
from casfs.api.reporting import warn

_F_OFD_SETLK = 37
_FLOCK = struct.Struct("hhqqi4x")
_LONGEST_WAIT = 30.0


class _BytesOnly(diskcache.Disk):  # type: ignore[misc]  # diskcache has no types.
    def fetch(self, mode: int, filename: str | None, value: Any, read: bool) -> bytes | None:
        """diskcache would unpickle an entry that says so, which runs code."""
        data = super().fetch(mode, filename, value, read) if mode != diskcache.core.MODE_PICKLE else None
        return data if isinstance(data, bytes) else None


class ChunkCache:
    """Any thread may call any method, also after a fork."""

    def __init__(self, enabled: bool) -> None:
        self._limit = user_cache.limit("CASFS_CHUNK_CACHE_SIZE", "10G") if enabled else 0
        self._directory: Path | None = None
        self._cache: diskcache.Cache | None = None

    def get(self, digest: Digest) -> bytes | None:
        with self._opened() as cache:
            found: bytes | None = None if cache is None else cache.get(digest)
            return found
        return None

    def put(self, chunks: Mapping[Digest, Buffer]) -> None:
        with self._opened() as cache:
            if cache is not None and chunks:
                with cache.transact():
                    for digest, stored in chunks.items():
                        cache.set(digest, bytes(stored))

    @contextlib.contextmanager
    def fetching(self, span: Span) -> Iterator[None]:
        """Wait while another reader fetches some of the same bytes, and keep others waiting until the block ends.

        Each pack has a stretch of one empty file, in which a span locks its own bytes.
        """
        start = (int.from_bytes(span.pack[:4]) >> 2 << 32) + span.start
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(OSError):
                if self._directory and self._limit:
                    descriptor = os.open(self._directory / "fetching", os.O_RDWR | os.O_CREAT, 0o600)
                    stack.callback(os.close, descriptor)
                    _lock(descriptor, fcntl.F_WRLCK, start, span.size)
                    # Unlock explicitly, since a fork by another thread would keep the lock after we close the file.
                    stack.callback(_lock, descriptor, fcntl.F_UNLCK, start, span.size)
            yield

    @contextlib.contextmanager
    def _opened(self) -> Iterator[diskcache.Cache | None]:
        """Yield the cache. A failure of the cache ends the block, and is not raised."""
        if self._cache is None and self._limit:
            with self._tolerated():
                self._directory = user_cache.directory("chunks-v1", 0o700)
                self._cache = diskcache.Cache(
                    self._directory, timeout=5, disk=_BytesOnly, size_limit=self._limit, sqlite_mmap_size=0
                )
        with self._tolerated():
            yield self._cache

    @contextlib.contextmanager
    def _tolerated(self) -> Iterator[None]:
        try:
            yield
        except diskcache.Timeout:
            pass
        except (OSError, Denied, sqlite3.Error) as error:
            self._cache = None
            if type(error) is sqlite3.DatabaseError and self._directory:  # The database is damaged.
                shutil.rmtree(self._directory, ignore_errors=True)
            elif self._limit:
                self._limit = 0
                warn(f"casfs:// reads are not cached ({error}): set CASFS_DOWNLOAD_DIR to a directory with room")


def _lock(descriptor: int, kind: int, start: int, length: int) -> None:
    """Wait for the lock, but only for a while, since the process that holds it may be stopped."""
    deadline = time.monotonic() + _LONGEST_WAIT
    while time.monotonic() < deadline:
        with contextlib.suppress(BlockingIOError):
            fcntl.fcntl(descriptor, _F_OFD_SETLK, _FLOCK.pack(kind, os.SEEK_SET, start, length, 0))
            return
        time.sleep(0.005)
