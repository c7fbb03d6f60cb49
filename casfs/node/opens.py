"""Watches opens of whole files. The kernel serves those by itself, so eviction would take them for unused."""

import binascii
import contextlib
import os
import re
import weakref
from collections.abc import Collection, Iterable

import inotify_simple
import structlog
import trio

from cache_tiers.tiers import Tiers
from casfs.node.image import OpenImage

# The kernel's queue of 16,384 events holds far more than arrive in this time.
_INTERVAL = 0.02
_NAME = re.compile(rb"[0-9a-f]{64}")

log = structlog.get_logger()


class NativeOpens:
    def __init__(self, tiers: Tiers, images: Collection[OpenImage]) -> None:
        self._tiers = tiers
        self._images = images
        self._watch: inotify_simple.INotify | None = None
        self.watch()

    def watch(self) -> None:
        """Call again when the folder of whole files has been made anew."""
        try:
            if self._watch is None:
                self._watch = inotify_simple.INotify(nonblocking=True)
                weakref.finalize(self, self._watch.close)
            self._watch.add_watch(self._tiers.disk.files, inotify_simple.flags.OPEN)
        except OSError as error:
            log.warning("native opens go uncounted: raise fs.inotify.max_user_instances", error=error.strerror)

    async def follow(self) -> None:
        while self._watch is not None:
            await trio.lowlevel.wait_readable(self._watch.fileno())
            await trio.sleep(_INTERVAL)
            self.drain()

    def drain(self) -> None:
        if self._watch is None:
            return
        disk, counters = self._tiers.disk, self._tiers.counters
        events = b""
        with contextlib.suppress(BlockingIOError):
            while True:
                events += os.read(self._watch.fileno(), 1 << 17)
        ours, disk.own_opens = disk.own_opens, set()
        # An object for each event would cost several times what the kernel spends on the open.
        opened = [digest for digest in map(binascii.unhexlify, _NAME.findall(events)) if digest not in ours]
        counters.native_opens += len(opened)
        counters.disk.bytes += disk.touch(*opened)
        self._attribute(dict.fromkeys(opened))
        for image in self._images:
            if image.origin.unused:
                counters.prefetch_used += sum(_use(image, digest) for digest in opened)

    def _attribute(self, digests: Iterable[bytes]) -> None:
        """The kernel does not say who opened a file. Of the mounted images that have it, take the last one started."""
        mounted = (image for image in self._images if image.files.mounted)
        images = sorted(mounted, key=lambda image: -image.files.start.began)
        for digest in digests:
            for image in images:
                if (file_id := image.index.find_content(digest)) is not None:
                    image.files.start.opened(file_id, image.index.content(file_id))
                    break


def _use(image: OpenImage, digest: bytes) -> int:
    if (size := image.origin.unused.pop(digest, None)) is not None:
        return size
    if (file_id := image.index.find_content(digest)) is None:
        return 0
    chunk_ids = image.index.content(file_id).chunk_ids
    return sum(image.origin.unused.pop(image.index.chunks.digest(chunk_id), 0) for chunk_id in chunk_ids)
