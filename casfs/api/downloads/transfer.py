"""Brings files from a store as a node does, with tiers that last for one download and a disk tier of its own."""

import contextlib
import contextvars
import itertools
import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import structlog
import trio

from cache_tiers.counters import Counters
from cache_tiers.digest import Digest
from cache_tiers.disk import checking, recovery
from cache_tiers.disk.eviction import Need
from cache_tiers.disk.tier import Disk
from cache_tiers.errors import Error
from cache_tiers.fetch.network import Network
from cache_tiers.fetch.origin import Origin
from cache_tiers.fetch.requests import Priority
from cache_tiers.locations import FileContent, Locations
from cache_tiers.memory import Memory
from cache_tiers.stores.base import Store
from cache_tiers.tasks import blocking
from cache_tiers.tiers import Tiers
from casfs.prefetch.warming import bring, is_downloaded
from indexer.format.index import Index
from indexer.format.metadata import load_locations

_MEMORY = 64 << 20
_NO_LIMIT = 1 << 60
_TIMEOUT = 60.0
_OPEN_FILES = 128

_warn: contextvars.ContextVar[Callable[[str], None]] = contextvars.ContextVar("warn")


def _as_warning(logger: Any, level: str, event: structlog.typing.EventDict) -> structlog.typing.EventDict:
    """Turn the tiers' log events into warnings, or structlog would print them. The program's own events pass."""
    if (warn := _warn.get(None)) is None:
        return event
    warn(": ".join(str(event[key]) for key in ("event", "error") if key in event))
    raise structlog.DropEvent


class _AllNeeded:
    def of_file(self, digest: Digest) -> Need:
        return Need.KEPT

    def of_chunks(self, keys: Iterable[int]) -> Need:
        return Need.KEPT

    def of_document(self, name: str) -> Need:
        return Need.KEPT

    def of_stretch(self, digest: Digest, offset: int, length: int) -> Need:
        return Need.KEPT

    def disputes(self, digest: Digest, chunk_list: bytes) -> bool:
        return False


@dataclass
class _Image:
    name: str
    index: Index
    origin: Origin
    tiers: Tiers


def space_for(contents: Iterable[FileContent]) -> int:
    """Return the most disk that a transfer takes. A small file's chunks lie beside it until the end."""
    return sum(content.size * (1 if is_downloaded(content) else 2) for content in contents)


class Transfer:
    def __init__(self, store: Store, single_try: Store, name: str, index: Index, directory: Path) -> None:
        """`single_try` is the same store with no retries, as the tiers make their own.

        Whatever an earlier transfer left in `directory` is checked and used.
        """
        self._store = store
        self._single_try = single_try
        self._name = name
        self._index = index
        self._counters = Counters()
        self._disk = Disk(directory, _NO_LIMIT, _AllNeeded(), self._counters)
        self._interrupted = threading.Event()

    def run(
        self, contents: Sequence[FileContent], progress: Callable[[int, int], None], warn: Callable[[str], None]
    ) -> int:
        """Return the bytes fetched. The event loop has a thread of its own, since the caller's may be running one."""
        if _as_warning not in (processors := structlog.get_config()["processors"]):
            processors.insert(0, _as_warning)
        recovery.load(self._disk)
        for digest in list(self._disk.suspects):
            checking.settle(self._disk, digest)
        origin = Origin(self._single_try, self._index.chunks, load_locations(self._store, self._index), self._relocated)
        with ThreadPoolExecutor(1, initializer=_warn.set, initargs=(warn,)) as thread:
            try:
                thread.submit(trio.run, self._run, origin, contents, progress).result()
            except ExceptionGroup as group:
                raise _first(group) from None
            finally:
                self._interrupted.set()
        if not all(self._disk.has(content.digest) for content in contents):
            raise Error(f"cannot write all of {self._name} to {self._disk.root}: free some disk, and download it again")
        return origin.timeline.fetched

    def path(self, content: FileContent) -> Path:
        return Path(self._disk.path(content.digest))

    def _relocated(self) -> Locations | None:
        with contextlib.suppress(Error):
            return load_locations(self._single_try, self._index)
        return None

    async def _run(self, origin: Origin, contents: Sequence[FileContent], progress: Callable[[int, int], None]) -> None:
        try:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._cancel_when_interrupted, nursery.cancel_scope)
                network = Network(nursery, None, self._counters)
                tiers = Tiers(Memory(_MEMORY), self._disk, network, self._counters, _TIMEOUT)
                tiers.loaded.set()
                await self._bring(_Image(self._name, self._index, origin, tiers), contents, progress)
                nursery.cancel_scope.cancel()
        finally:
            # After this, a request's thread that is still running can write to none of them.
            for download in list(origin.downloads):
                self._disk.partials.close(download.file)

    async def _cancel_when_interrupted(self, scope: trio.CancelScope) -> None:
        await blocking(self._interrupted.wait)
        scope.cancel()

    async def _bring(
        self, image: _Image, contents: Sequence[FileContent], progress: Callable[[int, int], None]
    ) -> None:
        lacking = [content for content in contents if not self._disk.has(content.digest)]
        # Chunks are numbered in path order, which is how they lie in packs.
        lacking.sort(key=lambda content: max(content.chunk_ids, default=0))
        total, done, batch_size = sum(content.size for content in lacking), 0, 0

        async def advanced(part: int, whole: int) -> None:
            progress(done + batch_size * part // max(whole, 1), total)

        # Each download of a batch takes a descriptor.
        counts = itertools.accumulate(map(is_downloaded, lacking))
        for _, pairs in itertools.groupby(zip(counts, lacking, strict=True), lambda pair: pair[0] // _OPEN_FILES):
            batch = [content for _, content in pairs]
            batch_size = sum(content.size for content in batch)
            await bring(image, batch, Priority.WARM, advanced)
            image.tiers.call_off(image.origin)
            done += batch_size


def _first(error: Exception) -> Exception:
    return _first(error.exceptions[0]) if isinstance(error, ExceptionGroup) else error
