import os
from pathlib import Path

import pytest

from cache_tiers.errors import Damaged, Unsupported
from cache_tiers.stores.base import NoStore
from cache_tiers.stores.directory import DirectoryStore
from indexer.build.image import build_prefix
from indexer.format import chains, checkpoints, names
from indexer.format.metadata import image_key, load_index
from indexer.gc.collect import collect
from tests.support.layers import file, layer, oci_image, whiteout
from tests.support.maintenance import add_checkpoint, add_image, add_profile, age, keys, noise, problems

BASE = layer(file("base", noise(0)))
APP = names.ImageRef("app")


@pytest.fixture
def store(tmp_path):
    return DirectoryStore(tmp_path / "store")


@pytest.fixture
def add(store, tmp_path):
    return lambda name, *layers: add_image(store, oci_image(tmp_path / "img", *layers), name)


def two_passes(store, **options):
    collect(store, **options)
    age(store, 0.5)
    return collect(store, **options)


def test_the_first_pass_marks_and_the_second_leaves_nothing_of_a_removed_image(store, add):
    add_profile(store, add("app", BASE, layer(file("a", noise(1)))), "app", b"/a")
    names.remove_name(store, APP)
    before = keys(store) - keys(store, "history/") - {"settings"}
    first = collect(store, grace=0)
    assert (first.marked.objects, first.marked.images, first.deleted.objects) == (len(before), 1, 0)
    assert keys(store) > before
    assert collect(store, grace=0).deleted == first.marked
    assert keys(store) == {"gc/marks", "settings"}


def test_a_dry_run_writes_nothing_and_foretells_the_pass(store, add):
    add("app", BASE)
    names.remove_name(store, APP)
    for _ in range(2):
        before = list(store.list(""))
        foretold = collect(store, grace=0, dry_run=True)
        assert list(store.list("")) == before
        done = collect(store, grace=0)
        assert (foretold.marked, foretold.deleted) == (done.marked, done.deleted)


@pytest.mark.parametrize("how", ["replaced", "removed"])
def test_the_grace_counts_from_the_loss_of_the_last_name(store, add, how):
    old = add("app", BASE, layer(file("a", noise(1))))
    add("alias", BASE, layer(file("a", noise(1))))
    names.remove_name(store, names.ImageRef("alias"))
    age(store, 400)
    assert two_passes(store).deleted.objects == 0
    if how == "replaced":
        add("app", BASE, layer(file("a", noise(2))))
    else:
        names.remove_name(store, APP)
    for days in (0, 28):
        age(store, days)
        assert two_passes(store).unnamed_images == 1
        assert not problems(store, old)
    age(store, 2)
    assert two_passes(store).deleted.images == 1
    assert not problems(store)
    assert len(keys(store, "history/")) == (how == "replaced")


def test_a_mark_stands_for_half_a_day_however_often_gc_runs(store, add):
    for name, seed in (("first", 1), ("second", 2)):
        add(name, layer(file("a", noise(seed))))
        names.remove_name(store, names.ImageRef(name))
        age(store, 0.2)
    age(store, 29.7)
    deleted = []
    for _ in range(6):
        deleted.append(collect(store).deleted.images)
        age(store, 0.2)
    assert deleted == [0, 0, 0, 1, 1, 0]


def test_pruning_a_history_changes_no_platform(store, add):
    digest = add("app", BASE)
    for platform in ("any", "linux/s390x", "linux/arm64", "linux/arm64"):
        names.publish_name(store, APP, {platform: digest})
    collect(store, grace=0)
    assert len(keys(store, "history/")) == 2
    names.publish_name(store, APP, {"linux/amd64": digest})
    assert set(names.load_name(store, APP).platforms) == {"linux/s390x", "linux/arm64", "linux/amd64"}


def test_shadowed_files_and_hot_packs_of_a_live_image_stay(store, add):
    add("gone", BASE, layer(file("other", noise(3))))
    digest = add("app", BASE, layer(whiteout("base"), file("a", noise(1))))
    add_profile(store, digest, "app", b"/a")
    names.remove_name(store, names.ImageRef("gone"))
    assert two_passes(store, grace=0).deleted.images == 1
    assert not problems(store)
    lowest = chains.lookup(store, chains.chain_ids(load_index(store, digest).tables.diff_ids)[0])
    prefix = build_prefix(store, lowest)
    for part, data in zip(("index", "erofs", "locations"), prefix[1:], strict=True):
        store.put(image_key(prefix.digest, part), data)
    assert load_index(store, prefix.digest).find(b"/base")
    assert not problems(store, prefix.digest)


