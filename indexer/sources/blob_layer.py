"""A layer that is a tar blob.

Reading and hashing the blob, decompressing it, and hashing the tar each have a thread, ahead of the caller's, which
parses. In one thread they would take longer than all the rest of indexing, and leave the other cores idle.
"""

import contextlib
import hashlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from cache_tiers.errors import Damaged
from indexer.format.entries import Entry
from indexer.sources.base import Advance, Body, Layer
from indexer.sources.blocks import Blocks, BlockStream, read_ahead
from indexer.sources.compression import decompress, peek
from indexer.sources.tar import TarReader


def check_digest(found_hex: str, stated: str | None, what: str) -> None:
    if stated not in (None, f"sha256:{found_hex}"):
        raise Damaged(
            f"{what} does not match its digest (expected {stated}, found sha256:{found_hex}): "
            "build or copy the image again"
        )


@dataclass
class BlobLayer(Layer):
    label: str
    size: int
    blob_digest: str | None
    diff_id: str | None
    read: Callable[[], Blocks]

    def entries(self, advance: Advance) -> Iterator[tuple[Entry, Body | None]]:
        blob = self._sized(advance)
        if self.blob_digest not in (None, self.diff_id):  # A plain tar has one digest, and is hashed once.
            blob = _checked(blob, self.blob_digest, self.label)
        tar = read_ahead(self._decompressed(read_ahead(blob)))
        if self.diff_id:
            tar = read_ahead(_checked(tar, self.diff_id, f"the tar in {self.label}"))
        with contextlib.closing(tar) as blocks:
            yield from TarReader(BlockStream(blocks), self.label).entries()

    def _sized(self, advance: Advance) -> Blocks:
        left = self.size
        with contextlib.closing(self.read()) as blocks:
            for block in blocks:
                if (left := left - len(block)) < 0:
                    break
                advance(len(block))
                yield block
        if left:
            raise Damaged(
                f"{self.label} is {'shorter' if left > 0 else 'longer'} than the {self.size:,} bytes "
                "that its manifest states: build or copy the image again"
            )

    def _decompressed(self, blob: Blocks) -> Blocks:
        with contextlib.closing(blob):
            compression, whole = peek(blob)
            if compression and self.blob_digest and self.blob_digest == self.diff_id:
                raise Damaged(f"{self.label} is {compression}, but its diff ID is the blob's digest: build it again")
            yield from decompress(compression, whole, self.label)


def _checked(blocks: Blocks, stated: str | None, what: str) -> Blocks:
    found = hashlib.sha256()
    with contextlib.closing(blocks):
        for block in blocks:
            found.update(block)
            yield block
    check_digest(found.hexdigest(), stated, what)
