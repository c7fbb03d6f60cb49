"""Images as commands print them: a digest with no name before it, or only its first 12 or more digits.

Any other spelling costs one match here, and loads nothing that a store needs.
"""

import contextlib
import re
from typing import TYPE_CHECKING

from cache_tiers.errors import Denied, NotFound, Unavailable, Unsupported

if TYPE_CHECKING:
    from cache_tiers.stores.base import Store

_DIGEST = re.compile(r"(?:(?P<name>[^@]+)@)?(?P<kind>blake3:)?(?P<digits>[0-9a-fA-F]{12,64})")


def in_full(store: "Store | str", text: str) -> str:
    """Expand a bare or shortened digest to NAME@DIGEST, and return other text as it is. An image's name wins."""
    match = _DIGEST.fullmatch(text.strip())
    if not match or (match["name"] and len(match["digits"]) == 64):
        return text
    from cache_tiers.stores.opener import open_store
    from indexer.format import names
    from indexer.format.digest_search import find_image

    opened = open_store(store) if isinstance(store, str) else store
    if match["name"]:
        return str(find_image(opened, match["digits"].lower(), names.parse_image(match["name"])))
    # Bare digits may be an image's name, which a node can resolve without the store.
    with contextlib.nullcontext() if match["kind"] else contextlib.suppress(Denied, NotFound, Unavailable, Unsupported):
        if not opened.exists(names.name_key(names.parse_image(text))):
            return str(find_image(opened, match["digits"].lower(), None))
    return text


def spells(text: str, digest: str) -> bool:
    """Tell whether the text is this digest or its start, with or without a name."""
    match = _DIGEST.fullmatch(text.strip())
    return bool(match and digest.removeprefix("blake3:").startswith(match["digits"].lower()))