def test_an_image_that_a_live_chain_points_to_stays(store, add):
    base = add("base", BASE)
    add("app", BASE, layer(file("a", noise(1))))
    names.remove_name(store, names.ImageRef("base"))
    assert two_passes(store, grace=0).unnamed_images == 1
    assert not problems(store, base)


@pytest.mark.parametrize("removed", ["checkpoint", "image"])
def test_a_checkpoint_lives_as_long_as_its_record_and_its_image(store, add, tmp_path, removed):
    digest = add("app", layer(file("a", noise(1)), file("b", noise(2))))
    packs = keys(store, "packs/")
    record = add_checkpoint(store, digest, oci_image(tmp_path / "saved", layer(file("pages", noise(3)))), b"/b")
    assert two_passes(store, grace=0).deleted.objects == 0
    for key in keys(store, "packs/") - packs | keys(store, "checkpoints/"):
        data = store.get(key)
        store.put(key, data[:-1])
        assert list(problems(store)) == [key]
        store.put(key, data)
    if removed == "checkpoint":
        checkpoints.remove_checkpoint(store, digest, record.id)
    else:
        names.remove_name(store, APP)
    two_passes(store, grace=0)
    assert keys(store, "packs/") | keys(store, "checkpoints/") == (packs if removed == "checkpoint" else set())


def test_whatever_points_to_a_pack_goes_before_it(store, add, monkeypatch):
    add("app", BASE)
    names.remove_name(store, APP)
    collect(store, grace=0)
    deleted, delete = [], store.delete
    monkeypatch.setattr(store, "delete", lambda key: (deleted.append(key.split("/")[0]), delete(key)))
    collect(store, grace=0)
    order = ["chains", "layers", "images", "packs"]
    assert [kind for kind in deleted if kind in order] == ["chains", "layers", *["images"] * 3, "packs"]


@pytest.mark.parametrize("newer", [False, True])
def test_a_document_that_cannot_be_read_stops_the_pass(store, add, newer):
    add("dead", layer(file("dead", noise(1))))
    names.remove_name(store, names.ImageRef("dead"))
    before = keys(store)
    add_profile(store, add("app", BASE), "app", b"/base")
    collect(store, grace=0)
    everything = keys(store)
    documents = [key for key in everything - before if not key.startswith(("packs/", "blobs/")) and "erofs" not in key]
    assert len(documents) >= 9
    for key in documents:
        data = store.get(key)
        store.put(key, data.replace(b" 1\n", b" 99\n", 1) if newer else data[:-3])
        with pytest.raises(Unsupported if newer else Damaged, match="gc deleted nothing"):
            collect(store, grace=0)
        assert keys(store) == everything
        store.put(key, data)


@pytest.mark.parametrize("part", ["index", "locations"])
def test_a_named_image_that_lacks_a_document_stops_the_pass(store, add, part):
    store.delete(image_key(add("app", BASE), part))
    with pytest.raises(Damaged, match=f"app:latest names .*/{part} is not in the store"):
        collect(store, grace=0)
    names.remove_name(store, APP)
    assert two_passes(store, grace=0).deleted.packs == 1


def test_only_our_own_leftovers_go(store):
    foreign = {"README", "packs/notes.txt", "images/logo.png", "tmp/notes.txt"}
    for key in [*foreign, f"tmp/{'a' * 32}", f"gc/writers/{'b' * 32}", f"gc/collectors/{'c' * 32}"]:
        store.put(key, b"x")
    for path in Path(store.url, "tmp").iterdir():
        os.utime(path, (0, 0))
    age(store, 1)
    two_passes(store, grace=0)
    assert keys(store) | keys(store, "tmp/") == foreign | {"gc/marks"}


def test_a_mistyped_store_is_not_created(store):
    with pytest.raises(NoStore):
        collect(store)
    assert not Path(store.url).exists()
