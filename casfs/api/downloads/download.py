"""One call of `casfs download`, from the image's name to its folder. docs/python.md describes the cache's layout."""

import os
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import TypedDict

from cache_tiers.digest import format_digest
from cache_tiers.stores.base import Store
from cache_tiers.stores.opener import open_store
from casfs.api import catalog, user_cache
from casfs.api.downloads import eviction, locks
from casfs.api.downloads.folder import Folder
from casfs.api.downloads.selection import select
from casfs.api.downloads.transfer import Transfer, space_for
from casfs.api.seen_names import resolve_forward
from casfs.progress import say, showing_progress


class Downloaded(TypedDict):
    image: str
    digest: str
    path: str
    size: int
    fetched: int


def download(
    store: Store,
    address: str,
    image: str,
    *,
    include: Sequence[str],
    platform: str | None,
    progress: bool,
    warn: catalog.Warn,
) -> Downloaded:
    """`address` is what `store` was opened from."""
    limit = user_cache.limit("CASFS_DOWNLOAD_SIZE", "50G")
    index = catalog.open_image(store, image, platform, resolve_forward)
    selection = select(index, image, include, warn)
    root = user_cache.directory("downloads-v1", 0o777)
    folder, incoming, fetched = Folder(root, index, selection), root / f"{index.digest.hex()}.incoming", 0
    try:
        # Whoever comes second finds the folder complete.
        with locks.exclusive(incoming, lambda: say(f"waiting for another download of {image}") if progress else None):
            if contents := {file_id: index.content(file_id) for file_id in folder.fill_from_cache()}:
                os.utime(locks.lock_path(incoming))
                eviction.make_room(root, incoming, space_for(contents.values()), limit, warn)
                transfer = Transfer(store, open_store(address, retry=False), image, index, incoming)
                with showing_progress(f"downloading {image}", progress) as advance:
                    fetched = transfer.run(list(contents.values()), advance, warn)
                for file_id, content in contents.items():
                    folder.add(file_id, transfer.path(content))
                folder.finish()
                _discard(incoming)
    except BaseException:
        folder.abandon()
        raise
    folder.keep()
    size = sum(index.content(file_id).size * len(paths) for file_id, paths in selection.files.items())
    return Downloaded(
        image=image, digest=format_digest(index.digest), path=str(folder.path), size=size, fetched=fetched
    )


def _discard(incoming: Path) -> None:
    """The folder stays while it has files of a larger selection, whose download was interrupted."""
    if not any(file for name in ("files", "partial") for file in (incoming / name).iterdir()):
        shutil.rmtree(incoming, ignore_errors=True)
