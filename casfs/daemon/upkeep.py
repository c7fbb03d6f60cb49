"""Watches the cache from the serving process: notices what others delete from it, and reports when it is read-only."""

import contextlib
import errno
import functools
import os
from collections.abc import Awaitable, Callable, Coroutine
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

import structlog
import trio

from cache_tiers.disk import recovery
from cache_tiers.tasks import blocking
from casfs.cache_layout import CacheLayout
from casfs.daemon.health import Health
from casfs.node.image import OpenImage
from casfs.node.node import Node
from casfs.prefetch.prefetcher import Prefetcher

P = ParamSpec("P")
R = TypeVar("R")

_EVERY = 0.5

log = structlog.get_logger()


async def _fetch_documents(image: OpenImage) -> None:
    """Cache the image's documents again, so that the next serving process can take it over without the store."""
    await blocking(image.metadata.index)
    await blocking(image.metadata.locations)


def _write_error(directory: Path, folders: list[Path]) -> str | None:
    # After an error, ext4 refuses writes while it still shows as mounted read-write.
    try:
        with contextlib.suppress(FileNotFoundError):
            os.close(os.open(directory / "format", os.O_WRONLY))
    except OSError as error:
        return error.strerror
    return None if all(os.access(each, os.W_OK) or not each.exists() for each in folders) else os.strerror(errno.EROFS)


class Upkeep:
    def __init__(self, layout: CacheLayout, node: Node, prefetcher: Prefetcher, health: Health) -> None:
        self._layout = layout
        self._node = node
        self._prefetcher = prefetcher
        self._health = health
        self._checking = trio.Lock()

    async def run(self) -> None:
        failure = None
        while True:
            await self._notice_deletions()
            with contextlib.suppress(OSError):
                await blocking(self._layout.reopen_log)
            earlier, failure = failure, await blocking(self._failure)
            if earlier and not failure:
                await blocking(recovery.delete_uncounted, self._node.disk)
            self._health.report("cache", failure)
            await trio.sleep(_EVERY)

    def after_check(self, operation: Callable[P, Awaitable[R]]) -> Callable[P, Coroutine[Any, Any, R]]:
        """Wrap an operation that needs the cache, which may have been emptied since `run` last looked."""

        async def checked(*args: P.args, **kwargs: P.kwargs) -> R:
            await self._notice_deletions()
            return await operation(*args, **kwargs)

        return checked

    async def _notice_deletions(self) -> None:
        node = self._node
        async with self._checking:
            with contextlib.suppress(OSError):
                if await blocking(recovery.looks_whole, node.disk):
                    return
                await blocking(recovery.forget_missing, node.disk)
                node.opens.watch()
                for image in list(node.open_images.images.values()):
                    if not image.metadata.is_here():
                        self._prefetcher.spawn(image, "documents", functools.partial(_fetch_documents, image))
                self._layout.reopen_log()
                log.warning("files in the cache were deleted, and will be fetched again", cache=str(self._layout.root))

    def _failure(self) -> str | None:
        cache, state = self._layout.root, self._layout.state
        if reason := _write_error(cache, self._node.disk.folders):
            what = f"the cache {cache} ({reason}), so reads are not kept and new mounts fail"
        elif reason := _write_error(state, []):
            what = f"the state directory {state} ({reason}), so new mounts fail"
        else:
            return None
        return f"cannot write to {what}: repair its file system"
