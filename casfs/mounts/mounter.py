"""Puts one mount in place or takes it away, in the mode that this user and this kernel allow."""

import contextlib
import errno
import functools
import os
from pathlib import Path

from cache_tiers.disk.eviction import Need
from cache_tiers.errors import Error, Unsupported
from cache_tiers.tasks import blocking
from casfs import syscalls
from casfs.cache_layout import CacheLayout
from casfs.fuse import worker
from casfs.fuse.slots import Slots
from casfs.mounts import stacks
from casfs.mounts.layers import WritableLayers
from casfs.mounts.support import NEEDS_ROOT, kernel_mode_obstacle
from casfs.mounts.table import MountRecord, MountTable
from casfs.node.image import OpenImage
from casfs.node.node import Node

_ROOM = 16 << 20
_INODES = 32


def check_target(target: Path, layout: CacheLayout) -> None:
    """This blocks, so call it from a worker thread."""
    for name, directory in ("cache", layout.root), ("state directory", layout.state):
        if target.is_relative_to(directory):
            raise Error(f"cannot mount on {target}, which is inside the {name}: choose another directory")
    if str(target) in syscalls.mount_points():
        raise Error(f"{target} is busy: something is mounted there already; unmount it, or choose another directory")
    try:
        occupied = any(target.iterdir())
    except FileNotFoundError:
        return
    except NotADirectoryError:
        raise Error(f"cannot mount on {target}, which is not a directory") from None
    except OSError as error:
        raise Error(f"cannot mount on {target}: {error.strerror}") from error
    if occupied:
        raise Error(f"{target} is not empty, and a mount would hide its files: choose an empty directory")


class Mounter:
    def __init__(self, node: Node, layout: CacheLayout, slots: Slots | None) -> None:
        self.table = MountTable(layout.mounts, layout.late)
        self.layers = WritableLayers(layout.layers, layout.root / "layers")
        self._node = node
        self._layout = layout
        self._slots = slots
        self.id_map_obstacle = functools.cache(lambda: kernel_mode_obstacle(layout.state, mapped=True))
        """Why kernel mode cannot serve a container in a user namespace, if it cannot. This blocks."""

    def check_allowed(self, mode: str, writable: bool, user_mount: bool) -> None:
        if self._slots is not None:
            return
        if not user_mount:
            raise Unsupported("running containers needs root: use sudo, or `casfs mount` to read the image")
        if writable:
            raise Unsupported("--rw needs root: use sudo, or mount read-only")
        if mode == "kernel":
            raise Unsupported(f"{NEEDS_ROOT}: use sudo, or --mode fuse")

    async def mount(self, record: MountRecord, image: OpenImage, mode: str) -> None:
        """The record is saved first, so that a process that is killed midway leaves nothing unaccounted for."""
        await blocking(self._prepare, record)
        fuse = "fuse" in (mode, record.mode) or self._slots is None
        await self._choose(record, "fuse" if fuse else "kernel", mode, record.why or NEEDS_ROOT)
        await self._stack(record, image, mode)
        if record.purpose == "mount":
            await blocking(self._note_mounted, record)

    def make_room(self) -> None:
        """Something else may have filled the disk, and a mount needs a few records and documents on it. This blocks."""
        disk, space = self._node.disk, os.statvfs(self._layout.root)
        if space.f_blocks and (short := _ROOM - space.f_bavail * space.f_frsize) > 0:
            disk.evict(disk.used - short, Need.RUNNING)
        disk.free_inodes(_INODES, Need.RUNNING)

    def _prepare(self, record: MountRecord) -> None:
        if record.purpose in ("mount", "volume"):
            try:
                record.path.mkdir(parents=True, exist_ok=True)
            except OSError as error:
                raise Error(f"cannot mount on {record.path}: {error.strerror}") from error

    def _note_mounted(self, record: MountRecord) -> None:
        record.shows = syscalls.our_mounts().get(str(record.path), "")
        with contextlib.suppress(OSError):
            self.table.save(record)

    async def _stack(self, record: MountRecord, image: OpenImage, mode: str) -> None:
        directory = self.table.directory(record.id)
        if self._slots is None:
            index = self._node.disk.path(image.metadata.document("index"))
            await blocking(worker.start, self._layout.root, record.id, index, record.digest.hex(), record.path)
            return
        flags = stacks.UNTRUSTED if record.purpose in ("mount", "volume") else 0
        lower = directory / "lower" if record.writable else record.path
        for path in {lower, record.path}:
            if path.parent == directory:
                await blocking(path.mkdir, exist_ok=True)
        if record.mode == "kernel":
            await self._node.integrity.check_suspects(image)
            erofs = await blocking(image.metadata.erofs_path, image.index)
            data = [self._node.disk.files, self._slots.main.path(record.slot, "files")]
            if image.prefetch.data_files and (large := self._slots.large):
                data[1:1] = large.path(record.slot, "files"), await blocking(self.table.late_files, record.id)
            covered = record.writable or record.purpose == "snapshot"
            try:
                await blocking(stacks.mount_kernel, erofs, data, directory / "meta", lower, flags, record.ids, covered)
            except Unsupported as error:
                if mode == "kernel" or record.ids:  # The slot's tree is shared, and so has the image's own IDs.
                    raise
                await self._choose(record, "fuse", mode, str(error))
        if record.mode == "fuse":
            await blocking(stacks.bind_view, self._slots.main.path(record.slot, "tree"), lower, flags)
        if record.writable:
            kept = record.purpose == "mount"
            layer = self.layers.path(record.target, record.digest) if kept else directory
            await blocking(stacks.mount_writable, lower, layer, record.path, flags, disposable=not kept)

    async def _choose(self, record: MountRecord, mode: str, asked: str, obstacle: str) -> None:
        record.mode = mode
        automatic = "root, and the kernel has EROFS and data-only overlay layers" if mode == "kernel" else obstacle
        record.why = automatic if asked == "auto" else "as asked"
        try:
            await blocking(self.table.save, record)
        except OSError as error:
            raise Error(f"cannot write to {self._layout.state} ({error.strerror}): free some space") from error

    def unmount(self, point: str, force: bool) -> None:
        """Unmount ours, and leave alone whatever else has been mounted at the same place since. This blocks."""
        if (top := syscalls.mount_points().get(point)) is None or top.source != syscalls.SOURCE:
            if not force and point in syscalls.our_mounts():
                raise Error(f"{point} is busy: something else is mounted over it; unmount that first")
            return
        target = Path(point)
        busy = f"{target} is busy: end what is using it (`fuser -vm` lists that), or add --force"
        if self._slots is None:
            if complaint := worker.stop(target, lazily=force):
                raise Error(busy if "busy" in complaint else f"cannot unmount {target}: {complaint}")
        elif force:
            syscalls.detach(target)
        else:
            try:
                syscalls.unmount(target)
            except OSError as error:
                reason = f"cannot unmount {target}: {os.strerror(error.errno or 0)}"
                raise Error(busy if error.errno == errno.EBUSY else reason) from error
