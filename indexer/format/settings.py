"""What a store's writers may assume of its readers."""

import msgspec

from cache_tiers.errors import Damaged, NotFound
from cache_tiers.formats import Format
from cache_tiers.stores.base import Store

KEY = "settings"


class Settings(msgspec.Struct, frozen=True):
    deltas: bool = False
    """Whether every reader knows `indexer.format.deltas`."""


SETTINGS = Format("settings", 1, Settings)


def _load(store: Store) -> Settings | None:
    try:
        return SETTINGS.decode(store.get(KEY), store.describe(KEY))
    except NotFound:
        return None
    except Damaged as error:
        raise Damaged(f"{error}; `casfs deltas on` or `off` writes it again") from error


def save_settings(store: Store, settings: Settings) -> None:
    store.put(KEY, SETTINGS.encode(settings))


def _unstated(store: Store) -> Settings:
    """A store that has images and no settings is an earlier release's, and so may its nodes be."""
    return Settings(deltas=not any(store.list("images/")))


def current_settings(store: Store) -> Settings:
    return _load(store) or _unstated(store)


def settle(store: Store) -> Settings:
    """Return the settings, and see that they are stated. Call it before writing an image."""
    if (settings := _load(store)) is None:
        save_settings(store, settings := _unstated(store))
    return settings
