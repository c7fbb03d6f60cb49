"""Watches the cache directory from the serving process: writes again what is deleted, and says when it cannot."""

import contextlib
import errno
import functools
import os
from collections.abc import Callable

import structlog
import trio

from cache_tiers.disk import recovery
from cache_tiers.errors import Error
from cache_tiers.tasks import blocking
from casfs.cache_layout import CacheLayout
from casfs.daemon import descriptors
from casfs.daemon.config import Held
from casfs.daemon.health import Health
from casfs.mounts.mounts import Mounts
from casfs.node.image import OpenImage
from casfs.node.node import Node

_EVERY = 0.5

log = structlog.get_logger()


async def _fetch_documents(image: OpenImage) -> None:
    """With these the next serving process can take the image over, whether or not the store answers."""
    await blocking(image.metadata.index)
    await blocking(image.metadata.locations)


class Upkeep:
    def __init__(self, layout: CacheLayout, held: Held, node: Node, mounts: Mounts, health: Health) -> None:
        self._layout = layout
        self._held = held
        self._node = node
        self._mounts = mounts
        self._health = health
        self._folders = [layout.mounts, layout.layers, layout.pins]

    async def run(self, serve_control: Callable[[int], None]) -> None:
        """`serve_control` is given each new control socket."""
        while True:
            failure = None
            try:
                if not await blocking(self._is_whole):
                    await self._restore(serve_control)
                await blocking(self._layout.reopen_log)
                await blocking(self._check_writable)
            except (Error, OSError) as error:
                reason = error.strerror if isinstance(error, OSError) else error
                failure = (
                    f"cannot write to the cache {self._layout.root} ({reason}), so reads are not kept and new mounts "
                    "fail: repair its file system"
                )
            self._health.report("cache", failure)
            await trio.sleep(_EVERY)

    def _is_whole(self) -> bool:
        paths = [*self._folders, *self._node.pins.paths(), *self._mounts.record_paths()]
        return (
            all(map(os.path.exists, paths))
            and descriptors.has_control(self._layout, self._held)
            and recovery.looks_whole(self._node.disk)
        )

    async def save_records(self) -> None:
        """Write again what the next serving process could not get from the store."""
        node, layout = self._node, self._layout
        # The holder claims the directory again, unless it has been removed and another daemon was quicker.
        with trio.move_on_after(1), contextlib.suppress(OSError):
            while not layout.pid.exists():
                await trio.sleep(0.05)
        if layout.has_other_holder(self._held.holder):
            raise Error("another daemon has taken it")
        for folder in self._folders:
            await blocking(folder.mkdir, mode=0o700, exist_ok=True)
        layout.reopen_log()
        await self._mounts.save_records()
        await node.pins.save_records()
        await blocking(node.logins.save)

    async def _restore(self, serve_control: Callable[[int], None]) -> None:
        node, layout = self._node, self._layout
        await self.save_records()
        await blocking(recovery.forget_missing, node.disk)
        node.opens.watch()
        for image in list(node.open_images.images.values()):
            if not image.metadata.is_here():
                self._mounts.prefetcher.spawn(image, "documents", functools.partial(_fetch_documents, image))
        await trio.lowlevel.checkpoint_if_cancelled()  # A daemon that is ending has removed its socket itself.
        if not descriptors.has_control(layout, self._held):
            control = descriptors.open_control(layout, self._held)
            descriptors.send_control(self._held, control)
            serve_control(control)
        log.warning("files in the cache were deleted; what the daemon needs is back", cache=str(layout.root))

    def _check_writable(self) -> None:
        # After an error, ext4 refuses writes while it still shows as mounted read-write.
        with contextlib.suppress(FileNotFoundError):
            os.close(os.open(self._layout.marker, os.O_WRONLY))
        if not all(os.access(folder, os.W_OK) or not folder.exists() for folder in self._node.disk.folders):
            raise OSError(errno.EROFS, os.strerror(errno.EROFS))
