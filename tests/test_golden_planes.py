"""A store with byte planes, and so with version 2 of packs and what points to them, must open in every release."""

import shutil
import struct
from pathlib import Path

import msgspec
import pytest
import zstandard
from blake3 import blake3

from cache_tiers.stores.directory import DirectoryStore
from tests.support.indexing import files_of, load_image
from tests.support.maintenance import keys, problems

GOLDEN = Path(__file__).with_name("golden") / "planes-v2"


@pytest.fixture
def store(tmp_path):
    return DirectoryStore(shutil.copytree(GOLDEN / "store", tmp_path / "store"))


def test_the_image_is_whole(store):
    kinds = {store.get(key).split()[1] for key in keys(store) if store.get(key).split()[2] == b"2"}
    assert kinds == {b"pack", b"locations", b"layer", b"profile"}
    assert not problems(store)
    sizes = {path: len(data) for path, data in files_of(store, "weights", "linux/amd64").items()}
    assert sizes == {"bf16": 34_003, "fp32": 33_999, "raw": 100, "zstd": 500}


def test_planes_read_as_the_format_page_says(store):
    index, _ = load_image(store, "weights", "linux/amd64")
    document = store.get(f"images/{index.digest.hex()}/locations")
    where = msgspec.msgpack.decode(zstandard.decompress(document.partition(b"\n")[2]))
    widths = []
    for chunk_id in (chunk_id for chunk_id, flag in enumerate(where["planes"]) if flag):
        pack, offset, length = (
            struct.unpack_from("<I", where[key], 4 * chunk_id)[0] for key in ("pack", "offset", "length")
        )
        name = where["packs"][pack].hex()
        stored = store.get(f"packs/{name[:2]}/{name}", offset, length)
        assert stored[:3] == bytes.fromhex("89 70 6c")
        widths.append(width := stored[3])
        size, *lengths = struct.unpack_from(f"<{1 + width}I", stored, 4)
        chunk, rest = bytearray(size), stored[8 + 4 * width :]
        for first, length in enumerate(lengths):
            plane, rest = rest[:length], rest[length:]
            chunk[first::width] = plane if length == len(chunk[first::width]) else zstandard.decompress(plane)
        assert blake3(chunk).digest() == index.chunks.digest(chunk_id)
    assert widths == [2, 4]
