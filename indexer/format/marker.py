"""The object that every indexed store has. It lets a node tell a newly made store from an outage."""

from cache_tiers.formats import Format
from cache_tiers.stores.base import Store

KEY = "settings"
"""The name is part of the released format, in which the object held a setting that is now ignored."""

_MARKER = Format("settings", 1, dict[str, bool])


def mark_store(store: Store) -> None:
    if not store.exists(KEY):
        store.put(KEY, _MARKER.encode({}))
