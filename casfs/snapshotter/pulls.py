"""Decides, logs and counts whether each layer of a pull is lazy."""

import re
import threading
import time
from collections.abc import Callable, Mapping

import structlog
from cachetools import TLRUCache

from cache_tiers.errors import Error
from casfs.snapshotter.node import Layer, LazyImages, NotAllowed, Outcome
from casfs.snapshotter.origins import BLOB, MANIFEST, REFERENCE, REMAINING_BLOBS, display_name, served
from casfs.snapshotter.upcoming import ContentStore
from indexer.format.signatures import Untrusted

log = structlog.get_logger()

_CHAIN_ID = re.compile(r"sha256:[0-9a-f]{64}")
_KUBERNETES = "k8s.io"
_FAILURES: dict[type[Exception], Outcome] = {NotAllowed: "not_allowed", Untrusted: "untrusted"}


def _expiry(_key: object, outcome: Outcome, now: float) -> float:
    # The next layer of a pull is asked for within milliseconds. A pull that comes later may be of a newly indexed
    # image, so it asks again; but asking a store that is down costs much more than asking one that says no.
    return now + (10 if outcome == "store_unreachable" else 1)


def _layer(namespace: str, chain_id: str, labels: Mapping[str, str]) -> Layer:
    # In containerd's other namespaces, whoever pulls is root on the node, and could read the store anyway.
    return Layer(chain_id, served(labels) if namespace == _KUBERNETES else None, display_name(labels))


class Pulls:
    """Once a layer is not lazy, containerd downloads all above it. So those get the same outcome without asking
    the store: a store that is down costs one wait, however many layers there are."""

    def __init__(
        self, node: LazyImages, content: ContentStore, lazy: bool, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._node = node
        self._content = content
        self._lazy = lazy
        self._lock = threading.Lock()
        self._unpacking: dict[str, tuple[Outcome, str | None]] = {}
        self._just_committed: TLRUCache[tuple[str, str | None], Outcome] = TLRUCache(1024, _expiry, clock)
        """By layer and manifest: another image on the same base has an outcome of its own."""

    def is_lazy(self, key: str, parent: str, chain_id: str, labels: Mapping[str, str]) -> bool:
        with self._lock:
            outcome = self._just_committed.pop((parent, labels.get(MANIFEST)), None)
        outcome = outcome or self._ask(key, chain_id, labels)
        self._node.count(outcome)
        if outcome != "lazy":
            with self._lock:
                self._unpacking[key] = outcome, labels.get(MANIFEST)
        return outcome == "lazy"

    def finished(self, key: str, committed_as: str | None = None) -> None:
        with self._lock:
            if (unpacked := self._unpacking.pop(key, None)) and committed_as:
                outcome, manifest = unpacked
                self._just_committed[committed_as, manifest] = outcome

    def _ask(self, key: str, chain_id: str, labels: Mapping[str, str]) -> Outcome:
        namespace = key.partition("/")[0]
        layer = log.bind(chain_id=chain_id, namespace=namespace, image=labels.get(REFERENCE))
        try:
            if self._lazy and _CHAIN_ID.fullmatch(chain_id) and self._find(namespace, chain_id, labels):
                layer.info("lazy pull: layer served from the store")
                return "lazy"
        except (Error, OSError) as error:
            failure = _FAILURES.get(type(error), "store_unreachable")
            layer.warning("ordinary pull from this layer up", reason=failure, error=str(error))
            return failure
        outcome: Outcome = "unindexed" if self._lazy else "disabled"
        layer.info("ordinary pull from this layer up", reason=outcome)
        return outcome

    def _find(self, namespace: str, chain_id: str, labels: Mapping[str, str]) -> bool:
        layer = _layer(namespace, chain_id, labels)
        if (upcoming := self._content.layers_above(chain_id, labels.get(MANIFEST, ""))) is None:
            return self._node.find(layer, None)
        blobs = [blob for _, blob in upcoming]
        above = [
            # These are the labels that containerd will send, as far as they matter.
            _layer(namespace, each, {**labels, BLOB: blob, REMAINING_BLOBS: ",".join(blobs[at : at + 2])})
            for at, (each, blob) in enumerate(upcoming)
        ]
        return self._node.find(layer, above)
