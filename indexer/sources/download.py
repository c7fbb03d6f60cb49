"""Bodies over HTTP: small documents, and downloads of known size that go on from where they broke off."""

import contextlib
import itertools
from collections.abc import Callable

import requests

from cache_tiers.errors import Damaged, Unavailable
from cache_tiers.retry import resuming
from indexer.format.limits import Limit
from indexer.sources.blocks import Blocks
from indexer.sources.compression import decompress, peek
from indexer.sources.manifests import read_whole
from indexer.sources.transport import body_blocks, host_of, with_retries

Get = Callable[[dict[str, str]], requests.Response]
"""Makes one request with these headers added, and raises unless the answer is 200, 206 or 416."""

RANGE_BYTES = 16 << 30
"""The most that one request asks for `in_ranges`: CDNs refuse to send some tens of gigabytes in one answer."""


def read_document(response: requests.Response, limit: Limit, what: str) -> bytes:
    return read_whole(_decoded(response, None, compressed=False), limit, what)


def download(get: Get, size: int, what: str, *, in_ranges: bool = False, compressed: bool = False) -> Blocks:
    """Stops once `size` bytes have come, or the server says that it has no more. The caller checks the size.

    `compressed` says that the file itself is thought to be gzip or zstd.
    """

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
            for block in _decoded(response, (end if response.status_code == 206 else size) - at, compressed):
                if fresh := block[max(0, position - at) :]:
                    yield fresh
                at += len(block)
        # Only a whole answer to an open-ended request, with nothing new in it, shows that there is no more.
        if at < size and (in_ranges or at > position or "Content-Length" not in response.headers):
            raise Unavailable(f"{what} from {host} broke off at {at:,} of {size:,} bytes: try again later")

    return resuming(read_from, with_retries)


def _decoded(response: requests.Response, size: int | None, compressed: bool) -> Blocks:
    """Undo a `Content-Encoding` that a proxy applied, although we asked for none.

    A storage service may instead put that header on a compressed file that it sends as it is, of `size` bytes.
    """
    encoding = response.headers.get("Content-Encoding", "").lower().removeprefix("x-")
    length = response.headers.get("Content-Length")
    with contextlib.closing(body_blocks(response)) as body:
        if encoding not in ("gzip", "zstd") or length == str(size):
            yield from body
            return
        found, blocks = peek(body)
        try:
            if found == encoding and compressed and length is None:
                # With no length to go by, take the encoding for a proxy's only if the decoded bytes are compressed too.
                blocks, trial = itertools.tee(blocks)
                found = peek(decompress(found, trial, "the answer"))[0] and found
                del trial  # It would keep every block.
            yield from decompress(found if found == encoding else None, blocks, "the answer")
        except Damaged:
            raise Unavailable(f"the answer of {host_of(response.url)} is not valid {encoding}: try again") from None
