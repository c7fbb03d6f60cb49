"""Deltas: version 2 of an index or an EROFS image, which is compressed against that of an earlier build, its *base*.

These two documents are mostly digests, which do not compress, and nearly all of which a rebuild keeps.
"""

import re
from typing import Any

import zstandard

from cache_tiers.digest import DIGEST_SIZE, Digest
from cache_tiers.errors import Damaged
from cache_tiers.formats import Format

MAX_BODY = 64 << 20
"""The largest body of a delta and of its base. Together they fit the largest window that zstd reads by default."""
START = len(b"casfs index 2\nbase \n") + 2 * DIGEST_SIZE
"""This many bytes at the start of a document are enough to name its base."""

# The hash table must be large enough to hold all of the base.
_PATCH = zstandard.ZstdCompressionParameters.from_level(1, window_log=27, hash_log=23, write_checksum=True)


def _dictionary(base_body: bytes) -> zstandard.ZstdCompressionDict:
    return zstandard.ZstdCompressionDict(base_body, dict_type=zstandard.DICT_TYPE_RAWCONTENT)


def encode(kind: Format[Any], body: bytes, base: Digest, base_body: bytes) -> bytes:
    compressor = zstandard.ZstdCompressor(dict_data=_dictionary(base_body), compression_params=_PATCH)
    return f"casfs {kind.kind} 2\nbase {base.hex()}\n".encode() + compressor.compress(body)


def base_of(kind: Format[Any], data: bytes) -> Digest | None:
    """Return None unless the document is a delta."""
    match = re.match(rb"casfs %b 2\nbase ([0-9a-f]{64})\n" % kind.kind.encode(), data)
    return bytes.fromhex(match[1].decode()) if match else None


def apply(data: bytes, base_body: bytes, what: str) -> bytes:
    """Return the body. The frame's checksum also tells if the base is wrong."""
    frame = memoryview(data)[START:]
    try:
        if not 0 <= zstandard.frame_content_size(frame) <= MAX_BODY:
            raise Damaged(f"{what} is damaged: its size is not stated, or is over {MAX_BODY >> 20} MiB")
        return zstandard.ZstdDecompressor(dict_data=_dictionary(base_body)).decompress(frame)
    except zstandard.ZstdError as error:
        raise Damaged(f"{what} is damaged: {error}") from error


def whole(kind: Format[Any], body: bytes) -> bytes:
    """Return the document as version 1. It is compressed lightly, since a container's start is waiting for it."""
    frame = zstandard.ZstdCompressor(level=1, write_checksum=True).compress(body)
    return f"casfs {kind.kind} {kind.version}\n".encode() + frame
