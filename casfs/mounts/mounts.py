"""The daemon's live mounts: adding and removing them, taking them over after a restart, and clearing away the dead."""

import contextlib
import functools
import os
import weakref
from collections.abc import AsyncIterator
from dataclasses import dataclass, field

import structlog
import trio

from cache_tiers.errors import Error, NotFound, Unavailable
from cache_tiers.tasks import blocking
from casfs import syscalls
from casfs.cache_layout import CacheLayout, boot_id
from casfs.fuse.slots import Slots, root_inode
from casfs.fuse.views import FilesView, TreeView
from casfs.mounts.mounter import Mounter
from casfs.mounts.recording import Recording
from casfs.mounts.table import MountRecord
from casfs.node.image import OpenImage
from casfs.node.node import Node
from casfs.node.open_images import ImageHandle
from casfs.prefetch.prefetcher import Prefetcher
from casfs.prefetch.scans import Scan

_REOPEN_SECONDS = 2

log = structlog.get_logger()


@dataclass
class LiveMount:
    record: MountRecord
    handle: ImageHandle | None = None
    """None if the mount was taken over while neither the cache nor the store could give its index."""
    mounted: bool = False
    moved_to: str | None = None
    settled: trio.Event = field(default_factory=trio.Event)
    """Set once the mount has its image, or has been removed."""

    @property
    def image(self) -> OpenImage | None:
        return self.handle.image if self.handle else None

    @property
    def point(self) -> str:
        return self.moved_to or str(self.record.path)


