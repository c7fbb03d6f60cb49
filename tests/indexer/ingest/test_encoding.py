"""Which chunks become byte planes, and which documents then have a new version."""

import shutil
from pathlib import Path

import numpy
import pytest

from cache_tiers import planes
from cache_tiers.digest import digest_of
from cache_tiers.errors import Damaged
from cache_tiers.packs import decode_chunk, pack_key
from indexer.format import names
from indexer.gc.collect import collect
from indexer.ingest import encoding
from indexer.promote.copy import copy_image
from tests.support.indexing import MIB, WatchedStore, files_of, load_image, noise
from tests.support.layers import file, layer, oci_image
from tests.support.maintenance import add_image, add_profile, keys, problems
from tests.support.weights import weights

SIZE = 200_001
MODEL = {"config.json": b"{}" * 500, "model.safetensors": b'{"odd": 11}' + weights(MIB)}


def stored_form(data):
    [(digest, stored)] = encoding.encode_batch([(digest_of(data), memoryview(data))])
    assert decode_chunk(stored, digest, len(data)) == data
    return stored


@pytest.mark.parametrize("phase", range(4))
@pytest.mark.parametrize(
    ("kind", "width", "most"),
    [
        ("bf16", 2, 0.675),
        ("fp16", 2, 0.85),
        ("fp32", 4, 0.84),
        ("bf16 as fp16", 2, 0.67),
        ("bf16 as fp32", 4, 0.34),
        ("fp16 as fp32", 4, 0.44),
    ],
)
def test_numbers_become_planes_wherever_the_chunk_starts(kind, width, most, phase):
    stored = stored_form(weights(SIZE + phase, kind)[phase:])
    assert stored.startswith(b"\x89pl" + bytes([width]))
    assert len(stored) <= most * SIZE


def test_random_and_quantized_data_stay_raw():
    dice = numpy.random.default_rng(0)
    # GGUF's Q8_0: blocks of an fp16 scale and 32 signed bytes.
    blocks = numpy.zeros(6000, [("scale", "<f2"), ("values", "i1", 32)])
    numbers = dice.standard_normal((6000, 32)) * 0.02
    blocks["scale"] = (scales := abs(numbers).max(axis=1, keepdims=True) / 127)[:, 0]
    blocks["values"] = (numbers / scales).round()
    for data in noise(SIZE), blocks.tobytes():
        assert stored_form(data) == data


def test_numbers_that_repeat_are_left_to_zstd():
    assert len(stored_form(weights(50_002) * 10)) < 50_000


def test_programs_and_text_are_not_split(monkeypatch):
    monkeypatch.setattr(planes, "encode", lambda data, width: pytest.fail("the sample passed for numbers"))
    for data in Path(shutil.which("busybox")).read_bytes(), Path(__file__).read_bytes() * 50, bytes(SIZE):
        for start in range(0, len(data), 64 << 10):
            stored_form(data[start : start + (64 << 10)])


def source_of(layout, *layers):
    return oci_image(layout, *(layer(*(file(name, data) for name, data in files.items())) for files in layers))


def versions(store):
    """Return the sorted versions of each kind of object that can hold or point to byte planes."""
    headers = sorted(store.get(key).split(b"\n")[0].decode().split()[1:] for key in keys(store))
    kinds = ("pack", "locations", "layer", "profile")
    return {kind: [int(version) for each, version in headers if each == kind] for kind in kinds}


@pytest.fixture
def store(tmp_path):
    store = WatchedStore(tmp_path / "store")
    add_profile(store, add_image(store, source_of(tmp_path / "m", MODEL), "app"), "app", b"/model.safetensors")
    return store


def test_only_what_points_to_planes_has_version_2(store, tmp_path):
    assert versions(store) == {"pack": [2, 2], "locations": [2], "layer": [2], "profile": [2]}
    assert sum(load_image(store)[1].length) < 0.68 * MIB
    assert files_of(store) == MODEL
    # This image's only chunk lies in the model's pack.
    plain = add_image(store, source_of(tmp_path / "c", {"config.json": MODEL["config.json"]}), "app")
    assert versions(store) == {"pack": [2, 2], "locations": [1, 2], "layer": [1, 2], "profile": [2]}
    add_profile(store, plain, "app", b"/config.json")
    assert versions(store) == {"pack": [1, 2, 2], "locations": [1, 2], "layer": [1, 2], "profile": [1, 2]}


def test_the_digest_does_not_depend_on_the_encoding(store, tmp_path, monkeypatch):
    monkeypatch.setattr(encoding, "as_planes", lambda data: None)
    other = WatchedStore(tmp_path / "other")
    assert add_image(other, source_of(tmp_path / "m", MODEL), "app") == load_image(store)[0].digest
    assert versions(other)["locations"] == [1]


def test_a_copy_and_a_compaction_keep_the_planes_and_their_version(store, tmp_path):
    app, copied = names.ImageRef("app"), WatchedStore(tmp_path / "copied")
    copy_image(store, app, copied, app, print, with_checkpoints=False)
    assert (versions(copied), files_of(copied)) == (versions(store), MODEL)

    part = {"model.safetensors": MODEL["model.safetensors"][: 2 * MIB // 3]}
    add_image(store, source_of(tmp_path / "part", part), "app")
    assert collect(store, grace=0).repacked.packs
    collect(store, grace=0)
    assert {version for each in versions(store).values() for version in each} == {2}
    assert files_of(store) == part
    assert not problems(store)


def test_verify_finds_a_damaged_plane_and_a_repair_mends_it(store, tmp_path):
    path = Path(store.url, key := pack_key(load_image(store)[1].packs[0]))
    data = bytearray(path.read_bytes())
    data[-100] ^= 1
    path.unlink()
    path.write_bytes(data)
    assert [impact.paths for impact in problems(store)[key].affects] == [[b"/model.safetensors"]]
    with pytest.raises(Damaged):
        files_of(store)
    add_image(store, source_of(tmp_path / "m", MODEL), "app", repair=True)
    assert files_of(store) == MODEL
    assert not problems(store)
