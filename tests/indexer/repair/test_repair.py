import pytest
from msgspec.structs import replace

from cache_tiers.errors import Damaged, NotFound
from cache_tiers.locations import LOCATIONS, Locations
from indexer.format.chains import CHAIN, lookup
from indexer.format.layers import load_layer
from indexer.format.metadata import image_key
from tests.support.indexing import WatchedStore, files_of, index_into, load_image, noise
from tests.support.layers import file, layer, oci_image
from tests.support.maintenance import problems
from tests.support.signing import forge

SHARED = noise(600_000)
DAMAGE = {
    "flipped": lambda store, key: store.put(key, (data := store.get(key))[:30] + bytes([~data[30] & 255]) + data[31:]),
    "cut": lambda store, key: store.put(key, store.get(key)[:20]),
    "missing": lambda store, key: store.delete(key),
}


@pytest.fixture
def store(tmp_path):
    """`first` brought one pack, and `second` shares its large file from another layer."""
    store = WatchedStore(tmp_path / "store")
    store.sources = {}
    for name in "first", "second":
        store.sources[name] = oci_image(tmp_path / "img", layer(file("big", SHARED), file("own", name)), tag=name)
        index_into(store, store.sources[name], name)
        if name == "first":
            [store.pack] = store.under("packs/")
    return store


@pytest.mark.parametrize("damage", DAMAGE)
def test_repair_stores_a_pack_again_for_every_image(store, damage):
    DAMAGE[damage](store, store.pack)
    with pytest.raises((Damaged, NotFound)):
        files_of(store, "second")
    index_into(store, store.sources["first"], "first", repair=True)
    for name in "first", "second":
        assert files_of(store, name) == {"big": SHARED, "own": name.encode()}


def test_repair_from_another_source_relocates_the_chunks_that_it_has(store):
    DAMAGE["flipped"](store, store.pack)
    _, summary = index_into(store, store.sources["second"], "second", repair=True)
    assert summary.images_mended == 1
    index, locations = load_image(store, "first")
    assert files_of(store, "first") == {"big": SHARED, "own": b"first"}
    assert load_layer(store, index.tables.diff_ids[0]).locations == locations.tables


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("part", ["/index", "/erofs", "/locations", "layers/", "chains/"])
def test_repair_writes_documents_again(store, part, damage):
    index, _ = load_image(store, "first")
    own = (index.digest.hex(), index.tables.diff_ids[0].removeprefix("sha256:"))
    [key] = [key for key in store.under("") if part in key and key.split("/")[1] in own]
    before = store.get(key)
    DAMAGE[damage](store, key)
    index_into(store, store.sources["first"], "first", repair=True)
    if part == "chains/":
        assert replace(CHAIN.decode(store.get(key), key), repaired=0) == CHAIN.decode(before, key)
    else:
        assert store.get(key) == before


def test_repair_of_a_sound_image_reads_its_source_and_stores_no_chunk_again(store):
    packs = store.under("packs/")
    _, summary = index_into(store, store.sources["second"], "second", repair=True)
    assert (summary.layers_read, summary.images_mended, store.under("packs/")) == (1, 0, packs)


@pytest.mark.parametrize("damage", ["cut", "missing"])
def test_a_plain_run_notices_a_pack_that_is_missing_or_short(store, damage):
    DAMAGE[damage](store, store.pack)
    index_into(store, store.sources["second"], "second")
    assert files_of(store, "second") == {"big": SHARED, "own": b"second"}


def test_verify_finds_locations_that_lead_to_other_chunks_of_a_sound_pack(store):
    index, locations = load_image(store, "second")
    places = [locations[chunk_id] for chunk_id in range(len(locations))]
    store.put(key := image_key(index.digest, "locations"), LOCATIONS.encode(Locations.of(places[::-1]).tables))
    [problem] = problems(store).values()
    assert problem.key == key
    assert b"/big" in problem.affects[0].paths
    index_into(store, store.sources["second"], "second", repair=True)
    assert not problems(store)


@pytest.mark.parametrize("forged", [False, True])
def test_repair_keeps_the_image_of_a_base_only_if_it_has_the_bases_files(tmp_path, forged):
    store, base = WatchedStore(tmp_path / "store"), layer(file("base", "real"))
    source = oci_image(tmp_path / "base", base)
    forge(store, source, oci_image(tmp_path / "other", layer(file("base", "fake"))) if forged else source, "base")
    index, _ = load_image(store, "base")
    index_into(store, oci_image(tmp_path / "app", base, layer(file("top", "top"))), repair=True)
    assert files_of(store) == {"base": b"real", "top": b"top"}
    assert lookup(store, index.tables.diff_ids[0]).image == (None if forged else index.digest)
