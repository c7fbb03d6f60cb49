import pytest

from cache_tiers.errors import Damaged
from cache_tiers.fetch.spans import WINDOW
from cache_tiers.locations import Locations
from cache_tiers.packs import Location
from indexer.ingest.repack import THIN, windows_to_copy
from tests.support.indexing import WatchedStore, files_of, index_into, load_image, noise
from tests.support.layers import file, layer, oci_image


def one_chunk_windows(*lengths):
    return Locations.of([Location(b"pack", place * WINDOW, length) for place, length in enumerate(lengths)])


def test_a_few_thin_windows_are_left_alone_and_a_large_image_may_have_more():
    assert windows_to_copy(one_chunk_windows(1, 2, 3, THIN)) == []
    assert windows_to_copy(one_chunk_windows(*[1] * 8, *[THIN] * 100)) == []


def test_past_the_limit_the_thinnest_are_copied():
    assert windows_to_copy(one_chunk_windows(5, THIN, THIN - 1, 7, 1)) == [[0], [3], [4]]


def test_after_many_rebuilds_an_image_lies_in_few_packs(tmp_path):
    store = WatchedStore(tmp_path / "store")
    files = {f"{number:02}": noise(20_000, number) for number in range(40)}
    for build in range(30):
        files[f"{build:02}"] = noise(20_000, 100 + build)
        index_into(store, oci_image(tmp_path / "img", layer(*map(file, files, files.values())), compression=None))
        assert len(load_image(store)[1].packs) <= 3
    assert files_of(store) == files
    assert sum(info.size for info in store.list("packs/")) < 30 * 40 * 20_000 / 4


@pytest.fixture
def scattered(tmp_path):
    """A store in which each of five layers has a small pack of its own, and the layers."""
    store = WatchedStore(tmp_path / "store")
    layers = [layer(file(str(number), noise(1000, number))) for number in range(5)]
    for each in layers:
        index_into(store, oci_image(tmp_path / "img", each))
    return store, layers


def test_known_layers_are_gathered_once_for_all_images_built_on_them(scattered, tmp_path):
    store, layers = scattered
    index_into(store, oci_image(tmp_path / "img", *layers))
    packs = store.under("packs/")
    index_into(store, oci_image(tmp_path / "img", *layers, config={"Cmd": ["x"]}), "other")
    assert store.under("packs/") == packs
    assert len(load_image(store, "other")[1].packs) == 2
    assert files_of(store, "other") == {str(number): noise(1000, number) for number in range(5)}


def test_a_damaged_chunk_is_not_copied(scattered, tmp_path):
    store, layers = scattered
    for key in store.under("packs/"):
        store.put(key, store.get(key)[::-1])
    with pytest.raises(Damaged, match="--repair"):
        index_into(store, oci_image(tmp_path / "img", *layers))
