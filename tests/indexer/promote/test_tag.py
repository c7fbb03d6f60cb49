import pytest

from cache_tiers.errors import NotFound
from cache_tiers.stores.directory import DirectoryStore
from casfs.api import catalog
from indexer.format import names
from indexer.format.profiles import load_profile
from indexer.gc.collect import collect
from indexer.promote.tag import tag_image
from tests.support.layers import file, layer, oci_image
from tests.support.maintenance import add_checkpoint, add_image, add_profile, age, keys, noise, problems

APP, PROD = names.ImageRef("app"), names.ImageRef("prod")


@pytest.fixture
def store(tmp_path):
    return DirectoryStore(tmp_path / "store")


@pytest.fixture
def add(store, tmp_path):
    return lambda name, seed: add_image(store, oci_image(tmp_path / "img", layer(file("a", noise(seed)))), name)


def test_a_name_is_taken_whole_and_a_digest_sets_one_platform(store, add):
    first, second = add("app", 1), add("other", 2)
    [platform] = names.current_images(store, APP)
    names.publish_name(store, PROD, {"linux/s390x": second})
    tag_image(store, APP._replace(digest=first), PROD, print)
    assert names.current_images(store, PROD) == {platform: first, "linux/s390x": second}
    tag_image(store, APP, PROD, print)
    assert names.current_images(store, PROD) == {platform: first}
    names.publish_name(store, PROD, {"linux/riscv64": second})
    assert set(names.current_images(store, PROD)) == {platform, "linux/riscv64"}


def test_the_next_build_of_the_new_name_inherits_the_profile(store, add):
    add_profile(store, add("app", 1), "app", b"/a")
    tag_image(store, APP, PROD, print)
    assert load_profile(store, add("prod", 2))


def test_a_marked_image_is_rescued_and_one_that_has_lost_a_part_is_refused(store, add):
    old, broken = add("app", 1), add("app", 2)
    add("app", 3)
    collect(store, grace=0)
    tag_image(store, APP._replace(digest=old), PROD, print)
    for key in keys(store, "packs/"):
        if noise(2) in store.get(key):
            store.delete(key)
    with pytest.raises(NotFound, match="is gone from the store"):
        tag_image(store, APP._replace(digest=broken), PROD, print)
    collect(store, grace=0)
    assert names.resolve(store, PROD) == old
    assert not problems(store)


def test_history_tells_of_an_image_whose_own_event_gc_has_removed(store, add):
    first = add("app", 1)
    age(store, 100)
    second = add("app", 2)
    collect(store)
    changes = catalog.history(store, "app", pytest.fail)
    assert [(each["digest"][7:], each["state"]) for each in changes] == [
        (second.hex(), "current"),
        (first.hex(), "stored"),
    ]
    assert changes[1]["time"] is None


def test_the_files_of_a_checkpoint_have_not_lost_a_name(store, add, tmp_path):
    old = add("app:1", 1)
    add_checkpoint(store, add("app:1", 2), oci_image(tmp_path / "saved", layer(file("pages", noise(3)))), b"/a")
    rows = catalog.list_images(store, None, pytest.fail, unnamed=True)
    assert [(row["image"], row["tag"]) for row in rows] == [("app:1", "1"), (f"app:1@blake3:{old.hex()}", None)]
