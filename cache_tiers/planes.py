"""Byte planes: the chunk encoding for arrays of floating-point numbers.

The sign and exponent of trained weights take few values, and the mantissa is noise. Plane `p` of a chunk is its bytes
`p`, `p + width`, `p + 2 * width` and so on, which sets the two apart. Each plane is compressed or left raw by itself,
so a chunk may begin and end in the middle of a number.

Copying and decompressing both release the GIL. NumPy is imported on first use, because that takes longer than most
commands do.
"""

import struct
import threading
from typing import TYPE_CHECKING

import zstandard

from cache_tiers.digest import Buffer
from cache_tiers.errors import Damaged

if TYPE_CHECKING:
    from numpy import uint8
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
"""A plane that does not shrink to this share of its size stays raw, since it would cost as much to decode as any."""


class _Scratch(threading.local):
    """Memory that each thread reuses. Fresh pages for every chunk would cost more than the work done in them."""

    def __init__(self) -> None:
        self.decompressor = zstandard.ZstdDecompressor()
        self._memory = bytearray()

    def memory(self, size: int) -> bytearray:
        if len(self._memory) < size:
            self._memory = bytearray(size)
        return self._memory


_scratch = _Scratch()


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


def decode_into(stored: Buffer, out: memoryview) -> None:
    """Fill `out`, which has the size of the chunk. The caller checks the result against the chunk's digest."""
    import numpy

    size, lengths = _read_header(stored)
    width = len(lengths)
    start = _HEADERS[width].size
    if size != len(out) or start + sum(lengths) != len(stored):
        raise Damaged("its planes do not add up to its size")
    view, planes = memoryview(stored), []
    for first, length in enumerate(lengths):
        plane = _unpack(view[start : start + length], len(range(first, size, width)))
        planes.append(numpy.frombuffer(plane, numpy.uint8))
        start += length
    _interleave(planes, out)


def _read_header(stored: Buffer) -> tuple[int, list[int]]:
    header = _HEADERS.get(stored[len(_MAGIC)]) if len(stored) > len(_MAGIC) else None
    if header is None or len(stored) < header.size:
        raise Damaged("the header of its planes is wrong")
    _, _, size, *lengths = header.unpack_from(stored)
    return size, lengths


def _unpack(stored: memoryview, size: int) -> Buffer:
    if len(stored) == size:
        return stored
    if zstandard.frame_content_size(stored) != size:
        raise Damaged("one of its planes has the wrong size")
    return _scratch.decompressor.decompress(stored)


def _interleave(planes: "list[NDArray[uint8]]", out: memoryview) -> None:
    """NumPy copies with a stride one byte at a time, but it widens and ORs with vector instructions.

    So each plane is widened to whole numbers, which puts its bytes `width` apart with zeros between them. Reading that
    from an earlier address shifts the bytes to their place in the numbers.
    """
    import numpy

    width, count = len(planes), len(planes[-1])
    whole, number = count * width, f"<u{width}"
    numpy.frombuffer(out, number, count)[:] = planes[0][:count]
    target = numpy.frombuffer(out, numpy.uint8, whole)
    scratch = _scratch.memory(width + whole)
    scratch[:width] = bytes(width)
    widened = numpy.frombuffer(scratch, number, count, width)
    for place in range(1, width):
        widened[:] = planes[place][:count]
        target |= numpy.frombuffer(scratch, numpy.uint8, whole, width - place)
    for place in range(len(out) - whole):
        out[whole + place] = int(planes[place][count])
