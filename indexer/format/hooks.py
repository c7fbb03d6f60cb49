"""Hooks: a sample of chunks, each pointing to images that hold it. They find chunks without listing the store."""

import msgspec

from cache_tiers.digest import Digest
from cache_tiers.formats import Format

HOOK_IMAGES = 3


class Hook(msgspec.Struct, frozen=True):
    images: list[Digest]
    """Index digests, the likeliest first. A hint: any of them may be gone, or lack the chunk."""


HOOK = Format("hook", 1, Hook)


def hook_key(chunk: Digest) -> str:
    return f"hooks/{chunk.hex()}"
