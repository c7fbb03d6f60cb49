"""Decompression, chosen by the first bytes. Media types are often wrong, so Docker and containerd sniff too."""

import gzip
import itertools
import re
from collections.abc import Iterator
from typing import cast

import zstandard
from isal import igzip, isal_zlib

from cache_tiers.errors import Damaged, Unsupported
from indexer.format import limits
from indexer.sources.blocks import BLOCK_SIZE, BlockFile, Blocks, read_blocks

SNIFF_SIZE = 10
_MAGIC = re.compile(
    rb"(?P<gzip>\x1f\x8b\x08)"
    rb"|(?P<zstd>\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18)"  # The second begins a skippable frame.
    rb"|(?P<xz>\xfd7zXZ\x00)"
    rb"|(?P<bzip2>BZh[1-9]1AY&SY)"
)
# isal's stubs declare its error as an instance.
_FAILURES = (gzip.BadGzipFile, EOFError, cast(type[Exception], isal_zlib.error), zstandard.ZstdError)


def sniff(start: bytes) -> str | None:
    """Name the compression of a stream from its first `SNIFF_SIZE` bytes."""
    match = _MAGIC.match(start)
    return match.lastgroup if match else None


def peek(blocks: Iterator[bytes]) -> tuple[str | None, Iterator[bytes]]:
    """Return the compression of a stream, and the whole stream again."""
    start = b""
    while len(start) < SNIFF_SIZE and (block := next(blocks, None)) is not None:
        start += block
    return sniff(start), itertools.chain([start], blocks)


def decompress(compression: str | None, blocks: Iterator[bytes], label: str) -> Blocks:
    try:
        if compression is None:
            yield from blocks
        elif compression == "gzip":
            yield from read_blocks(igzip.open(BlockFile(blocks)))  # type: ignore[no-untyped-call]
        elif compression == "zstd":
            codec = zstandard.ZstdDecompressor(max_window_size=limits.ZSTD_WINDOW_BYTES.most)
            yield from read_blocks(codec.stream_reader(BlockFile(blocks), BLOCK_SIZE, read_across_frames=True))
        else:
            raise Unsupported(f"{label} is compressed with {compression}: use gzip, zstd or no compression")
    except _FAILURES as error:
        if "too much memory" in str(error):
            raise limits.ZSTD_WINDOW_BYTES.refusal(label) from error
        raise Damaged(f"{label} is not valid {compression} ({error}): build or copy the image again") from error
