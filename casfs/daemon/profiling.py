"""The control operations on profiles."""

import os

from cache_tiers.digest import parse_digest
from cache_tiers.stores.opener import open_store
from cache_tiers.tasks import blocking
from casfs.control.operations import Published, Reads
from casfs.control.published import summary_of
from casfs.mounts.mounts import Mounts
from casfs.node.node import Node
from casfs.prefetch.profile import plan_of, plan_of_reads
from indexer.format.metadata import load_locations
from indexer.format.names import current_images, parse_image
from indexer.format.profile_reads import Read, compact
from indexer.profiles.publish import add_reads, set_lineage


def _parse(reads: Reads) -> list[Read]:
    return [Read(os.fsencode(path), offset, length) for path, offset, length in reads]


class Profiling:
    def __init__(self, node: Node, mounts: Mounts) -> None:
        self._node = node
        self._mounts = mounts

    async def recorded(self, id: str) -> Reads:
        index = self._mounts.image_of(id).index
        reads = await blocking(lambda: compact(index, self._mounts.recording(id).reads(index)))
        return [(os.fsdecode(path), offset, length) for path, offset, length in reads]

    async def publish_profile(
        self,
        store: str,
        digest: str,
        name: str | None,
        command: list[str],
        reads: Reads,
        replace: bool = False,
        until_ready: bool = False,
    ) -> Published:
        open_images = self._node.open_images

        def publish() -> Published:
            patient = open_store(store)
            locations = load_locations(patient, index)
            profile, added = add_reads(
                patient, index, locations, _parse(reads), command, replace=replace, until_ready=until_ready
            )
            if name:
                ref = parse_image(name)
                # A profile of a build that its tag has left behind must not take the place of a newer one.
                if not ref.digest or index.digest in current_images(patient, ref._replace(digest=None)).values():
                    set_lineage(patient, ref.name, index)
            return summary_of(index, profile, added)

        with await open_images.open(await open_images.store(store), parse_digest(digest), digest) as image:
            index = image.index
            return await blocking(publish)

    async def prefetch(self, store: str, image: str, reads: Reads | None = None, checkpoint: str | None = None) -> None:
        """Start fetching these reads, or what a restore of the checkpoint reads, or else the image's profile."""
        open_images = self._node.open_images
        key = (await open_images.store(store)).url, parse_image(image).digest or b""
        image_now = open_images.images.get(key)
        handle = (
            open_images.acquire(image_now) if image_now else (await self._node.resolver.by_name(store, image)).handle
        )
        with handle as opened:
            plan = None if reads is None else await blocking(plan_of_reads, opened, _parse(reads))
            if checkpoint and (profile := await self._node.resolver.checkpoint_profile(opened, checkpoint)):
                plan = plan_of(profile)
            self._mounts.prefetcher.prefetch(opened, plan)
