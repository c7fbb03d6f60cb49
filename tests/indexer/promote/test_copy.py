import itertools
from pathlib import Path

import pytest

from cache_tiers.errors import Damaged
from cache_tiers.stores.directory import DirectoryStore
from indexer.format import checkpoints, names
from indexer.format.profiles import load_profile
from indexer.gc.collect import collect
from indexer.ingest import packing
from indexer.promote.copy import copy_image
from tests.support.indexing import WatchedStore, files_of, index_into
from tests.support.layers import file, layer, oci_image, whiteout
from tests.support.maintenance import Interrupted, add_checkpoint, add_image, add_profile, keys, noise, problems

BASE = layer(*(file(f"lib/{number}", noise(number)) for number in range(10)), file("hidden", noise(10)))
APP = names.ImageRef("app")


def build(tmp_path, seed):
    return oci_image(tmp_path / "img", BASE, layer(whiteout("hidden"), file("main", noise(seed, 1000))))


def copy(source, target, ref=APP, new=APP, **options):
    return copy_image(source, ref, target, new, pytest.fail, **{"with_checkpoints": False, **options})


@pytest.fixture
def source(tmp_path):
    store = WatchedStore(tmp_path / "source")
    add_profile(store, add_image(store, build(tmp_path, "first"), "app"), "app", b"/main", b"/lib/7", b"/lib/2")
    return store


@pytest.fixture
def target(tmp_path):
    return WatchedStore(tmp_path / "target")


def test_a_copy_is_whole_and_the_next_build_moves_only_what_changed(source, target, tmp_path):
    assert copy(source, target).bytes_read == 11 * 20_000 + 1000
    assert copy(source, target)[1:] == (0, 0, 0)
    assert len(keys(target, "history/")) == 1
    digest = add_image(source, build(tmp_path, "second"), "app")
    second = copy(source, target)
    assert second.bytes_read == 1000
    assert second.bytes_added < 10_000
    assert not problems(target)
    assert files_of(target) == files_of(source)
    assert load_profile(target, digest).reads == load_profile(source, digest).reads


def test_chunks_are_found_in_other_layers_under_other_names_both_ways(source, target, tmp_path):
    moved = [file(f"opt/{number}", noise(number)) for number in range(10)]
    add_image(target, oci_image(tmp_path / "other", layer(*moved)), "other")
    assert copy(source, target).bytes_read == 20_000 + 1000
    copy(source, third := DirectoryStore(tmp_path / "third"))
    assert index_into(third, oci_image(tmp_path / "other", layer(*moved)), "other")[1].bytes_new == 0


def test_a_profile_is_added_to_the_one_that_the_target_has(source, target):
    [digest] = copy(source, target).platforms.values()
    add_profile(target, digest, "app", b"/lib/0")
    add_profile(source, digest, "app", b"/lib/1")
    copy(source, target)
    assert [read.path for read in load_profile(target, digest).reads][3:] == [b"/lib/0", b"/lib/1"]
    assert not problems(target)


def test_checkpoints_come_only_when_asked_for(source, target, tmp_path):
    digest = names.resolve(source, APP)
    record = add_checkpoint(source, digest, oci_image(tmp_path / "saved", layer(file("pages", noise(20)))), b"/lib/3")
    as_volume = checkpoints.profile_key(digest, "0" * 12)
    source.put(as_volume, source.get(checkpoints.profile_key(digest, record.id)))
    copy(source, target)
    assert not keys(target, "checkpoints/")
    assert [copy(source, target, with_checkpoints=True).checkpoints for _ in range(2)] == [1, 0]
    assert checkpoints.checkpoints_of(target, digest) == [record]
    assert keys(target, "checkpoints/") == keys(source, "checkpoints/")
    for _ in range(2):
        assert collect(target, grace=0).deleted.objects == 0
    assert not problems(target)


def test_a_damaged_chunk_stops_the_copy_before_any_name(source, target):
    for key in keys(source, "packs/"):
        Path(source.url, key).write_bytes(source.get(key).replace(noise(4)[:8], b"12345678"))
    with pytest.raises(Damaged, match=r"cannot copy packs/.*casfs verify"):
        copy(source, target)
    assert not keys(target, "names/") | keys(target, "images/")


def test_a_copy_that_dies_at_any_write_is_finished_by_the_next_without_moving_a_pack_twice(tmp_path, monkeypatch):
    monkeypatch.setattr(packing, "PACK_SIZE", 70_000)
    source = DirectoryStore(tmp_path / "small-packs")
    add_profile(source, add_image(source, build(tmp_path, "first"), "app"), "app", b"/lib/7", b"/main")
    moved = set()
    for step in itertools.count():
        target, writes = WatchedStore(tmp_path / str(step)), itertools.count(step, -1)
        target.before_put = lambda key, writes=writes: 1 / (next(writes) > 0)
        try:
            copy(source, target)
            break
        except ZeroDivisionError:
            target = DirectoryStore(target.url)
        moved.add(copy(source, target).bytes_read)
        assert not problems(target)
        assert files_of(target) == files_of(source)
    assert step > 15
    assert min(moved) == 0 < len(moved) - 2


@pytest.mark.slow
def test_two_passes_of_gc_at_any_point_of_a_copy_onto_a_dead_one(source, tmp_path):
    for step in itertools.count(0, 2):
        copy(source, store := DirectoryStore(tmp_path / str(step)))
        names.remove_name(store, APP)
        stopped = Interrupted(store.url, step, lambda store=store: [collect(store, grace=0) for _ in range(2)])
        copy(source, stopped)
        if not stopped.happened:
            break
        assert names.list_names(store) == [APP]
        assert not problems(store)
    assert step > 20