class Mounts:
    def __init__(
        self, node: Node, prefetcher: Prefetcher, layout: CacheLayout, slots: Slots | None, session: str
    ) -> None:
        self.live: dict[str, LiveMount] = {}
        self.mounter = Mounter(node, layout, slots)
        self.table = self.mounter.table
        self.session = session
        self.privileged = slots is not None
        self.prefetcher = prefetcher
        self._node = node
        self._slots = slots
        self._locks: weakref.WeakValueDictionary[str, trio.Lock] = weakref.WeakValueDictionary()

    @contextlib.asynccontextmanager
    async def locked(self, key: str) -> AsyncIterator[None]:
        async with self._locks.setdefault(key, trio.Lock()):
            yield

    def locked_layers(self, target: bytes) -> contextlib.AbstractAsyncContextManager[None]:
        return self.locked(f"layers at {os.fsdecode(target)}")

    def writer_at(self, target: bytes) -> LiveMount | None:
        """Return the mount that uses a writable layer of this mount point, wherever it has been moved to."""
        return next(
            (each for each in self.live.values() if each.record.writable and each.record.target == target), None
        )

    def image_of(self, mount_id: str) -> OpenImage:
        if (mount := self.live.get(mount_id)) is None or mount.image is None:
            raise NotFound("the mount is gone: the daemon was shut down or lost meanwhile")
        return mount.image

    def of_image(self, image: OpenImage) -> list[MountRecord]:
        return [mount.record for mount in self.live.values() if mount.image is image]

    def recording(self, mount_id: str) -> Recording:
        return Recording(self.table.directory(mount_id) / "reads")

    async def add(self, record: MountRecord, image: OpenImage, mode: str) -> None:
        """Call with the mount's id locked. The mount takes a reference of its own to the image."""
        if record.ids and (obstacle := await blocking(self.mounter.id_map_obstacle)):
            log.warning("a container in a user namespace gets FUSE mode, which is slower", reason=obstacle)
            record.mode, record.why = "fuse", obstacle
        # Mounts of an image share its slot, and so its pages.
        fresh = await self._slots.next_number() if self._slots else 0
        shared = (other.slot for other in self.of_image(image) if not (other.has_own_slot or record.has_own_slot))
        record.slot, record.boot = next(shared, fresh), boot_id()
        mount = self.live[record.id] = LiveMount(record)
        self._attach(mount, self._node.open_images.acquire(image))
        with trio.CancelScope(shield=True):
            try:
                await self.mounter.mount(record, image, "fuse" if record.recording else mode)
            except BaseException:
                await self._forget(mount)
                raise
        mount.mounted = True
        image.timeline.mark("mounted")
        log.info("mounted", image=record.name, target=str(record.path), mode=record.mode, purpose=record.purpose)

    async def put_back(self, mount: LiveMount) -> None:
        """Mount again what something else has unmounted. It keeps its slot, through which containers may still read.

        Call with the mount's id locked.
        """
        if mount.image is None:
            await self._reopen(mount)
        if mount.image is None:
            raise Unavailable(f"cannot mount {mount.record.name} again, as its index is not to be had: see the log")
        with trio.CancelScope(shield=True):
            await self.mounter.mount(mount.record, mount.image, "auto")
        log.warning("mounted again after something else unmounted it", image=mount.record.name, target=mount.point)

    async def remove(self, mount_id: str, force: bool = False) -> None:
        async with self.locked(mount_id):
            if (mount := self.live.get(mount_id)) and not mount.record.detached:
                with trio.CancelScope(shield=True):
                    await blocking(self.mounter.unmount, mount.point, force)
                    await self._detach(mount)
                log.info("unmounted", image=mount.record.name, target=str(mount.record.path))

    async def end_container(self, mount_id: str, abandoned: bool) -> None:
        if abandoned:
            await blocking(self.table.abandon, mount_id)
        if mount_id in self.live:
            await self.remove(mount_id, force=True)
        else:
            await blocking(self.table.remove, mount_id)
        await blocking(self.table.end_lease, mount_id)

    async def take_over(self) -> list[MountRecord]:
        """Serve the mounts that still exist, and return the others. FUSE is not served yet, so touch no mount."""
        records, points = self.table.load(), syscalls.our_mounts()
        stale = []
        for record in records:
            point = None if record.detached else self._locate(record, points, records)
            # A container keeps its snapshot's tree and its volumes even when those have been unmounted.
            kept = record.detached or record.purpose in ("snapshot", "volume")
            if record.session == self.session and (point or kept):
                self.live[record.id] = LiveMount(record, mounted=not record.detached, moved_to=point)
                if self._slots:
                    self._slots.awaited.setdefault(record.slot, trio.Event())
            else:
                stale.append(record)
        # An index that has to come from the store again must not hold up the other mounts.
        for mount in list(self.live.values()):
            with trio.move_on_after(_REOPEN_SECONDS):
                if await self._is_here(mount.record):
                    await self._reopen(mount)
        return stale

    async def clear(self, stale: list[MountRecord]) -> None:
        """A container's directory holds its writable layer, and so stays until its lease has lapsed."""
        points = syscalls.our_mounts()
        for record in stale:
            if record.session != self.session:
                log.warning("clearing a stale mount", image=record.name, target=str(record.path))
                # After a reboot or a plain `umount`, what is at that place may be a mount of another cache.
                mounted = not record.detached and record.boot in ("", boot_id())
                if mounted and (point := self._locate(record, points, stale)):
                    with contextlib.suppress(Error):
                        if record.shows in (points.pop(point), ""):
                            await blocking(self.mounter.unmount, point, True)
            if record.purpose != "container" or record.session == self.session:
                with contextlib.suppress(OSError):  # The file system may have turned read-only.
                    await blocking(self.table.remove, record.id)

    async def bring_layers_over(self) -> None:
        """Copy the writable layers that are still in a version 1 cache. One that is in use follows at its unmount."""
        layers = self.mounter.layers
        for layer in await blocking(layers.in_cache):
            async with self.locked_layers(layer.target):
                if self.writer_at(layer.target) is None:
                    await blocking(layers.bring_over, layer.target, layer.digest)

    async def keep_reconciled(self) -> None:
        """Check every second for mounts and leases that have gone, since nothing tells the daemon of those."""
        while True:
            try:
                await self._reconcile()
            except (Error, OSError) as error:
                log.warning("cannot check the mounts", error=str(error))
            except Exception:
                self._node.counters.errors["internal"] += 1
                log.exception("cannot check the mounts")
            await trio.sleep(1)

    async def notice_unmounted(self) -> None:
        """Let go of what `umount` has removed behind our back."""
        mounted = [mount for mount in self.live.values() if mount.mounted]
        points = await blocking(syscalls.our_mounts) if mounted else {}
        records = [mount.record for mount in self.live.values()]
        for mount in mounted:
            if mount.record.purpose != "mount":
                continue
            if point := self._locate(mount.record, points, records):
                mount.moved_to = point
            else:
                async with self.locked(mount.record.id):
                    if self.live.get(mount.record.id) is mount and mount.mounted:
                        await self._detach(mount)

    async def forget_unused(self) -> None:
        """Let go of detached mounts whose last user has gone."""
        for mount in [mount for mount in self.live.values() if mount.record.detached]:
            async with self.locked(mount.record.id):
                if self.live.get(mount.record.id) is mount and not await self._is_in_use(mount.record):
                    await self._forget(mount)

    def _locate(self, record: MountRecord, points: dict[str, str], records: list[MountRecord]) -> str | None:
        """Return where a mount is: at its target, or else wherever it has been moved or copied to."""
        if (target := str(record.path)) in points:
            return target
        # Mounts of one image in FUSE mode look alike.
        taken = {str(other.path) for other in records if not other.detached}
        taken |= {other.point for other in self.live.values() if other.record is not record and other.mounted}
        return next((point for point, shows in points.items() if shows == record.shows and point not in taken), None)

    async def _reconcile(self) -> None:
        await self.notice_unmounted()
        await self.forget_unused()
        containers = {mount.record.id for mount in self.live.values() if mount.record.purpose == "container"}
        for mount_id in containers | await blocking(self.table.orphans, set(self.live)):
            leased = await blocking(self.table.is_leased, mount_id)
            if not leased and (mount_id in containers or not (mount_id in self._locks or mount_id in self.live)):
                await self.end_container(mount_id, abandoned=True)
        for mount in list(self.live.values()):
            if mount.image is None and (mount.mounted or mount.record.detached):
                await self._reopen(mount)

    async def _is_here(self, record: MountRecord) -> bool:
        open_images = self._node.open_images
        try:
            store = await open_images.store(record.store)
        except Error:
            return False
        return open_images.metadata(store, record.digest).is_here()

    async def _reopen(self, mount: LiveMount) -> None:
        record, open_images = mount.record, self._node.open_images
        try:
            store = await open_images.store(record.store)
            handle = await open_images.open(store, record.digest, record.name)
        except Error as error:
            log.error("cannot serve a mount yet", image=record.name, target=str(record.path), error=str(error))
            return
        metadata = handle.image.metadata
        metadata.chain = record.chain or metadata.chain
        with trio.CancelScope(shield=True):
            metadata.set_profile(await blocking(metadata.copy_of, "profile"), handle.image.index)
        if self.live.get(record.id) is not mount or mount.handle:
            return handle.release()
        self._attach(mount, handle)

    def _attach(self, mount: LiveMount, handle: ImageHandle) -> None:
        record, image = mount.record, handle.image
        if self._slots and all(other.slot != record.slot for other in self.of_image(image)):
            self._fill_slot(self._slots, record, image)
        mount.handle = handle
        mount.settled.set()
        self.prefetcher.mounted(image)
        if record.fill:
            self.prefetcher.fill(image)

    def _fill_slot(self, slots: Slots, record: MountRecord, image: OpenImage) -> None:
        ids = record.ids if record.has_own_slot else None
        read = image.files.read if record.recording else image.files.locate  # A recording must see every read.
        tree = TreeView(root_inode(record.slot, "tree"), image.index, read, ids)
        files = FilesView(root_inode(record.slot, "files"), image.index, read)
        large = FilesView(files.root, image.index, read, image.prefetch.expects_long_reads)
        if record.recording:
            tree.before_read = self.recording(record.id).note
        else:
            files.before_read = Scan(image, functools.partial(self.prefetcher.spawn, image, "scan")).before_read
            tree.on_open = files.on_open = functools.partial(self.prefetcher.opened, image)
            large.on_open = lambda file_id, push: self.prefetcher.opened(image, file_id, None)
            large.is_in_next_layer = functools.partial(self._make_native, image, record.slot)
        slots.fill(record.slot, tree, files, large)

    async def _make_native(self, image: OpenImage, slot: int, file_id: int) -> bool:
        """overlayfs did not find this large file whole. If it is whole soon, let overlayfs find it after all."""
        if not await self.prefetcher.await_download(image, file_id):
            return False
        path = self._node.disk.path(image.index.content_digest(file_id))
        mount_ids = [each.id for each in self.of_image(image) if each.slot == slot and each.mode == "kernel"]
        return await blocking(self.table.link_late_file, mount_ids, path)

    async def _detach(self, mount: LiveMount) -> None:
        """The mount has left our namespace. A container may still use it, as Docker's do with a volume."""
        mount.mounted = False
        if mount.record.purpose != "mount" or not await self._is_in_use(mount.record):
            return await self._forget(mount)
        mount.record.detached = True
        with contextlib.suppress(OSError):
            await blocking(self.table.save, mount.record)

    async def _is_in_use(self, record: MountRecord) -> bool:
        """Mounts of one image share a slot, so the last of them stays until the users of all have gone."""
        others = [each for each in self.live.values() if each.record.slot == record.slot and each.record is not record]
        if self._slots and not record.writable and any(each.record.purpose == "mount" for each in others):
            return False
        shown = await blocking(syscalls.is_shown_anywhere, record.shows) if record.shows else False
        if shown:
            return True
        if self._slots is None or any(each.record.purpose == "mount" for each in others):
            return False
        return bool(others) or await blocking(self._slots.is_in_use, record.slot)

    async def _forget(self, mount: LiveMount) -> None:
        record = mount.record
        del self.live[record.id]
        mount.settled.set()
        last = all(other.record.slot != record.slot for other in self.live.values())
        if self._slots and last:
            self._slots.empty(record.slot)
        if mount.handle:
            with mount.handle as image:
                if not self.of_image(image):
                    self.prefetcher.unmounted(image)
        await blocking(self.table.remove, record.id)
        if self._slots and last:
            self._node.nursery.start_soon(blocking, self._slots.free_pages, record.slot)
        if record.writable and record.purpose == "mount":
            # The next mount at this place may have taken the layer up meanwhile.
            async with self.locked_layers(record.target):
                if self.writer_at(record.target) is None:
                    layers = self.mounter.layers
                    await blocking(layers.drop_if_unchanged, layers.path(record.target, record.digest))
                    await blocking(layers.bring_over, record.target, record.digest)
