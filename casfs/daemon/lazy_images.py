"""The node as the snapshotter sees it. Its threads call in, and the work is done on the trio thread."""

import contextlib
import functools
import itertools
import time
from collections import Counter
from collections.abc import Awaitable, Callable, MutableMapping, Sequence, Set
from pathlib import Path
from typing import TypeVar, TypeVarTuple

import structlog
import trio
from cachetools import TTLCache

from cache_tiers.digest import digest_of
from cache_tiers.errors import Damaged, Error, Unavailable
from cache_tiers.stores.base import NoStore, Store
from cache_tiers.tasks import blocking, together
from casfs.daemon.starts import Starts
from casfs.id_maps import IdMap
from casfs.mounts.mounts import Mounts
from casfs.mounts.table import MountRecord
from casfs.node.node import Node
from casfs.node.open_images import ImageHandle
from casfs.snapshotter.node import Layer, NotAllowed, Outcome
from casfs.snapshotter.origins import Served
from indexer.format.chains import Chain
from indexer.format.signatures import Untrusted

T = TypeVar("T")
Ts = TypeVarTuple("Ts")

# An image stays open this long after its pull, so that the container that follows need not open it again.
_LINGER = 30
# So many layers of a pull are looked up at once. An answer stands for so many seconds, until containerd asks for it.
_AT_ONCE = 32
_ANSWER_SECONDS = 3

log = structlog.get_logger()


class _Unindexed(Error):
    """The store has no record of a chain ID."""


def _mount_id(owner: str) -> str:
    return digest_of(owner.encode()).hex()[:16]


def _why_not(proof: Served, chain: Chain) -> str:
    if proof.repository is None:
        return "containerd did not say which image it is pulling: set disable_snapshot_annotations = false"
    if any(origin.repository == proof.repository for origin in chain.origins):
        return f"the store has these layers, but not from this manifest of {proof.repository}: index that image"
    return (
        f"the store has these layers, but not from {proof.repository}: index the image from there, "
        f"or if it is the same image, run `casfs tag IMAGE IMAGE --repository {proof.repository}`"
    )


