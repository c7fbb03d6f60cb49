"""Points a name at images that the store has, whether or not they still have a name."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from cache_tiers.digest import Digest, format_digest
from cache_tiers.errors import NotFound
from cache_tiers.stores.base import NoStore, Store
from indexer.format import names
from indexer.format.layers import load_layer
from indexer.format.metadata import image_key, load_index, load_locations
from indexer.format.signatures import begin_signing
from indexer.gc import marks
from indexer.ingest import publish
from indexer.profiles.publish import set_lineage
from indexer.sources.base import Warn
from indexer.sources.reference import parse_repository


def images_of(store: Store, ref: names.ImageRef) -> dict[str, Digest]:
    """Return the image of each platform. A digest stands for one."""
    if ref.digest is None:
        return names.load_name(store, ref).platforms
    try:
        return {load_index(store, ref.digest).tables.platform: ref.digest}
    except NoStore:
        raise
    except NotFound:
        raise NotFound(f"no image {ref} in the store {store.url}: `casfs images --all` lists those there") from None


def tag_image(
    store: Store, ref: names.ImageRef, new: names.ImageRef, warn: Warn, repositories: Sequence[str] = ()
) -> dict[str, Digest]:
    """Make `new` mean what `ref` does. For a digest, the other platforms of `new` stay as they are."""
    names.check_nameable(new)
    allowed = list(map(parse_repository, repositories))
    images, sources = images_of(store, ref), names.sources_of(store, ref)
    begin_signing(store)
    with marks.writing(store, warn) as writer, ThreadPoolExecutor(8) as pool:
        for digest in images.values():
            try:
                index = load_index(store, digest)
                records = list(pool.map(lambda diff_id: load_layer(store, diff_id), index.tables.diff_ids))
                whole = publish.claim_reused(store, writer, index, load_locations(store, index).tables, records)
            except NotFound:
                whole = False
            if not whole:
                raise NotFound(f"part of {format_digest(digest)} is gone from the store {store.url}: index it again")
            publish.publish_chains(store, pool, index, publish.allowed_origins(allowed, len(records)))
            if store.exists(image_key(digest, "profile")):
                set_lineage(store, new.name, index)
        writer.confirm()
        names.publish_name(store, new, images, only=ref.digest is None, sources=sources)
    return images
