"""Chains: what a store knows under containerd's chain IDs, one small object for each prefix of an image's layers."""

import hashlib
import itertools
from collections.abc import Iterable

from msgspec.structs import replace

from cache_tiers.digest import Digest
from cache_tiers.errors import Damaged, NotFound
from cache_tiers.formats import Format
from cache_tiers.stores.base import NoStore, Store
from indexer.format.layers import hex_of
from indexer.format.origins import Origin, merge_origins
from indexer.format.signatures import Signed, encode_signed, load_signed


class Chain(Signed, frozen=True):
    diff_ids: list[str]
    """Lowest first."""
    platform: str
    image: Digest | None = None
    """The newest index that has exactly these layers. gc may since have removed it."""
    reader: int = 1
    """`image` is known to come from this revision of the tar reader, or a later one."""
    origins: tuple[Origin, ...] = ()
    repaired: int = 0
    """When a repair last wrote this chain, in milliseconds. A node that sees it change drops its cached tree."""

    def gives(self, repository: str | None, manifest: str | None, blob: str | None) -> bool:
        """Tell whether a registry that served this manifest, with this blob as the top layer, holds these layers."""
        return any(origin.repository == repository and origin.has(manifest, blob) for origin in self.origins)


CHAIN = Format("chain", 1, Chain)


def chain_ids(diff_ids: Iterable[str]) -> list[str]:
    """Return the chain ID of every prefix, shortest first, as the OCI image specification defines it."""
    return list(
        itertools.accumulate(
            diff_ids, lambda below, top: "sha256:" + hashlib.sha256(f"{below} {top}".encode()).hexdigest()
        )
    )


def chain_key(chain_id: str) -> str:
    return f"chains/{hex_of(chain_id)}"


def lookup(store: Store, chain_id: str) -> Chain | None:
    what = f"chain {chain_id}"
    try:
        chain = load_signed(store, CHAIN, chain_key(chain_id), what)
    except NoStore:
        raise
    except NotFound:
        return None
    if chain_ids(chain.diff_ids)[-1:] != [chain_id]:
        raise Damaged(f"{what} lists other layers: run `casfs index --repair` on an image that has it")
    return chain


def origins_of(store: Store, diff_ids: list[str]) -> tuple[Origin, ...]:
    """Return the repositories that are known to hold these layers."""
    try:
        chain = lookup(store, chain_ids(diff_ids)[-1]) if diff_ids else None
    except Damaged:
        return ()
    return chain.origins if chain else ()


def publish_chain(store: Store, chain: Chain) -> int:
    """Write the chain unless the store has it already, and return the bytes written.

    The stored chain's origins are kept, and so is its `image` unless this one has another or comes from a repair.
    Two writers can race so that `image` is lost. Nodes then build the same tree from the layer records.
    """
    chain_id = chain_ids(chain.diff_ids)[-1]
    try:
        stored = lookup(store, chain_id)
    except (Damaged, NoStore):
        stored = None
    origins = merge_origins((stored.origins if stored else ()) + chain.origins)
    repaired = chain.repaired or (stored.repaired if stored else 0)
    if stored and not chain.repaired and chain.image in (None, stored.image) and chain.reader <= stored.reader:
        chain = stored
    chain = replace(chain, origins=origins, repaired=repaired, signature=b"")
    if stored and chain == replace(stored, signature=b""):
        return 0
    data = encode_signed(CHAIN, chain_key(chain_id), chain)
    store.put(chain_key(chain_id), data)
    return len(data)
