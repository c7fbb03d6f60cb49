"""Finds an image in a store by the start of its digest."""

from concurrent.futures import ThreadPoolExecutor

from cache_tiers.digest import Digest, format_digest
from cache_tiers.errors import Error, NotFound
from cache_tiers.stores.base import Store
from indexer.format import keys, names
from indexer.format.metadata import stored_images


def find_image(store: Store, digits: str, ref: names.ImageRef | None) -> names.ImageRef:
    """Return the image, under `ref` or else under a name that means it now.

    Whoever can write the store could make an image whose digest starts like another's. So where keys are trusted, the
    start of a digest finds only an image that a signed name means.
    """
    named = _named(store, digits, [ref]) if ref else {}
    if not named:
        named = _named(store, digits, names.list_names(store))
        if len(digits) == 64 or keys.trusted_keys() is None:
            unnamed = (digest for digest in stored_images(store) if digest.hex().startswith(digits))
            named = dict.fromkeys(unnamed, names.ImageRef("unnamed")) | named
        elif not named:
            raise NotFound(f"no signed name means an image whose digest starts with {digits}: give the whole digest")
    if not named:
        raise NotFound(f"no image's digest in the store {store.url} starts with {digits}: see `casfs images --all`")
    if len(named) > 1:
        raise Error(f"{digits} is the start of several digests: give one of {', '.join(map(format_digest, named))}")
    [(digest, name)] = named.items()
    return (ref or name)._replace(digest=digest)


def _named(store: Store, digits: str, refs: list[names.ImageRef]) -> dict[Digest, names.ImageRef]:
    with ThreadPoolExecutor(8) as pool:
        heads = list(pool.map(lambda ref: (ref, names.current_images(store, ref).values()), refs))
    return {digest: ref for ref, digests in reversed(heads) for digest in digests if digest.hex().startswith(digits)}
