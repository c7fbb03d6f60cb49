"""Chooses each chunk's stored form by trial: byte planes, one zstd frame, or the chunk itself."""

import zstandard

from cache_tiers import planes
from cache_tiers.digest import Buffer, Digest

Encoded = list[tuple[Digest, bytes]]

# Compressing is most of the indexer's work. This is about as small as gzip, in well under the time of zstd's default.
_ZSTD = zstandard.ZstdCompressionParameters(
    strategy=zstandard.STRATEGY_FAST, window_log=20, hash_log=15, min_match=6, write_content_size=True
)
# A target length turns the entropy coder off, so this shrinks only data that repeats itself, and is quick on the rest.
_REPEATS_ONLY = zstandard.ZstdCompressionParameters(
    strategy=zstandard.STRATEGY_FAST, window_log=20, hash_log=15, min_match=7, target_length=1
)

_WORTHWHILE = 0.9
"""An encoding must shrink a chunk to this share. A smaller gain is not worth the time that nodes spend decoding."""

LEAST_FOR_PLANES = 32 << 10
"""Most files are smaller than this, and are spared the trial."""
_SAMPLES = 128
# Among 128 samples, a byte of a mantissa takes about 100 values. The byte with the sign and the exponent takes about 15
# in bf16 and fp32, and 45 in fp16.
_NOISY, _NARROW = 80, 64
_MULTIPLES_OF_8 = bytes(range(0, 256, 8))
_USUAL_EXPONENTS = bytes(sign | exponent for sign in (0, 0x80) for exponent in range(0x08, 0x58))
"""The top bytes of magnitudes from 0.0001 to 128 in fp16, and from 1e-33 to 1e14 in bf16 and fp32.

This keeps out the tables of addresses in programs. They would gain little, and raise the format version of their image.
"""


def encode_batch(chunks: list[tuple[Digest, Buffer]]) -> Encoded:
    split = [as_planes(data) for _, data in chunks]
    frames = iter(_compress([data for (_, data), stored in zip(chunks, split, strict=True) if stored is None]))
    encoded = []
    for (digest, data), stored in zip(chunks, split, strict=True):
        stored = stored or next(frames)
        encoded.append((digest, stored if _is_worthwhile(stored, data) else bytes(data)))
    return encoded


def as_planes(data: Buffer) -> bytes | None:
    """Return the chunk as byte planes, if it holds floating-point numbers and no other form would do about as well."""
    if not (width := _number_width(data)):
        return None
    stored = planes.encode(data, width)
    if not _is_worthwhile(stored, data):
        return None
    # Without repeats zstd is only an entropy coder, which does better on each plane than on their mixture.
    repeats = len(zstandard.ZstdCompressor(compression_params=_REPEATS_ONLY).compress(data)) < len(data) * 0.98
    return None if repeats and len(_compress([data])[0]) * _WORTHWHILE <= len(stored) else stored


def _is_worthwhile(stored: bytes, data: Buffer) -> bool:
    return len(stored) < len(data) * _WORTHWHILE


def _number_width(data: Buffer) -> int | None:
    """Guess from a sample whether a chunk holds numbers of 2 or 4 bytes, each with an exponent after a mantissa."""
    if len(data) < LEAST_FOR_PLANES:
        return None
    # An odd number of words, so that the samples do not all fall in one column of a matrix.
    step = 4 * (len(data) // (4 * _SAMPLES) - 1 | 1)
    samples = [bytes(data[first : step * _SAMPLES : step]) for first in range(4)]
    exponents = sum(_is_exponent(samples[place]) and _is_mantissa(samples[place - 1]) for place in range(4))
    return {1: 4, 2: 2}.get(exponents)


def _is_exponent(sample: bytes) -> bool:
    return len(sample.translate(None, _USUAL_EXPONENTS)) <= _SAMPLES // 4 and len(set(sample)) <= _NARROW


def _is_mantissa(sample: bytes) -> bool:
    if len(values := set(sample)) >= _NOISY:
        return True
    # fp16 that was converted from bf16, as in many GGUF files, has three bits less.
    return len(values) >= 24 and len(sample.translate(None, _MULTIPLES_OF_8)) <= _SAMPLES // 8


def _compress(chunks: list[Buffer]) -> list[bytes]:
    compressor = zstandard.ZstdCompressor(compression_params=_ZSTD)
    if chunks and "multi_compress_to_buffer" in zstandard.backend_features:  # Absent with the system's libzstd.
        # In one call, because taking the GIL back after every small chunk would idle the core.
        buffers = compressor.multi_compress_to_buffer(chunks)
        return [buffers[place].tobytes() for place in range(len(chunks))]
    return [compressor.compress(data) for data in chunks]
