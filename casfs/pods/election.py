"""Chooses which of the replicas that boot together saves the checkpoint: one for each node, then one of the nodes."""

import contextlib
import fcntl
import os
import time
from collections.abc import Iterator
from pathlib import Path

from cache_tiers.digest import Digest
from cache_tiers.errors import Error
from cache_tiers.stores.base import Store
from indexer.format.checkpoints import Record, checkpoints_of, record_key
from indexer.gc.leases import EXPIRY, Lease

_BALLOT_SECONDS = 1.0
"""Longer than a rival takes from finding no lease to having written its own. If not, both save, which does no harm."""
_KEPT_SECONDS = 3600
"""A younger checkpoint is not replaced. Pods whose Secrets differ would otherwise save over each other all the time."""
_RIVAL = "another replica is being saved"


class Taken(Error):
    """Saving this container is left to another, or has been done."""


def check_due(catalog: list[Record], checkpoint_id: str) -> None:
    if any(each.id == checkpoint_id and time.time() - each.created < _KEPT_SECONDS for each in catalog):
        raise Taken(f"checkpoint {checkpoint_id} is less than an hour old: `casfs checkpoint rm` makes way")


def win_on_node(folder: Path, checkpoint_id: str) -> None:
    """The lock is held until this process and its forks have ended."""
    folder.mkdir(mode=0o700, exist_ok=True)
    lock = os.open(folder / checkpoint_id, os.O_CREAT | os.O_RDONLY, 0o600)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(lock)
        raise Taken(_RIVAL) from None


@contextlib.contextmanager
def won_in_store(store: Store, image: Digest, checkpoint_id: str) -> Iterator[None]:
    """Stores have no conditional write. So whoever finds no lease writes one, and the first key wins."""
    prefix = f"{record_key(image, checkpoint_id)}.saving."

    def leases() -> list[str]:
        found = store.list(f"{prefix.rpartition('/')[0]}/")
        return sorted(
            each.key for each in found if each.key.startswith(prefix) and time.time() - each.modified < EXPIRY
        )

    if leases():
        raise Taken(_RIVAL)
    lease = Lease(store, prefix)
    with lease.held(b""):
        time.sleep(_BALLOT_SECONDS)
        if leases()[:1] != [lease.key]:
            raise Taken(_RIVAL)
        check_due(checkpoints_of(store, image), checkpoint_id)
        yield
