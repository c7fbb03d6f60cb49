"""A download of known size over HTTP, which goes on from where it broke off."""

from collections.abc import Callable

import requests

from cache_tiers.errors import Unavailable
from cache_tiers.retry import resuming
from indexer.sources.blocks import Blocks
from indexer.sources.transport import body_blocks, host_of, with_retries

Get = Callable[[dict[str, str]], requests.Response]
"""Makes one request with these headers added, and raises unless the answer is 200, 206 or 416."""

RANGE_BYTES = 16 << 30
"""The most that one request asks for `in_ranges`: CDNs refuse to send some tens of gigabytes in one answer."""


def download(get: Get, size: int, what: str, *, in_ranges: bool = False) -> Blocks:
    """Stops once `size` bytes have come, or the server says that it has no more. The caller checks the size."""

    def read_from(position: int) -> Blocks:
        if position >= size:
            return
        end = min(size, position + RANGE_BYTES) if in_ranges else size
        wanted = f"bytes={position}-{end - 1 if in_ranges else ''}"
        with get({} if end - position == size else {"Range": wanted}) as response:
            if response.status_code == 416:
                return
            host = host_of(response.url)
            at = position if response.status_code == 206 else 0  # A server is free to ignore Range.
            if at and not response.headers.get("Content-Range", "").startswith(f"bytes {at}-"):
                raise Unavailable(f"{host} answers with the wrong range of {what}: try again later")
            for block in body_blocks(response):
                if fresh := block[max(0, position - at) :]:
                    yield fresh
                at += len(block)
        # Only a whole answer to an open-ended request, with nothing new in it, shows that there is no more.
        if at < size and (in_ranges or at > position or "Content-Length" not in response.headers):
            raise Unavailable(f"{what} from {host} broke off at {at:,} of {size:,} bytes: try again later")

    return resuming(read_from, with_retries)
