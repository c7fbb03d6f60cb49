"""The control operations on the cache: warming, pinning, listing, pruning and checking it."""

import contextlib
import os
import time
from pathlib import Path

import trio

from cache_tiers.digest import format_digest
from cache_tiers.disk import checking, recovery
from cache_tiers.disk.tier import KEPT_SHARE
from cache_tiers.errors import Error, NotFound
from cache_tiers.fetch.requests import Priority
from cache_tiers.locations import view_u32
from cache_tiers.tasks import Progress, blocking
from casfs.checkpoints.catalog import decrypt_record
from casfs.control.operations import CachedImage, CacheListing, NamedImage, Pruned, Verified, Warmed
from casfs.daemon.checkpoints import Checkpoints
from casfs.daemon.pin_refill import lacking_files
from casfs.mounts.mounts import Mounts
from casfs.node.image import OpenImage
from casfs.node.node import Node
from casfs.node.pins import Pin
from casfs.prefetch import warming
from casfs.prefetch.profile import Plan, large_files, plan_of
from indexer.format.checkpoints import decode_catalog, volume_images
from indexer.format.names import parse_image

_MEND_SECONDS = 60


class Caching:
    def __init__(self, node: Node, mounts: Mounts, checkpoints: Checkpoints, key_file: Path) -> None:
        self._checkpoints = checkpoints
        self._key_file = key_file
        self._node = node
        self._mounts = mounts

    async def warm(
        self, store: str, image: str, everything: bool, pin: bool, progress: Progress, checkpoint_key: str | None = None
    ) -> Warmed:
        node, name, erofs = self._node, str(parse_image(image)), self._mounts.privileged
        # Upkeep notices deleted files only after a while, but this answer promises that every byte is here.
        with contextlib.suppress(OSError):
            await blocking(recovery.forget_missing, node.disk)
        found = await node.resolver.by_name(store, image, erofs=erofs, checkpoints=True)
        with contextlib.ExitStack() as held:
            opened = held.enter_context(found.handle)
            plans = [plan_of(opened.metadata.profile)]
            saved = []
            volumes: list[tuple[OpenImage, Plan]] = []
            keys = Path(checkpoint_key) if checkpoint_key else self._key_file
            for record in decode_catalog(found.checkpoints, opened.index.digest) if found.checkpoints else []:
                try:
                    checkpoint = await blocking(decrypt_record, record, opened.index.digest, keys)
                except NotFound as error:
                    found.warnings.append(str(error))
                    continue
                await self._checkpoints.unlock_checkpoint(
                    store, checkpoint.image.hex(), checkpoint.files.hex(), checkpoint.key.hex()
                )
                other = await node.resolver.by_name(store, f"checkpoint@{checkpoint.files.hex()}", erofs=erofs)
                saved.append(held.enter_context(other.handle))
                plans.append(plan_of(await node.resolver.checkpoint_profile(opened, checkpoint.id)))
                for path, digest in volume_images(checkpoint.launch).items():
                    try:
                        other = await node.resolver.by_name(store, f"volume@{digest.hex()}", erofs=erofs)
                    except NotFound:
                        found.warnings.append(f"the image that checkpoint {checkpoint.id} has on {path} is gone")
                        continue
                    volume = held.enter_context(other.handle)
                    profile = await node.resolver.checkpoint_profile(volume, checkpoint.id)
                    volumes.append((volume, plan_of(profile)))
            images = list(dict.fromkeys([opened, *saved, *(volume for volume, _ in volumes)]))
            before = sum(each.timeline.fetched for each in images)
            await self._make_mountable(images, erofs)
            if pin:
                size = await blocking(lambda: sum(_space(each, everything or each is not opened) for each in images))
                self._check_room(opened.store_url, name, size)
                # Other reads must not evict what has arrived before the pin is recorded.
                held.callback(node.disk.reconsider)
                held.enter_context(node.retention.pinning(await blocking(_chunk_keys, images)))
            for each, plan in [*((opened, plan) for plan in (plans[:1] if everything else plans)), *volumes]:
                if everything:
                    found.warnings += await warming.warm_all(each, Priority.WARM, progress)
                else:
                    await warming.warm_plan(each, plan, progress)
            for other_image in saved:
                found.warnings += await warming.warm_all(other_image, Priority.WARM, progress)
            if not (everything or opened.metadata.profile or saved):
                found.warnings.append(f"{name} has no profile, so only its index was fetched: add --all, or record one")
            if pin:
                chunk_ids = None if everything else sorted({chunk_id for plan in plans for chunk_id in plan.chunk_ids})
                await self._pin(
                    opened, Pin(opened.store_url, name, [each.index.digest for each in images], size, chunk_ids)
                )
            fetched = sum(each.timeline.fetched for each in images) - before
            return {**await self._describe(opened), "image": name, "fetched": fetched, "warnings": found.warnings}

    async def unpin(self, store: str, image: str) -> None:
        """If no pin is for this digest itself, remove the pins of the tags that point to it."""
        ref, url, pins = parse_image(image), (await self._node.open_images.store(store)).url, self._node.pins
        if await pins.remove(url, str(ref)):
            return
        if not (tags := [pin.name for pin in pins.pins.values() if (pin.store, pin.digests[0]) == (url, ref.digest)]):
            raise NotFound(f"{ref} from the store {url} is not pinned: see `casfs cache ls`")
        for tag in tags:
            await pins.remove(url, tag)

    async def cache_list(self) -> CacheListing:
        node, open_images = self._node, self._node.open_images
        names = node.aliases.display_names()
        for key, opened in open_images.images.items():
            if key not in names or not opened.name.startswith("sha256:"):
                names.setdefault(key, []).insert(0, opened.name)
        images: list[NamedImage] = []
        for (url, digest), known_as in names.items():
            store = await open_images.store(url)
            if (url, digest) in open_images.images or open_images.metadata(store, digest).is_here():
                with (
                    contextlib.suppress(Error),
                    await open_images.open(store, digest, known_as[0]) as image,
                ):
                    images.append({**await self._describe(image), "names": sorted(set(known_as))})
        layers = self._mounts.mounter.layers
        return {
            "used": node.disk.used,
            "limit": node.disk.size,
            "images": images,
            "writable_layers": [
                {
                    "target": os.fsdecode(layer.target),
                    "image": layer.name,
                    "digest": format_digest(layer.digest),
                    "path": str(layers.path(layer.target, layer.digest) / "upper"),
                }
                for layer in await blocking(layers.all)
            ],
        }

    async def cache_prune(self, keep: int) -> Pruned:
        disk = self._node.disk
        await self._mounts.forget_unused()
        # An image stays open for a moment after its last mount has gone.
        with trio.move_on_after(10):
            await self._mounts.prefetcher.finished(lambda image: not self._mounts.of_image(image))
        self._node.opens.drain()
        before = disk.used
        await blocking(disk.evict, keep)
        return {"freed": max(before - disk.used, 0), "used": disk.used}

    async def cache_verify(self, progress: Progress) -> Verified:
        told = 0.0

        def advance(done: int, total: int) -> None:
            nonlocal told
            if time.monotonic() > told + 0.2:
                told = time.monotonic()
                trio.from_thread.run(progress, done, total, trio_token=token)

        token = trio.lowlevel.current_trio_token()
        checked, damaged = await blocking(checking.verify, self._node.disk, advance)
        unmended = {key for key in damaged if isinstance(key, bytes)}
        with trio.move_on_after(_MEND_SECONDS):
            unmended = await self._node.mender.mend_all() | unmended & self._node.mender.beyond_repair
        remount = [
            mount.point
            for mount in self._mounts.live.values()
            if mount.image and mount.record.mode == "kernel"
            if any(mount.image.index.find_content(digest) is not None for digest in unmended)
        ]
        return {"checked": checked, "damaged": len(damaged), "remount": remount}

    async def _make_mountable(self, images: list[OpenImage], erofs: bool) -> None:
        for image in images:
            await self._node.integrity.check_suspects(image)
            if erofs:  # An image that was open already may lack its EROFS image.
                await blocking(image.metadata.erofs_path, image.index)

    async def _pin(self, image: OpenImage, pin: Pin) -> None:
        if await blocking(lacking_files, image, pin.chunk_ids):
            raise Error(f"{pin.name} does not fit in the cache beside what is in use: {self._node.disk.how_to_grow}")
        await self._node.pins.add(pin)

    def _check_room(self, store: str, name: str, size: int) -> None:
        others = sum(pin.size for key, pin in self._node.pins.pins.items() if key != (store, name))
        if others + size > (disk := self._node.disk).limit * KEPT_SHARE:
            needed = (others + size) / KEPT_SHARE / 1e6
            raise Error(f"pinning {name} needs a cache of {needed:,.0f} MB: {disk.how_to_grow}, or unpin another image")

    async def _describe(self, image: OpenImage) -> CachedImage:
        return {
            "digest": format_digest(image.index.digest),
            "store": image.store_url,
            "size": image.index.tables.size,
            "resident": await blocking(image.resident),
            "mounts": len(self._mounts.of_image(image)),
            "pinned": image in self._node.retention.pinned,
        }


def _chunk_keys(images: list[OpenImage]) -> dict[OpenImage, frozenset[int]]:
    return {image: image.chunk_keys for image in images}


def _space(image: OpenImage, everything: bool) -> int:
    """Return about how much disk warming takes."""
    if everything:
        return warming.warmed_size(image)
    if image.metadata.profile is None:
        return 0
    plan, sizes = plan_of(image.metadata.profile), image.index.chunks.sizes
    large = {chunk_id for number in large_files(image, plan) for chunk_id in image.index.content(number).chunk_ids}
    stored = zip(plan.chunk_ids, view_u32(image.metadata.profile.locations.length), strict=True)
    return sum(sizes[chunk_id] + (0 if chunk_id in large else length) for chunk_id, length in stored)
