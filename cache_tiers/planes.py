"""Byte planes: the chunk encoding for arrays of floating-point numbers.

The sign and exponent of trained weights take few values, and the mantissa is noise. Plane `p` of a chunk is its bytes
`p`, `p + width`, `p + 2 * width` and so on, which sets the two apart. Each plane is compressed or left raw by itself,
so a chunk may begin and end in the middle of a number.

NumPy is imported on first use, because that takes longer than most commands do.
"""

import itertools
import struct
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import zstandard

from cache_tiers.contexts import contexts
from cache_tiers.digest import Buffer
from cache_tiers.errors import Damaged

if TYPE_CHECKING:
    from numpy.typing import NDArray

_MAGIC = b"\x89pl"
_HEADERS = {width: struct.Struct(f"<3sBI{width}I") for width in (2, 4)}
"""The magic, the width of a number, the size of the chunk, and the stored length of each plane."""

# With a tiny hash table and long matches, zstd finds only runs, and otherwise is a Huffman coder. On exponents that is
# smaller than its usual settings, and decodes nearly twice as fast.
_ENTROPY_ONLY = zstandard.ZstdCompressionParameters(
    strategy=zstandard.STRATEGY_FAST, window_log=20, hash_log=6, min_match=7, write_content_size=True
)
_WORTHWHILE = 0.9
"""A plane that does not shrink to this share of its size stays raw, since the gain would not pay for decoding."""


def is_planes(stored: Buffer) -> bool:
    """Whether stored bytes begin as this encoding does. No zstd frame does, though a raw chunk could."""
    return stored[: len(_MAGIC)] == _MAGIC


def encode(data: Buffer, width: int) -> bytes:
    """Split a chunk into planes, for numbers of 2 or 4 bytes. The result may be longer than the chunk."""
    import numpy

    compressor = zstandard.ZstdCompressor(compression_params=_ENTROPY_ONLY)
    chunk = numpy.frombuffer(data, numpy.uint8)
    planes: list[Buffer] = []
    for first in range(width):
        plane = chunk[first::width].copy().data
        frame = compressor.compress(plane)
        planes.append(frame if len(frame) < len(plane) * _WORTHWHILE else plane)
    return b"".join([_HEADERS[width].pack(_MAGIC, width, len(data), *map(len, planes)), *planes])


def decoded_size(stored: Buffer) -> int:
    """Return the size that the header states, which the caller must check before it allocates that much."""
    return _read_header(stored)[0]


def decode(chunks: Sequence[Buffer]) -> list[memoryview]:
    """Return the bytes of each chunk, which the caller checks against its digest.

    Every call into NumPy gives up the GIL, and getting it back costs more than the call. So the chunks' planes are laid
    end to end, and interleaved all at once.
    """
    import numpy

    headers = [_read_header(stored) for stored in chunks]
    decoded: dict[int, memoryview] = {}
    for width, header in _HEADERS.items():
        sizes = {place: size for place, (size, lengths) in enumerate(headers) if len(lengths) == width}
        if not sizes:
            continue
        *starts, numbers = itertools.accumulate((-(-size // width) for size in sizes.values()), initial=0)
        planes = [numpy.empty(numbers, numpy.uint8) for _ in range(width)]
        targets = [plane.data for plane in planes]
        for (place, size), start in zip(sizes.items(), starts, strict=True):
            stored, offset, lengths = memoryview(chunks[place]), header.size, headers[place][1]
            if offset + sum(lengths) != len(stored):
                raise Damaged("its planes do not add up to its size")
            for first, length in enumerate(lengths):
                count = (size - first + width - 1) // width
                _unpack(stored[offset : offset + length], targets[first][start : start + count])
                offset += length
        whole = _interleave(planes).view(numpy.uint8).data
        for (place, size), start in zip(sizes.items(), starts, strict=True):
            decoded[place] = whole[start * width : start * width + size]
    return [decoded[place] for place in range(len(chunks))]


def _read_header(stored: Buffer) -> tuple[int, list[int]]:
    header = _HEADERS.get(stored[len(_MAGIC)]) if len(stored) > len(_MAGIC) else None
    if header is None or len(stored) < header.size:
        raise Damaged("the header of its planes is wrong")
    _, _, size, *lengths = header.unpack_from(stored)
    return size, lengths


def _unpack(stored: memoryview, plane: memoryview) -> None:
    if len(stored) == len(plane):
        plane[:] = stored
    elif zstandard.frame_content_size(stored) != len(plane):
        raise Damaged("one of its planes has the wrong size")
    elif contexts.decompressor.stream_reader(stored).readinto(plane) != len(plane):
        raise Damaged("one of its planes is cut short")


def _interleave(planes: "list[NDArray[Any]]") -> "NDArray[Any]":
    """NumPy copies with a stride one byte at a time, but it widens, shifts and ORs with vector instructions."""
    import numpy

    if (half := len(planes) // 2) == 0:
        return planes[0]
    numbers: NDArray[Any] = numpy.left_shift(_interleave(planes[half:]), 8 * half, dtype=f"<u{len(planes)}")
    numbers |= _interleave(planes[:half])
    return numbers
