"""`casfs.Store`: the commands that need no daemon. Each method returns what its command prints with --json."""

import os
from collections.abc import Sequence
from pathlib import Path

from cache_tiers.errors import Error
from cache_tiers.stores import base
from cache_tiers.stores.opener import open_store
from casfs import settings
from casfs.api import catalog, indexing, promote
from casfs.api.reporting import as_errors, warn
from indexer.sources.base import SourceOptions

Place = str | os.PathLike[str]


class Store:
    """A directory, or an `s3://`, `az://`, `gs://` or http(s) URL. By default, the store that the commands use."""

    def __init__(self, url: Place | None = None) -> None:
        self._address = settings.store_url(os.fspath(url) if url else os.environ.get("CASFS_STORE"))
        self._opened = os.getpid(), open_store(self._address)

    @property
    def _store(self) -> base.Store:
        """A forked process needs connections of its own, or it would take its siblings' answers."""
        if self._opened[0] != os.getpid():
            self._opened = os.getpid(), open_store(self._address)
        return self._opened[1]

    def __reduce__(self) -> tuple[type["Store"], tuple[str]]:
        return type(self), (self._address,)

    def __repr__(self) -> str:
        return f"casfs.Store({self.url!r})"

    @property
    def url(self) -> str:
        """The store's URL, without any password."""
        return self._store.url

    @as_errors()
    def index(
        self,
        source: str,
        image: str | None = None,
        *,
        platform: str | None = None,
        all_platforms: bool = False,
        plain_http: bool = False,
        ca_file: Place | None = None,
        auth_file: Place | None = None,
        include: Sequence[str] = (),
        exclude: Sequence[str] = (),
        dereference: bool | None = None,
        repair: bool = False,
        repository: Sequence[str] = (),
    ) -> indexing.Indexed:
        """Store `source` under the name `image`, as `casfs index` does."""
        ca, auth = (Path(each) if each else None for each in (ca_file, auth_file))
        taken, left = _several(include), _several(exclude)
        options = SourceOptions(platform, all_platforms, plain_http, ca, auth, warn, taken, left, dereference, self.url)
        return indexing.index(self._store, source, image, options, repair, repositories=_several(repository))

    @as_errors()
    def images(self, name: str | None = None, *, all: bool = False) -> list[catalog.Listed]:
        """List the images, or those of one NAME[:TAG]. With `all`, also those that have lost their name."""
        return catalog.list_images(self._store, name, warn, unnamed=all)

    @as_errors()
    def usage(self, name: str | None = None) -> catalog.StoreUsage:
        """Say what each name holds of the store, as `casfs images --usage` does."""
        return catalog.usage(self._store, name, warn)

    @as_errors()
    def inspect(self, image: str, *, platform: str | None = None) -> catalog.Described:
        """Describe an image: its source, size, layers, config and profile."""
        return catalog.describe(self._store, image, catalog.open_image(self._store, image, platform), warn)

    @as_errors()
    def download(
        self, image: str, include: Sequence[str] | None = None, *, platform: str | None = None, progress: bool = True
    ) -> Path:
        """Return a local folder with the image's files, or those that match `include`. Do not write to it."""
        from casfs.api.downloads.download import download  # Imported here, because only this method needs the tiers.

        patterns = () if include is None else _several(include)
        done = download(
            self._store, self._address, image, include=patterns, platform=platform, progress=progress, warn=warn
        )
        return Path(done["path"])

    @as_errors()
    def tag(self, image: str, new: str, *, repository: Sequence[str] = ()) -> promote.Tagged:
        """Make the name `new` mean `image`."""
        return promote.tag(self._store, image, new, warn, _several(repository))

    @as_errors()
    def copy(
        self,
        image: str,
        store: "Store | Place",
        new: str | None = None,
        *,
        checkpoints: bool = False,
        repository: Sequence[str] = (),
    ) -> promote.Copied:
        """Copy an image and its profile to another store, moving only what that lacks."""
        if isinstance(store, str) and not store.strip():
            raise Error("the store is empty: name the store to copy to")
        return promote.copy(
            self._store, image, open_store(address_of(store)), new, checkpoints, warn, _several(repository)
        )


def _several(texts: Sequence[str]) -> tuple[str, ...]:
    return (texts,) if isinstance(texts, str) else tuple(texts)


def address_of(store: Store | Place | None) -> str:
    """Return what opens the store again, a password included."""
    return (store if isinstance(store, Store) else Store(store))._address
