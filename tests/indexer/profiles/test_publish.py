import pytest

from cache_tiers.packs import pack_key
from cache_tiers.stores.directory import DirectoryStore
from indexer.format.profiles import load_profile
from indexer.profiles import publish
from tests.support.layers import file, layer, oci_image
from tests.support.maintenance import add_image, add_profile, keys, noise

FILES = {f"f{number:02}": noise(number, 10_000) for number in range(43)}


@pytest.fixture
def store(tmp_path, monkeypatch):
    """Its profile takes four full hot packs, and a fifth that is not half full."""
    monkeypatch.setattr(publish, "HOT_PACK_SIZE", 100_000)
    monkeypatch.setattr(publish, "_SMALL_PACK", 25_000)
    store = DirectoryStore(tmp_path / "store")
    add_profile(store, rebuild(store, tmp_path, {}), "app", *(f"/{name}".encode() for name in reversed(FILES)))
    return store


def rebuild(store, tmp_path, changed):
    entries = (file(name, data) for name, data in (FILES | changed).items())
    return add_image(store, oci_image(tmp_path / "img", layer(*entries), compression=None), "app")


def test_rebuilds_copy_only_what_changed_and_leave_few_hot_packs(store, tmp_path):
    changed = {}
    for name in list(FILES)[5::5]:
        changed[name] = noise(name, 100)
        before = keys(store, "packs/")
        profile = load_profile(store, rebuild(store, tmp_path, changed))
        assert sum(store.stat(key).size for key in set(map(pack_key, profile.locations.packs)) - before) < 1000
        assert len(profile.locations.packs) <= 5 + 4
