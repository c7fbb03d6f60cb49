"""Hooks: a sample of chunks, each pointing to images that hold it. They find chunks without listing the store."""

import heapq
from collections.abc import Mapping

import msgspec

from cache_tiers.digest import Buffer, Digest
from cache_tiers.formats import Format

HOOK_IMAGES = 3
_FLOOR = 4096


class Hook(msgspec.Struct, frozen=True):
    images: list[Digest]
    """Index digests, the likeliest first. A hint: any of them may be gone, or lack the chunk."""


HOOK = Format("hook", 1, Hook)


def hook_key(chunk: Digest) -> str:
    return f"hooks/{chunk.hex()}"


def choose_hooks(chunks: Mapping[Digest, Buffer], count: int) -> list[Digest]:
    """Pick by digest, weighted by size, so that two batches which share most bytes mostly pick the same chunks."""
    return heapq.nsmallest(count, chunks, key=lambda chunk: int.from_bytes(chunk[:6]) / (len(chunks[chunk]) + _FLOOR))
