"""A download of known size over HTTP, which goes on from where it broke off."""

import contextlib
import functools
from collections.abc import Callable

import requests

from cache_tiers.errors import Unavailable
from indexer.sources.blocks import Blocks
from indexer.sources.transport import body_blocks, host_of, with_retries

Get = Callable[[dict[str, str]], requests.Response]
"""Makes one request with these headers added, and raises unless the answer is 200 or 206."""

RANGE_BYTES = 16 << 30
"""The most that one request asks for: CDNs refuse to send some tens of gigabytes in one answer."""


def download(get: Get, size: int, what: str) -> Blocks:
    """Stops once `size` bytes or more have come. Each request that brings any starts the count of attempts again."""
    position = 0
    while position < size:
        block, following = with_retries(functools.partial(_open_at, get, position, size, what))
        with contextlib.closing(following), contextlib.suppress(Unavailable):
            while block:
                yield block
                position += len(block)
                block = next(following, b"")


def _open_at(get: Get, position: int, size: int, what: str) -> tuple[bytes, Blocks]:
    end = min(size, position + RANGE_BYTES)
    response = get({} if end - position == size else {"Range": f"bytes={position}-{end - 1}"})
    host = host_of(response.url)
    at = position if response.status_code == 206 else 0  # A server is free to ignore Range.
    if at and not response.headers.get("Content-Range", "").startswith(f"bytes {at}-"):
        response.close()
        raise Unavailable(f"{host} sends another part of {what} than was asked for: try again later")
    blocks = body_blocks(response)
    for block in blocks:
        if fresh := block[position - at :]:
            return fresh, blocks
        at += len(block)
    raise Unavailable(f"{host} sends only {position:,} of the {size:,} bytes of {what}: try again later")
