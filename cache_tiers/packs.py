"""Packs: a header line, then chunks back to back, each one zstd frame that is shorter than the chunk, or else raw."""

import threading
from typing import NamedTuple, TypeVar

import zstandard

from cache_tiers.digest import Digest, digest_of
from cache_tiers.errors import Damaged

B = TypeVar("B", bytes, memoryview)

PACK_HEADER = b"casfs pack 1\n"
PACK_SIZE = 32 << 20
MAX_CHUNK = 1 << 20


class Location(NamedTuple):
    pack: Digest
    offset: int
    length: int


class _Codecs(threading.local):
    def __init__(self) -> None:
        self.decompressor = zstandard.ZstdDecompressor()


_codecs = _Codecs()


def pack_key(pack: Digest) -> str:
    return f"packs/{pack.hex()[:2]}/{pack.hex()}"


def decode_chunk(stored: B, digest: Digest, size: int) -> B | bytes:
    """Return a chunk's bytes, checked against its digest."""
    data: B | bytes = stored
    try:
        if len(stored) != size and zstandard.frame_content_size(stored) == size:
            data = _codecs.decompressor.decompress(stored)
    except zstandard.ZstdError as error:
        raise Damaged(f"chunk {digest.hex()[:16]} is damaged: {error}") from error
    if len(data) != size or digest_of(data) != digest:
        raise Damaged(f"chunk {digest.hex()[:16]} does not match its digest")
    return data


def unpack_unsized(frame: bytes) -> bytes:
    """Decompress a chunk whose size is not known. The caller checks the result."""
    try:
        if 0 <= zstandard.frame_content_size(frame) <= MAX_CHUNK:
            return _codecs.decompressor.decompress(frame)
    except zstandard.ZstdError as error:
        raise Damaged(f"a chunk is damaged: {error}") from error
    raise Damaged("a chunk is damaged: its size is wrong")


class PackBuilder:
    """Collects encoded chunks into one pack, in the order given."""

    def __init__(self) -> None:
        self._parts = [PACK_HEADER]
        self._spans: dict[Digest, tuple[int, int]] = {}
        self.size = len(PACK_HEADER)

    def __len__(self) -> int:
        return len(self._spans)

    def add(self, digest: Digest, stored: bytes) -> None:
        self._spans[digest] = (self.size, len(stored))
        self._parts.append(stored)
        self.size += len(stored)

    def finish(self) -> tuple[Digest, bytes, dict[Digest, Location]]:
        """Return the pack's name, its bytes, and where each chunk lies."""
        data = b"".join(self._parts)
        pack = digest_of(data)
        return pack, data, {digest: Location(pack, *span) for digest, span in self._spans.items()}
