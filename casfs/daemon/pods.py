"""The control operations for `casfs-runc`, and the node's memory of which checkpoints fail."""

import os
from collections import Counter
from pathlib import Path

import structlog
import trio
from cachetools import TTLCache

from cache_tiers.errors import Error, NotFound, Unavailable
from cache_tiers.tasks import blocking, together
from casfs.control.operations import PodOutcome, PodStart
from casfs.mounts.mounts import Mounts
from casfs.node.image import OpenImage
from casfs.node.metadata import HASTY
from casfs.node.resolve import Resolver
from indexer.format.checkpoints import catalog_key

_STORE_SECONDS = 2.5
_TRIES = 2
_PROBATION_SECONDS = 120
"""A restored container that is started again this soon counts as a failed restore."""

log = structlog.get_logger()


class Pods:
    def __init__(
        self, resolver: Resolver, mounts: Mounts, counts: Counter[str], may_save: bool, key_file: Path
    ) -> None:
        self._key_file = key_file
        self._resolver = resolver
        self._mounts = mounts
        self._counts = counts
        self._may_save = may_save
        self._failures: Counter[str] = Counter()
        self._just_restored: TTLCache[tuple[str, str], str] = TTLCache(4096, _PROBATION_SECONDS)

    async def pod_start(self, container: str, pod: str, image: str, trees: dict[str, str]) -> PodStart:
        """`trees` are our own mounts, by their paths in the container."""
        if subject := self._just_restored.pop((pod, container), None):
            self._failures[subject] += 1
            raise Error("the container ended soon after its last restore")
        live = {mount.point: mount.image for mount in self._mounts.live.values()}
        images = {target: opened for target, tree in trees.items() if (opened := live.get(tree))}
        if "/" not in images:
            raise NotFound("this node's casfs daemon does not serve the image")
        store, digest = self._mounts.of_image(images["/"])[0].store, images["/"].index.digest
        catalog, other = await together(
            lambda: _fresh_catalog(images["/"]), lambda: self._resolver.checkpointed_build(store, image)
        )
        why_none = "the image has no checkpoint"
        if other and other != digest:
            why_none += f", though another of its name has ({other.hex()[:12]}, not {digest.hex()[:12]})"
        return {
            "store": store,
            "digests": {target: opened.index.digest.hex() for target, opened in images.items()},
            "checkpoints": catalog.hex() if catalog else None,
            "why_none": why_none,
            "given_up": [subject for subject, count in self._failures.items() if count >= _TRIES],
            "checkpoint_key": str(self._key_file),
            "saver_env": dict(os.environ) if self._may_save else None,
        }

    async def pod_outcome(self, container: str, pod: str, outcome: PodOutcome, message: str, subject: str) -> None:
        self._counts[outcome] += 1
        failed = outcome in ("restore_failed", "save_failed")
        if outcome == "restored":
            self._just_restored[pod, container] = subject
        elif failed and subject:
            self._failures[subject] += 1
        (log.warning if failed else log.info)("pod's container", container=container, outcome=outcome, why=message)


async def _fresh_catalog(image: OpenImage) -> bytes | None:
    """Always ask the store for the catalog. If it is down, a restore would hang on its first uncached chunk."""
    with trio.move_on_after(_STORE_SECONDS):
        try:
            return await blocking(image.metadata.refresh, "checkpoints", catalog_key(image.index.digest), HASTY)
        except Error as error:
            raise Unavailable(f"the store cannot be asked for checkpoints: {error}") from error
    raise Unavailable(f"the store cannot be asked for checkpoints: it did not answer within {_STORE_SECONDS} s")
