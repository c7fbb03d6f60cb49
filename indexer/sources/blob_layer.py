"""A layer that is a tar blob. One thread reads, hashes and decompresses it while the caller's thread parses it."""

import contextlib
import hashlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from cache_tiers.errors import Damaged
from indexer.entries import Entry
from indexer.sources.base import Advance, Body, Layer
from indexer.sources.blocks import Blocks, BlockStream, read_ahead
from indexer.sources.compression import decompress, peek
from indexer.sources.options import Warn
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
    warn: Warn

    def entries(self, advance: Advance) -> Iterator[tuple[Entry, Body | None]]:
        with contextlib.closing(read_ahead(self._tar_blocks(advance))) as blocks:
            yield from TarReader(BlockStream(blocks), self.label, self.warn).entries()

    def _tar_blocks(self, advance: Advance) -> Blocks:
        blob_hash, tar_hash = hashlib.sha256(), hashlib.sha256()
        with contextlib.closing(self._blob_blocks(blob_hash.update, advance)) as blob:
            compression, whole = peek(blob)
            for block in decompress(compression, whole, self.label):
                if compression:
                    tar_hash.update(block)
                yield block
        check_digest(blob_hash.hexdigest(), self.blob_digest, self.label)
        check_digest((tar_hash if compression else blob_hash).hexdigest(), self.diff_id, f"the tar in {self.label}")

    def _blob_blocks(self, update: Callable[[bytes], None], advance: Advance) -> Blocks:
        left = self.size
        with contextlib.closing(self.read()) as blocks:
            for block in blocks:
                if (left := left - len(block)) < 0:
                    break
                update(block)
                advance(len(block))
                yield block
        if left:
            raise Damaged(
                f"{self.label} is {'shorter' if left > 0 else 'longer'} than the {self.size:,} bytes "
                "that its manifest states: build or copy the image again"
            )
