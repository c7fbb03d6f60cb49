"""Tells a store's own answer about a tag from an outage, for a node that could fall back on what the tag last meant."""

import contextlib

from cache_tiers.digest import Digest
from cache_tiers.errors import Damaged, NotFound, Unreachable
from cache_tiers.retry import RetryPolicy, Throttled
from cache_tiers.stores.base import NoStore, Store
from casfs.node.metadata import HASTY, PATIENT, persist
from indexer.format import marker
from indexer.format.metadata import image_key
from indexer.format.names import ImageRef, Resolved, resolve_tag
from indexer.format.signatures import Untrusted
from indexer.gc.marks import MARKS_KEY

_UNTIL_OUTAGE = RetryPolicy(failing=4, unreachable=1, first_wait=0.03, longest_wait=0.5)
"""A few failed requests must not start an outdated image, but a real outage must not delay a start for long."""
_MAGIC = b"casfs "


def check_tag(store: Store, ref: ImageRef, known: Digest) -> Resolved:
    """Return what the tag means now. Raise `Unavailable` or `NoStore` in an outage. This blocks."""
    try:
        try:
            return persist(_UNTIL_OUTAGE, lambda: resolve_tag(store, ref))
        except Throttled:
            # A store that asks us to slow down is up.
            return persist(PATIENT, lambda: resolve_tag(store, ref))
    except (NoStore, Untrusted):
        raise
    except (NotFound, Damaged) as error:
        if _is_there(store, known):
            raise
        raise Unreachable(f"{store.url} answers, but shows nothing of the store that was there") from error


def _is_there(store: Store, known: Digest) -> bool:
    """A bare mount point, or a proxy without its backend, gives the same "not found" or the same text for every key.

    The real store has the image that the node got from it, or the marks of the gc that deleted that image, or, if it
    was made anew, its marker.
    """
    for key in (image_key(known, "locations"), MARKS_KEY, marker.KEY):
        with contextlib.suppress(NotFound, Damaged):
            if HASTY.retrying()(store.get, key, 0, len(_MAGIC)) == _MAGIC:
                return True
    return False
