"""Packs: a header line, then chunks back to back.

A chunk is raw exactly when its stored length is its size. Otherwise it is shorter, and its first bytes tell whether
it is one zstd frame or byte planes.
"""

import contextlib
import importlib
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import zstandard

from cache_tiers import planes
from cache_tiers.contexts import contexts
from cache_tiers.digest import Buffer, Digest, digest_of
from cache_tiers.errors import Damaged

B = TypeVar("B", bytes, memoryview)

PACK_HEADER = b"casfs pack 1\n"
PLANES_PACK_HEADER = b"casfs pack 2\n"
"""The header of a pack that may hold byte planes. Both headers have the same length."""
PACK_SIZE = 32 << 20
MAX_CHUNK = 1 << 20


class Location(NamedTuple):
    pack: Digest
    offset: int
    length: int
    planes: bool = False
    """Whether the chunk is stored as byte planes. This decides the version of documents that point to it."""


def pack_key(pack: Digest) -> str:
    return f"packs/{pack.hex()[:2]}/{pack.hex()}"


def preload_decoders() -> None:
    """Import what decoding needs, so that a daemon's first read of a model does not wait 0.1 s for it."""
    importlib.import_module("numpy")


def decode_chunk(stored: B, digest: Digest, size: int) -> B | bytes:
    """Return a chunk's bytes, checked against its digest. A raw chunk is returned as it is, without a copy."""
    data: B | bytes = stored
    if len(stored) != size:
        try:
            data = _unpack(stored, size)
        except (Damaged, zstandard.ZstdError) as error:
            raise Damaged(f"chunk {digest.hex()[:16]} is damaged: {error}") from error
    if digest_of(data) != digest:
        raise Damaged(f"chunk {digest.hex()[:16]} does not match its digest")
    return data


def decode_chunks(chunks: Sequence[tuple[memoryview, Digest, int]]) -> list[Buffer | None]:
    """Do what `decode_chunk` does for each, with None for one that is damaged. Byte planes are faster this way."""
    found: list[Buffer | None] = [None] * len(chunks)
    with contextlib.suppress(Damaged, zstandard.ZstdError):
        together = {
            place: stored
            for place, (stored, _, size) in enumerate(chunks)
            if len(stored) != size <= MAX_CHUNK and planes.is_planes(stored) and planes.decoded_size(stored) == size
        }
        for place, data in zip(together, planes.decode(list(together.values())), strict=True):
            found[place] = data if digest_of(data) == chunks[place][1] else None
    for place, chunk in enumerate(chunks):
        if found[place] is None:
            with contextlib.suppress(Damaged):
                found[place] = decode_chunk(*chunk)
    return found


def unpack_unsized(stored: bytes) -> bytes:
    """Decode a chunk that is not raw, and whose size is not known. The caller checks the result."""
    try:
        return _unpack(stored, _stated_size(stored))
    except (Damaged, zstandard.ZstdError) as error:
        raise Damaged(f"a chunk is damaged: {error}") from error


def _stated_size(stored: Buffer) -> int:
    return planes.decoded_size(stored) if planes.is_planes(stored) else zstandard.frame_content_size(stored)


def _unpack(stored: Buffer, size: int) -> bytes:
    if not 0 <= size <= MAX_CHUNK or _stated_size(stored) != size:
        raise Damaged("its size is wrong")
    if not planes.is_planes(stored):
        return contexts.decompressor.decompress(stored)
    return bytes(planes.decode([stored])[0])


class PackBuilder:
    """Collects encoded chunks into one pack, in the order given."""

    def __init__(self) -> None:
        self._parts = [PACK_HEADER]
        self._spans: dict[Digest, tuple[int, int, bool]] = {}
        self.size = len(PACK_HEADER)

    def __len__(self) -> int:
        return len(self._spans)

    def add(self, digest: Digest, stored: bytes) -> None:
        if has_planes := planes.is_planes(stored):
            self._parts[0] = PLANES_PACK_HEADER
        self._spans[digest] = (self.size, len(stored), has_planes)
        self._parts.append(stored)
        self.size += len(stored)

    def finish(self) -> tuple[Digest, bytes, dict[Digest, Location]]:
        """Return the pack's name, its bytes, and where each chunk lies."""
        data = b"".join(self._parts)
        pack = digest_of(data)
        return pack, data, {digest: Location(pack, *span) for digest, span in self._spans.items()}
