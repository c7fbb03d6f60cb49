"""Packs: a header line, then chunks back to back.

A chunk is raw exactly when its stored length is its size. Otherwise it is shorter, and its first bytes tell whether
it is one zstd frame or byte planes.
"""

import importlib
import threading
from typing import NamedTuple, TypeVar

import zstandard

from cache_tiers import planes
from cache_tiers.digest import Buffer, Digest, digest_of
from cache_tiers.errors import Damaged

B = TypeVar("B", bytes, memoryview)

PACK_HEADER = b"casfs pack 1\n"
PLANES_PACK_HEADER = b"casfs pack 2\n"
"""For a pack that may hold byte planes. It is as long as the other."""
PACK_SIZE = 32 << 20
MAX_CHUNK = 1 << 20


class Location(NamedTuple):
    pack: Digest
    offset: int
    length: int
    planes: bool = False
    """Whether the chunk is stored as byte planes. This decides the version of documents that point to it."""


class _Codecs(threading.local):
    def __init__(self) -> None:
        self.decompressor = zstandard.ZstdDecompressor()


_codecs = _Codecs()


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
    _check(data, digest)
    return data


def decode_chunk_into(stored: Buffer, digest: Digest, size: int, out: memoryview) -> None:
    """Decode a chunk into the first `size` bytes of `out`, and check them against its digest.

    After `Damaged`, those bytes are undefined. No work that grows with the chunk holds the GIL.
    """
    import numpy

    if len(out := out[:size]) != size:
        raise ValueError(f"a chunk of {size} bytes does not fit in {len(out)}")
    try:
        if len(stored) == size:
            numpy.frombuffer(out, numpy.uint8)[:] = numpy.frombuffer(stored, numpy.uint8)
        elif _stated_size(stored) != size:
            raise Damaged("its size is wrong")
        elif planes.is_planes(stored):
            planes.decode_into(stored, out)
        elif _codecs.decompressor.stream_reader(stored).readinto(out) != size:
            raise Damaged("it is cut short")
    except (Damaged, zstandard.ZstdError) as error:
        raise Damaged(f"chunk {digest.hex()[:16]} is damaged: {error}") from error
    _check(out, digest)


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
        return _codecs.decompressor.decompress(stored)
    data = bytearray(size)
    planes.decode_into(stored, memoryview(data))
    return bytes(data)


def _check(data: Buffer, digest: Digest) -> None:
    if digest_of(data) != digest:
        raise Damaged(f"chunk {digest.hex()[:16]} does not match its digest")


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
