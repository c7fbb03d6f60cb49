"""Pods' volumes, as the CSI driver sees them. Its threads call in, and the work is done on the trio thread.

A mount does not outlive a reboot or the driver's own pod, but the pod that has it may. So each volume also has a
record, by which it is mounted again with the same image, wherever its tag has moved meanwhile.
"""

import contextlib
import functools
import os
import time
from collections.abc import Callable
from pathlib import Path

import msgspec
import structlog
import trio

from cache_tiers.digest import Digest, digest_of, format_digest
from cache_tiers.errors import Error, Unavailable
from cache_tiers.formats import Format
from cache_tiers.tasks import blocking
from casfs import records, syscalls
from casfs.csi.access import check_in_store
from casfs.csi.requests import VolumeRequest
from casfs.daemon.starts import Starts
from casfs.mounts.mounts import Mounts
from casfs.mounts.table import MountRecord
from casfs.node.metadata import HASTY, persist
from casfs.node.node import Node
from casfs.prefetch.volumes import fetch_volume
from indexer.format.names import ImageRef, parse_image

_CHECK_SECONDS = 5

log = structlog.get_logger()


class VolumeRecord(msgspec.Struct, frozen=True):
    target: bytes
    pod_uid: str
    store: str
    name: str
    """As the pod asked for it."""
    digest: Digest


VOLUME = Format("volume", 1, VolumeRecord)


def _mount_id(target: bytes) -> str:
    return digest_of(b"volume " + target).hex()[:16]


class PodVolumes:
    def __init__(
        self, node: Node, mounts: Mounts, starts: Starts, store_url: str, folder: Path, stopping: Callable[[], bool]
    ) -> None:
        self._node = node
        self._mounts = mounts
        self._starts = starts
        self._store_url = store_url
        self._folder = folder
        self._stopping = stopping
        self._token = trio.lowlevel.current_trio_token()
        found = records.load_all(folder.glob("*.volume"), VOLUME)
        self._records = {_mount_id(record.target): record for record in found}

    def publish(self, request: VolumeRequest) -> None:
        trio.from_thread.run(self._publish, request, trio_token=self._token)

    def unpublish(self, target: Path) -> None:
        trio.from_thread.run(self._unpublish, target, trio_token=self._token)

    async def keep_mounted(self) -> None:
        """The kubelet asks for a volume only once. A container that restarted without it would see an empty folder."""
        while not self._stopping():
            for mount_id in list(self._records):
                try:
                    await self._mend(mount_id)
                except (Error, OSError) as error:
                    log.warning("cannot mount a pod's volume again yet", mount=mount_id, error=str(error))
                except Exception:
                    self._node.counters.errors["internal"] += 1
                    log.exception("cannot mount a pod's volume again", mount=mount_id)
            await trio.sleep(_CHECK_SECONDS)

    async def _mend(self, mount_id: str) -> None:
        async with self._mounts.locked(f"volume {mount_id}"):
            if (record := self._records.get(mount_id)) is None or mount_id in self._mounts.live or self._stopping():
                return
            if await blocking(os.path.isdir, os.path.dirname(record.target)):
                await self._mount(record.target, record.store, parse_image(record.name), record.digest)
            else:  # The pod was removed while no driver ran.
                await self._forget(mount_id)

    async def _publish(self, request: VolumeRequest) -> None:
        mounts, target, name = self._mounts, bytes(request.target), str(request.image)
        mount_id = _mount_id(target)
        # Two volumes of one pod that name the same tag get the same image, so they take turns.
        async with mounts.locked(f"volume {mount_id}"), mounts.locked(f"{name} in {request.pod_uid}"):
            if mount_id not in mounts.live:
                same = (each for each in self._records.values() if (each.pod_uid, each.name) == (request.pod_uid, name))
                store, digest = next(((each.store, each.digest) for each in same), (self._store_url, None))
                if not digest:
                    opened = await self._node.open_images.store(store)
                    await blocking(persist, HASTY, lambda: check_in_store(opened, request.image, request.granted))
                await self._mount(target, store, request.image, digest)
            elif str(request.target) not in await blocking(syscalls.our_mounts):
                async with mounts.locked(mount_id):
                    await mounts.put_back(mounts.live[mount_id])
            mounted = mounts.live[mount_id].record
            record = self._records[mount_id] = VolumeRecord(
                target, request.pod_uid, mounted.store, name, mounted.digest
            )
            await blocking(self._save, mount_id, record)
        if self._stopping():  # A shutdown takes the mount away again, so the pod must wait for the next driver.
            raise Unavailable("the casfs daemon is stopping")

    async def _mount(self, target: bytes, store: str, ref: ImageRef, digest: Digest | None) -> None:
        mounts, mount_id, asked = self._mounts, _mount_id(target), time.monotonic()
        await blocking(mounts.mounter.make_room)
        found = await self._node.resolver.by_name(store, str(ref._replace(digest=digest or ref.digest)), erofs=True)
        with found.handle as image:
            image.metadata.name = str(ref)
            if image.metadata.profile or image.metadata.learned:
                mounts.prefetcher.prefetch(image)
            else:
                mounts.prefetcher.spawn(image, "volume", functools.partial(fetch_volume, image))
            record = MountRecord(mount_id, "volume", target, store, str(ref), image.index.digest, mounts.session, 0)
            async with mounts.locked(mount_id):
                await mounts.add(record, image, "auto")
            self._starts.mounted(image, asked, None, learnable=True)
        log.info("a pod's volume is mounted", image=str(ref), digest=format_digest(record.digest))

    async def _unpublish(self, target: Path) -> None:
        mount_id = _mount_id(bytes(target))
        async with self._mounts.locked(f"volume {mount_id}"):
            await self._mounts.remove(mount_id, force=True)
            # A driver whose state directory is gone may have left a dead mount, of which there is no record.
            await blocking(self._mounts.mounter.unmount, str(target), True)
            with contextlib.suppress(FileNotFoundError):
                await blocking(target.rmdir)
            await self._forget(mount_id)

    def _save(self, mount_id: str, record: VolumeRecord) -> None:
        self._folder.mkdir(mode=0o700, exist_ok=True)
        records.save(self._folder / f"{mount_id}.volume", VOLUME, record, durable=True)

    async def _forget(self, mount_id: str) -> None:
        self._records.pop(mount_id, None)
        await blocking((self._folder / f"{mount_id}.volume").unlink, missing_ok=True)
