"""Every encoding gives back its chunk, through both decoders, or else says that it is damaged."""

import struct
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest
import zstandard
from hypothesis import example, given, settings
from hypothesis import strategies as st

from cache_tiers import planes
from cache_tiers.digest import digest_of
from cache_tiers.errors import Damaged
from cache_tiers.packs import MAX_CHUNK, decode_chunk, decode_chunks, unpack_unsized
from tests.support.weights import weights

ENCODINGS = {
    "raw": bytes,
    "zstd": zstandard.compress,
    "two planes": lambda data: planes.encode(data, 2),
    "four planes": lambda data: planes.encode(data, 4),
}
NUMBERS = {kind: weights(MAX_CHUNK + 3, kind) for kind in ("bf16", "fp16", "fp32", "bf16 as fp32")}


@st.composite
def chunks(draw, least=1):
    """Numbers of any length, that start at any byte of the first."""
    start, size = draw(st.integers(0, 3)), draw(st.integers(least, 3000) | st.integers(least, MAX_CHUNK))
    return NUMBERS[draw(st.sampled_from(list(NUMBERS)))][start : start + size]


def decoded_among_others(stored, digest, size):
    """Whatever the chunk holds, its neighbours come out right."""
    others = [NUMBERS["bf16"][1:5002], NUMBERS["fp32"][:7001], NUMBERS["bf16"][:3000]]
    batch = [(memoryview(planes.encode(data, 2 << n % 2)), digest_of(data), len(data)) for n, data in enumerate(others)]
    batch.insert(2, (memoryview(stored), digest, size))
    found = decode_chunks(batch)
    data = found.pop(2)
    assert found == others
    if data is None:
        raise Damaged(digest.hex())
    return data


DECODERS = [decode_chunk, decoded_among_others]


@settings(max_examples=200)
@given(st.binary(max_size=40) | chunks(), st.sampled_from([2, 4]))
@example(b"", 4)
@example(bytes(MAX_CHUNK), 2)
def test_any_bytes_come_back_from_their_planes(data, width):
    assert unpack_unsized(planes.encode(data, width)) == data


@pytest.mark.parametrize("encoding", ENCODINGS)
@given(chunks())
def test_both_decoders_give_the_chunk(encoding, data):
    if len(stored := ENCODINGS[encoding](data)) >= len(data):
        stored = data
    assert decode_chunk(stored, digest_of(data), len(data)) == data
    assert decoded_among_others(stored, digest_of(data), len(data)) == data


@pytest.mark.parametrize("decode", DECODERS)
def test_a_raw_chunk_may_begin_like_another_encoding(decode):
    for encode in ENCODINGS.values():
        data = encode(NUMBERS["bf16"][:5000])
        assert decode(data, digest_of(data), len(data)) == data


@pytest.mark.parametrize("encoding", ENCODINGS)
@settings(max_examples=100)
@given(chunks(least=2000), st.data())
def test_damage_never_gives_wrong_bytes_and_does_not_outlast_the_chunk(encoding, data, draws):
    stored, digest = ENCODINGS[encoding](data), digest_of(data)
    start = draws.draw(st.integers(0, 40) | st.integers(0, len(stored)))
    lost = draws.draw(st.integers(0, 4) | st.just(len(stored)))
    damaged = stored[:start] + draws.draw(st.binary(max_size=4) | st.just(b"\xff" * lost)) + stored[start + lost :]
    for decode in DECODERS:
        try:
            assert decode(damaged, digest, len(data)) == data
        except Damaged as error:
            assert digest.hex()[:16] in str(error)
        if len(stored) != len(data):
            assert decode(stored, digest, len(data)) == data


def claiming(size):
    """A zstd frame that states this size, and holds one byte."""
    return b"\x28\xb5\x2f\xfd\xe0" + struct.pack("<Q", size) + b"\x09\x00\x00x"


@pytest.mark.parametrize(
    "stored",
    [
        b"",
        b"\x89pl",
        b"\x89pl\x02\x00",
        b"\x89pl\x03" + bytes(40),
        claiming(1 << 40),
        struct.pack("<3sB3I", b"\x89pl", 2, 2**32 - 1, 17, 17) + claiming(1 << 31) + claiming((1 << 31) - 1),
        struct.pack("<3sB3I", b"\x89pl", 2, 1000, 17, 17) + claiming(1 << 30) * 2,
        struct.pack("<3sB3I", b"\x89pl", 2, 1000, 17, 17) + claiming(500) * 2,
        struct.pack("<3sB3I", b"\x89pl", 2, 1000, 2**32 - 1, 500),
    ],
    ids=lambda stored: stored[:26].hex(),
)
def test_a_wrong_size_is_refused_before_it_is_allocated(stored):
    tracemalloc.start()
    try:
        for decode in [*DECODERS, lambda stored, digest, size: unpack_unsized(stored)]:
            with pytest.raises(Damaged):
                decode(stored, bytes(32), 1000)
        assert tracemalloc.get_traced_memory()[1] < MAX_CHUNK
    finally:
        tracemalloc.stop()


@given(st.lists(st.tuples(st.binary(max_size=9) | chunks(), st.sampled_from([2, 4])), max_size=6))
def test_chunks_of_any_lengths_and_widths_decode_together(batch):
    assert planes.decode([planes.encode(data, width) for data, width in batch]) == [data for data, _ in batch]


def test_threads_decode_side_by_side():
    def check(seed):
        data = NUMBERS["bf16 as fp32"][seed % 4 : 20_000 * (1 + seed % 11)]
        return decoded_among_others(planes.encode(data, 2 << seed % 2), digest_of(data), len(data)) == data

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(check, range(100)))


def test_numpy_is_imported_only_when_asked_for():
    script = """if True:
        import sys, cache_tiers.packs, indexer.ingest.pipeline
        print("numpy" in sys.modules)
        cache_tiers.packs.preload_decoders()
        print("numpy" in sys.modules)
    """
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["False", "True"]
