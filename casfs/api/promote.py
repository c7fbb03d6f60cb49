"""Runs `casfs tag` and `casfs copy` from their arguments, and returns the records that --json prints."""

from collections.abc import Sequence
from typing import TypedDict

from cache_tiers.digest import Digest, format_digest
from cache_tiers.errors import Error
from cache_tiers.stores.base import Store
from casfs.api.catalog import Warn
from casfs.short_digests import in_full
from indexer.format.names import ImageRef, parse_image
from indexer.promote.copy import copy_image
from indexer.promote.tag import tag_image


class Tagged(TypedDict):
    image: str
    platforms: dict[str, str]


class Copied(Tagged):
    store: str
    bytes_read: int
    bytes_added: int
    checkpoints: int


def _tagged(ref: ImageRef, images: dict[str, Digest]) -> Tagged:
    return {"image": str(ref), "platforms": {platform: format_digest(digest) for platform, digest in images.items()}}


def tag(store: Store, image: str, new: str, warn: Warn, repositories: Sequence[str] = ()) -> Tagged:
    name = parse_image(new)
    return _tagged(name, tag_image(store, parse_image(in_full(store, image)), name, warn, repositories))


def copy(
    store: Store,
    image: str,
    target: Store,
    new: str | None,
    checkpoints: bool,
    warn: Warn,
    repositories: Sequence[str] = (),
) -> Copied:
    ref = parse_image(in_full(store, image))
    if new is None and ref.digest is not None:
        raise Error(f"a digest does not say which tag to set in {target.url}: give the copy a name, as NAME:TAG")
    name = ref if new is None else parse_image(new)
    done = copy_image(store, ref, target, name, warn, with_checkpoints=checkpoints, repositories=repositories)
    return {
        **_tagged(name, done.platforms),
        "store": target.url,
        "bytes_read": done.bytes_read,
        "bytes_added": done.bytes_added,
        "checkpoints": done.checkpoints,
    }
