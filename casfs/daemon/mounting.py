"""The control operations on mounts."""

import os
import re
import time
from pathlib import Path

import trio

from cache_tiers.errors import Error, NotFound
from cache_tiers.tasks import blocking
from casfs.cache_layout import CacheLayout
from casfs.control.operations import Mounted, MountSummary, Unmounted, Warnings
from casfs.daemon.starts import Starts
from casfs.mounts.layers import WritableLayer
from casfs.mounts.mounter import check_target
from casfs.mounts.mounts import Mounts
from casfs.mounts.table import MountRecord
from casfs.node.node import Node
from casfs.node.open_images import ImageHandle
from casfs.node.resolve import Found


class Mounting:
    def __init__(self, node: Node, mounts: Mounts, starts: Starts, layout: CacheLayout) -> None:
        self._starts = starts
        self._node = node
        self._mounts = mounts
        self._layout = layout

    async def mount(
        self,
        id: str,
        store: str,
        image: str,
        target: str | None = None,
        mode: str = "auto",
        rw: bool = False,
        prefetch: bool = True,
        fill: bool = False,
        record: bool = False,
        checkpoints: bool = False,
        label: str | None = None,
    ) -> Mounted:
        """Mount at `target`, or without one as a container's root. The client chooses `id`, so it can ask again."""
        mounts, asked = self._mounts, time.monotonic()
        _check_id(id)
        mounts.mounter.check_allowed(mode, rw, user_mount=target is not None)
        path = Path(target) if target else mounts.table.directory(id) / "root"
        async with mounts.locked(id), mounts.locked(str(path)):
            if id in mounts.live:
                return self._describe(mounts.live[id].record, Found(ImageHandle(mounts.image_of(id), lambda: None)))
            if target:
                await self._make_way(path)
            await blocking(mounts.mounter.make_room)
            erofs = mounts.privileged and mode != "fuse" and not record
            found = await self._node.resolver.by_name(store, image, erofs=erofs, checkpoints=checkpoints)
            with found.handle as opened:
                opened.metadata.name = label or opened.name
                command, boots = mounts.table.command_of(id), prefetch and not found.checkpoints
                if boots:
                    mounts.prefetcher.prefetch(opened, command=command)
                digest = opened.index.digest
                entry = MountRecord(
                    id,
                    "mount" if target else "container",
                    bytes(path),
                    store,
                    label or image,
                    digest,
                    mounts.session,
                    0,
                )
                entry.writable, entry.recording, entry.fill = rw, record, fill
                if rw and target:
                    found.warnings += await self._prepare_layer(WritableLayer(entry.target, image, digest))
                await mounts.add(entry, opened, mode)
                # A learned record would show the paths in a checkpoint's files.
                learnable = boots and not target and digest not in self._node.open_images.keyring.entries
                self._starts.mounted(opened, asked, command, learnable)
                return self._describe(entry, found)

    async def umount(
        self, target: str, force: bool = False, discard: bool = False, leftovers: bool = False
    ) -> Unmounted:
        """`discard` deletes the mount's layer. With no mount there, `leftovers` deletes all that earlier ones left."""
        layers = self._mounts.mounter.layers
        async with self._mounts.locked(target):
            if (record := self._at(target)) is None:
                await self._mounts.notice_unmounted()
                record = self._at(target)
            key = record.target if record else os.fsencode(target)
            await self._mounts.forget_unused()
            if record is None and not (leftovers and layers.at(key)):
                raise NotFound(f"{target} is not a mount of the cache {self._layout.root}: see `casfs mounts`")
            if record:
                await self._mounts.remove(record.id, force)
            elif any(other.record.target == key for other in self._mounts.live.values()):
                raise Error(f"the mount on {target} has been moved or detached, and is in use: see `casfs mounts`")
            in_use = bool(record and record.detached)
            if in_use and discard and record and record.writable:
                raise Error(
                    f"{target} is unmounted, but nothing was discarded, as a container or process still uses it"
                )
            own = [path for path in layers.at(key) if not record or path == layers.path(key, record.digest)]
            if discard or record is None:
                async with self._mounts.locked_layers(key):
                    await blocking(layers.discard, key, record.digest if record else None)
        kept = own and record and record.writable and not discard
        return {"kept": str(own[0] / "upper") if kept else None, "in_use": in_use}

    async def release(self, id: str) -> Warnings:
        _check_id(id)
        mount = self._mounts.live.get(id)
        warnings = list(mount.image.timeline.warnings) if mount and mount.image else []
        await self._mounts.end_container(id, abandoned=False)
        return {"warnings": warnings}

    async def mounts(self) -> list[MountSummary]:
        await self._mounts.notice_unmounted()
        live = self._mounts.live.values()
        return [_summary(mount.record) | {"target": mount.point} for mount in live if mount.mounted]

    async def read(self, id: str, row: int, offset: int, length: int) -> bytes | bytearray:
        with trio.move_on_after(self._node.tiers.read_timeout):
            if mount := self._mounts.live.get(id):
                await mount.settled.wait()
        return await self._mounts.image_of(id).files.read(row, offset, length)

    def _at(self, point: str) -> MountRecord | None:
        records = (mount.record for mount in self._mounts.live.values() if mount.point == point and mount.mounted)
        return next((record for record in records if record.purpose == "mount"), None)

    async def _prepare_layer(self, layer: WritableLayer) -> list[str]:
        """Add the mount straight after, with no wait between: until then the layer counts as unused."""
        async with self._mounts.locked_layers(layer.target):
            if other := self._mounts.writer_at(layer.target):
                raise Error(f"the writable layer of {other.record.path} is in use at {other.point}: unmount that first")
            return await blocking(self._mounts.mounter.layers.prepare, layer)

    async def _make_way(self, path: Path) -> None:
        if self._at(str(path)):
            await self._mounts.notice_unmounted()
        await self._mounts.forget_unused()
        await blocking(check_target, path, self._layout)

    def _describe(self, record: MountRecord, found: Found) -> Mounted:
        return {
            **_summary(record),
            "why": record.why,
            "directory": str(self._mounts.table.directory(record.id)),
            "config": found.handle.image.index.tables.config.decode(errors="replace"),
            "checkpoints": found.checkpoints.hex() if found.checkpoints else None,
            "checkpointed": found.checkpointed.hex() if found.checkpointed else None,
            "warnings": found.warnings,
        }


def _check_id(mount_id: str) -> None:
    if not re.fullmatch("[0-9a-f]{16}", mount_id):
        raise Error(f"{mount_id!r} is not the id of a mount")


def _summary(record: MountRecord) -> MountSummary:
    return {
        "id": record.id,
        "image": record.name,
        "digest": record.digest.hex(),
        "target": str(record.path),
        "mode": record.mode,
        "writable": record.writable,
        "purpose": record.purpose,
    }
