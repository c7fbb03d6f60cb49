import gzip
import hashlib
import lzma
import random
import struct
import threading

import pytest
import zstandard

from cache_tiers.errors import Damaged, Unsupported
from indexer.sources.blob_layer import BlobLayer
from tests.indexer.sources.reading import read_tar, with_data
from tests.support.layers import file, layer

TAR = layer(file("a", random.Random(0).randbytes(5000)), file("b", bytes(5 << 20)))
SKIPPABLE = struct.pack("<II", 0x184D2A50, 3) + b"toc"
# What ends an eStargz layer: an empty member, with the offset of the table of contents in its extra field.
FOOTER = bytes.fromhex("1f8b08040000000000ff1a0053471600") + b"0" * 16 + b"STARGZ\x01\0\0\xff\xff" + bytes(8)
BLOBS = {
    "plain": TAR,
    "gzip": gzip.compress(TAR),
    "members": gzip.compress(TAR[:700]) + gzip.compress(b"") + gzip.compress(TAR[700:]) + FOOTER,
    "padded": gzip.compress(TAR) + bytes(100),
    "zstd": zstandard.compress(TAR),
    "frames": SKIPPABLE + zstandard.compress(TAR[:700]) + SKIPPABLE + zstandard.compress(TAR[700:]) + SKIPPABLE,
}


def sha256(data):
    return f"sha256:{hashlib.sha256(data).hexdigest()}"


def blob_layer(blob, tar=TAR, **stated):
    def read():
        yield from (blob[:3], blob[3:])

    fields = {"size": len(blob), "blob_digest": sha256(blob), "diff_id": sha256(tar), **stated}
    return BlobLayer("layer 7", read=read, **fields)


def read(blob, **options):
    return with_data(blob_layer(blob, **options).entries(lambda count: None))


@pytest.mark.parametrize("kind", BLOBS)
def test_every_compression_is_read_whole(kind):
    counts = []
    assert with_data(blob_layer(BLOBS[kind]).entries(counts.append)) == read_tar(TAR)
    assert sum(counts) == len(BLOBS[kind])


def test_bodies_need_not_be_read():
    assert [entry.path for entry, _ in blob_layer(BLOBS["gzip"]).entries(lambda count: None)] == [b"a", b"b"]


def test_a_blob_of_no_bytes():
    assert read(b"", tar=b"") == read(gzip.compress(b""), tar=b"") == []


@pytest.mark.parametrize("kind", ["plain", "gzip", "zstd"])
@pytest.mark.parametrize(
    "wrong", [{"blob_digest": sha256(b"")}, {"diff_id": sha256(b"")}, {"size": 9}, {"size": 1 << 30}]
)
def test_what_the_manifest_states_is_checked(kind, wrong):
    with pytest.raises(Damaged, match=r"layer 7 (does not match|is longer|is shorter)"):
        read(BLOBS[kind], **wrong)


@pytest.mark.parametrize("kind", ["gzip", "zstd"])
@pytest.mark.parametrize("spoil", [lambda b: b[:-20], lambda b: b + b"junk", lambda b: b[:10] + b"\xff" * 9 + b[19:]])
def test_a_spoiled_stream_is_refused(kind, spoil):
    with pytest.raises(Damaged, match="layer 7"):
        read(spoil(BLOBS[kind]))


def test_a_huge_zstd_window_is_refused():
    with pytest.raises(Unsupported, match="zstd window"):
        read(b"\x28\xb5\x2f\xfd\x00" + bytes([20 << 3]) + b"\x01\0\0")


def test_other_compressions_are_named():
    with pytest.raises(Unsupported, match="xz"):
        read(lzma.compress(b""))


def test_an_abandoned_layer_stops_reading():
    closed = threading.Event()

    def endless():
        try:
            while True:
                yield TAR[:5632]
        finally:
            closed.set()

    entries = BlobLayer("layer", 1 << 60, None, None, endless).entries(lambda count: None)
    next(entries)
    entries.close()
    assert closed.wait(30)


def test_a_compressed_blob_cannot_pass_for_its_tar():
    with pytest.raises(Damaged, match="diff ID"):
        read(BLOBS["gzip"], blob_digest=sha256(TAR))
