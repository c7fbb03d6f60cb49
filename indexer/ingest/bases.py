"""Chooses whether an image's index and EROFS image are stored whole, or as deltas against an earlier build's."""

import contextlib
from concurrent.futures import Executor

from cache_tiers.digest import Digest
from cache_tiers.errors import Damaged, NotFound, Unsupported
from cache_tiers.stores.base import Store
from indexer.format import deltas, names
from indexer.format.metadata import KINDS, ImageDocuments, Tree, bases_of, image_key, load_body

LEAST = 1 << 20
"""Below this size, what a delta saves is not worth a cold start's extra round trip."""
_MOST_SHARE = 1 / 3
"""If a delta is larger than this share, the build is stored whole, and becomes the base of the next one."""


def smaller_form(
    store: Store, pool: Executor, documents: ImageDocuments, name: str, platform: str
) -> tuple[ImageDocuments, list[str]]:
    """Return the documents to store, and the keys that they need."""
    whole: dict[Tree, bytes] = {"index": documents.index_data, "erofs": documents.erofs_data}
    size = sum(map(len, whole.values()))
    # A base that cannot be used costs only space.
    with contextlib.suppress(NotFound, Damaged, Unsupported):
        if size >= LEAST and (base := _base(store, documents.digest, name, platform)):

            def encode(part: Tree) -> bytes:
                body, old = KINDS[part].unseal(whole[part], part), load_body(store, base, part, deltas_to_follow=0)
                fits = max(len(body), len(old)) <= deltas.MAX_BODY
                return deltas.encode(KINDS[part], body, base, old) if fits else whole[part]

            index, erofs = pool.map(encode, whole)
            if len(index) + len(erofs) <= size * _MOST_SHARE:
                return documents._replace(index_data=index, erofs_data=erofs), [image_key(base, part) for part in whole]
    return documents, []


def _base(store: Store, image: Digest, name: str, platform: str) -> Digest | None:
    """An image that is stored keeps its form, since others may have it as their base."""
    if not store.exists(image_key(image, "index")):
        heads = list(store.list(f"names/{names.quote_name(name)}/"))
        if not heads:
            return None
        image = names.resolve(store, names.ref_of_key(max(heads, key=lambda head: head.modified).key), platform)
        return next(iter(bases_of(store, image).values()), image)
    return next(iter(bases_of(store, image).values()), None)
