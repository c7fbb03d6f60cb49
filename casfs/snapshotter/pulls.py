"""Decides, logs and counts whether each layer of a pull is lazy."""

import re
import threading
import time
from collections.abc import Callable

import structlog
from cachetools import TLRUCache

from cache_tiers.errors import Error
from casfs.snapshotter.node import LazyImages, Outcome

log = structlog.get_logger()

_CHAIN_ID = re.compile(r"sha256:[0-9a-f]{64}")


def _expiry(_name: str, outcome: Outcome, now: float) -> float:
    # The next layer of a pull is asked for within milliseconds. A pull that comes later may be of a newly indexed
    # image, so it asks again; but asking a store that is down costs much more than asking one that says no.
    return now + (10 if outcome == "store_unreachable" else 1)


class Pulls:
    """Once a layer is not lazy, containerd downloads all above it. So those get the same outcome without asking
    the store: a store that is down costs one wait, however many layers there are."""

    def __init__(self, node: LazyImages, lazy: bool, clock: Callable[[], float] = time.monotonic) -> None:
        self._node = node
        self._lazy = lazy
        self._lock = threading.Lock()
        self._unpacking: dict[str, Outcome] = {}
        self._just_committed: TLRUCache[str, Outcome] = TLRUCache(1024, _expiry, clock)

    def is_lazy(self, key: str, parent: str, chain_id: str) -> bool:
        with self._lock:
            outcome = self._just_committed.pop(parent, None)
        outcome = outcome or self._ask(key, chain_id)
        self._node.count(outcome)
        if outcome != "lazy":
            with self._lock:
                self._unpacking[key] = outcome
        return outcome == "lazy"

    def finished(self, key: str, committed_as: str | None = None) -> None:
        with self._lock:
            if (outcome := self._unpacking.pop(key, None)) and committed_as:
                self._just_committed[committed_as] = outcome

    def _ask(self, key: str, chain_id: str) -> Outcome:
        layer = log.bind(chain_id=chain_id, namespace=key.partition("/")[0])
        try:
            if self._lazy and _CHAIN_ID.fullmatch(chain_id) and self._node.find(chain_id):
                layer.info("lazy pull: layer served from the store")
                return "lazy"
        except (Error, OSError) as error:
            layer.warning("ordinary pull from this layer up", reason="store_unreachable", error=str(error))
            return "store_unreachable"
        outcome: Outcome = "unindexed" if self._lazy else "disabled"
        layer.info("ordinary pull from this layer up", reason=outcome)
        return outcome