class SnapshotImages:
    def __init__(
        self, node: Node, mounts: Mounts, starts: Starts, nursery: trio.Nursery, store_url: str, counts: Counter[str]
    ) -> None:
        self._starts = starts
        self._node = node
        self._mounts = mounts
        self._nursery = nursery
        self._store_url = store_url
        self._counts = counts
        self._token = trio.lowlevel.current_trio_token()
        self._kept: frozenset[str] = frozenset()
        self._found_ahead: MutableMapping[tuple[str, Served | None], bool] = TTLCache(4096, _ANSWER_SECONDS)
        """The chain IDs that pulls are about to ask for, each with a proof that has been seen to hold for it."""

    def find(self, layer: Layer, above: Sequence[Layer] | None) -> bool:
        return self._run(self._find, layer, above)

    def mount(self, chain_id: str, owner: str, ids: IdMap | None, name: str | None) -> Path:
        return self._run(self._mount, chain_id, owner, ids, name)

    def release(self, owner: str) -> None:
        self._run(self._mounts.remove, _mount_id(owner), True)

    def owners(self) -> list[str]:
        return [mount.record.owner for mount in list(self._mounts.live.values()) if mount.record.owner]

    def keep(self, chain_ids: Set[str]) -> None:
        self._kept = frozenset(chain_ids)
        self._run(self._keep)

    def usage(self, chain_id: str) -> tuple[int, int]:
        return self._run(self._usage, chain_id)

    def count(self, outcome: Outcome) -> None:
        self._counts[outcome] += 1

    def _run(self, function: Callable[[*Ts], Awaitable[T]], *args: *Ts) -> T:
        return trio.from_thread.run(function, *args, trio_token=self._token)

    async def _store(self) -> Store:
        return await self._node.open_images.store(self._store_url)

    async def _find(self, layer: Layer, above: Sequence[Layer] | None) -> bool:
        if self._found_ahead.pop((layer.chain_id, layer.proof), False):
            return True
        store, ahead = await self._store(), (above or [])[: _AT_ONCE - 1]
        try:
            found = await together(
                functools.partial(self._look_up, store, layer),
                *(functools.partial(self._look_ahead, store, each) for each in ahead),
            )
        except _Unindexed:
            return False
        except (Unavailable, NoStore, Damaged) as error:
            # Not after a denial: an ordinary pull works, where uncached reads from the store would fail.
            # Nor for a pod, since only the store knows which repositories hold the layers.
            offline = layer.proof is None and not isinstance(error, Untrusted)
            if offline and self._node.resolver.known(store, layer.chain_id):
                return True
            raise
        # Once a layer is not lazy, containerd downloads all above it.
        lazy = list(zip([layer, *ahead], itertools.takewhile(bool, found), strict=False))
        for each, _ in lazy[1:]:
            self._found_ahead[each.chain_id, each.proof] = True
        # An image may be only the base of the one being pulled, whose own profile needs the link.
        reached_the_top = above is not None and (len(ahead) == len(above) or len(lazy) < len(found))
        if reached_the_top and (images := [(each, chain) for each, chain in lazy if chain.image]):
            self._nursery.start_soon(self._prefetch, store, *images[-1])
        return True

    async def _look_up(self, store: Store, layer: Layer) -> Chain:
        if (chain := await self._node.resolver.find_chain(store, layer.chain_id)) is None:
            raise _Unindexed
        if layer.proof and not chain.gives(*layer.proof):
            raise NotAllowed(_why_not(layer.proof, chain))
        return chain

    async def _look_ahead(self, store: Store, layer: Layer) -> Chain | None:
        """A layer that fails here is looked up again when its turn comes, and the reason is reported then."""
        with contextlib.suppress(Error, OSError):
            return await self._look_up(store, layer)
        return None

    async def _prefetch(self, store: Store, layer: Layer, chain: Chain) -> None:
        try:
            with await self._open(store, layer.chain_id, layer.name, chain):
                await trio.sleep(_LINGER)
        except (Error, OSError) as error:
            log.warning("cannot prefetch an image", chain=layer.chain_id, error=str(error))
        except Exception:
            log.exception("cannot prefetch an image", chain=layer.chain_id)

    async def _open(self, store: Store, chain_id: str, name: str | None, chain: Chain | None = None) -> ImageHandle:
        node = self._node
        async with self._mounts.locked(chain_id):
            handle = await node.resolver.by_chain(store, chain_id, chain)
            node.retention.kept_documents |= {handle.image.index.digest.hex()}
        self._mounts.prefetcher.prefetch(handle.image)
        if name:
            handle.image.metadata.name = name
            handle.image.metadata.documents.add(await node.aliases.label(store.url, name, handle.image.index.digest))
        return handle

    async def _mount(self, chain_id: str, owner: str, ids: IdMap | None, name: str | None) -> Path:
        mounts, mount_id, asked = self._mounts, _mount_id(owner), time.monotonic()
        path = mounts.table.directory(mount_id) / "root"
        async with mounts.locked(mount_id):
            if mount_id not in mounts.live:
                with await self._open(await self._store(), chain_id, name) as image:
                    record = MountRecord(
                        mount_id,
                        "snapshot",
                        bytes(path),
                        self._store_url,
                        image.name,
                        image.index.digest,
                        mounts.session,
                        0,
                    )
                    record.chain, record.owner, record.ids = chain_id, owner, ids
                    await mounts.add(record, image, "auto")
                    self._starts.mounted(image, asked, None, learnable=True)
            elif not await blocking(path.is_mount):
                await mounts.put_back(mounts.live[mount_id])
        return path

    async def _keep(self) -> None:
        url = (await self._store()).url
        digests = (self._node.aliases.find(url, chain_id) for chain_id in self._kept)
        self._node.retention.kept_documents = frozenset(digest.hex() for digest in digests if digest)
        self._node.disk.reconsider()

    async def _usage(self, chain_id: str) -> tuple[int, int]:
        store, open_images = await self._store(), self._node.open_images
        if digest := self._node.resolver.known(store, chain_id):
            with (
                contextlib.suppress(Error),
                await open_images.open(store, digest, chain_id) as image,
            ):
                return await blocking(image.footprint)
        return 0, 0
