"""Chains: what a store knows under containerd's chain IDs, one small object for each prefix of an image's layers."""

import hashlib
import itertools
from collections.abc import Iterable

import msgspec

from cache_tiers.digest import Digest
from cache_tiers.errors import Damaged, NotFound
from cache_tiers.formats import Format
from cache_tiers.stores.base import NoStore, Store
from indexer.format.layers import hex_of


class Chain(msgspec.Struct, frozen=True):
    diff_ids: list[str]
    """Lowest first."""
    platform: str
    image: Digest | None = None
    """The newest index that has exactly these layers. gc may since have removed it."""
    reader: int = 1
    """`image` is known to come from this revision of the tar reader, or a later one."""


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
        chain = CHAIN.decode(store.get(chain_key(chain_id)), what)
    except NoStore:
        raise
    except NotFound:
        return None
    if chain_ids(chain.diff_ids)[-1:] != [chain_id]:
        raise Damaged(f"{what} lists other layers: run `casfs index --repair` on an image that has it")
    return chain


def publish_chain(store: Store, chain: Chain) -> int:
    """Write the chain unless the store has it already, and return the bytes written.

    Two writers can race so that `image` is lost. Nodes then build the same tree from the layer records.
    """
    chain_id = chain_ids(chain.diff_ids)[-1]
    try:
        stored = lookup(store, chain_id)
    except (Damaged, NoStore):
        stored = None
    if stored and chain.image in (None, stored.image) and chain.reader <= stored.reader:
        return 0
    data = CHAIN.encode(chain)
    store.put(chain_key(chain_id), data)
    return len(data)
