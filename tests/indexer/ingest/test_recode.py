import itertools
import re
import shutil
from pathlib import Path

import pytest

from cache_tiers.errors import Damaged, Unavailable
from cache_tiers.packs import pack_key
from indexer.format import names
from indexer.format.metadata import image_key
from indexer.format.profile_reads import Read, chunk_ids_of
from indexer.format.profiles import PROFILE
from indexer.gc.collect import collect
from indexer.ingest import encoding, packing
from indexer.ingest.recode import recode_images
from indexer.profiles.publish import profile_of
from tests.support.indexing import WatchedStore, files_of, load_image, noise
from tests.support.layers import file, layer, oci_image
from tests.support.maintenance import Interrupted, add_checkpoint, add_image, keys, problems
from tests.support.node import casfs
from tests.support.weights import weights

MODEL = {"config": b"{}" * 500, "a": weights(60_001), "quantized": noise(40_000), "b": weights(60_000, "fp32", 1)}
APP = names.ImageRef("app")


def source_of(layout, files):
    return oci_image(layout, layer(*(file(name, data) for name, data in files.items())))


@pytest.fixture
def without_planes(monkeypatch):
    """Make indexing, but not recoding, store chunks as a release without byte planes did."""
    monkeypatch.setattr(encoding, "as_planes", lambda data: None)


@pytest.fixture
def store(tmp_path, without_planes):
    store = WatchedStore(tmp_path / "store")
    add_image(store, source_of(tmp_path / "model", MODEL), "app")
    return store


def recode(store, warn=pytest.fail):
    return recode_images(store, [names.resolve(store, APP)], warn)


def collect_twice(store):
    return [collect(store, grace=0) for _ in range(2)]


def is_recoded(store, old_packs):
    """Whether the model is whole, and gc has freed its old packs with no need to repack."""
    repacked = collect_twice(store)[0].repacked.packs
    return files_of(store) == MODEL and not (repacked or problems(store) or old_packs & keys(store, "packs/"))


def test_every_document_follows_and_gc_frees_the_old_packs(store, tmp_path):
    index, old = load_image(store)
    # A profile that points into the image's own packs, as that of a large file does.
    reads = [Read(b"/a", 0, 60_001)]
    profile = profile_of(index, [], reads, {chunk_id: old[chunk_id] for chunk_id in chunk_ids_of(index, reads)})
    store.put(image_key(index.digest, "profile"), PROFILE.encode(profile))
    add_checkpoint(store, index.digest, source_of(tmp_path / "saved", {"pages": weights(50_000, seed=2)}))
    store.put(image_key(index.digest, "profile"), PROFILE.encode(profile))
    add_image(store, source_of(tmp_path / "tuned", {"a": MODEL["a"]}), "tuned")
    old_packs = keys(store, "packs/")

    result = recode(store)
    plain, before, after = result.images[index.digest]
    assert (plain, before, after) == (161_001, sum(old.length), sum(load_image(store)[1].length))
    assert after < 0.68 * 60_001 + 40_000 + 0.84 * 60_000 + 100 < before
    [saved] = result.checkpoints[index.digest]
    assert saved.after < 0.68 * saved.plain < saved.before
    assert (result.other_images, result.bytes_added) == (1, after + saved.after + 2 * 13)
    assert is_recoded(store, old_packs)
    assert files_of(store, "tuned") == {"a": MODEL["a"]}

    store.requests.clear()
    assert recode(store).images == {index.digest: (plain, after, after)}
    assert all(key.startswith("gc/writers/") for key in store.asked("put"))


def test_packs_without_weights_stay_and_the_order_is_kept(tmp_path, without_planes, monkeypatch):
    monkeypatch.setattr(packing, "PACK_SIZE", 100_000)
    files = {"0-noise": noise(99_000)} | {f"{number}": weights(40_000, seed=number) for number in range(1, 10)}
    add_image(store := WatchedStore(tmp_path / "store"), source_of(tmp_path / "model", files), "app")
    old = load_image(store)[1]
    recode(store)
    new = load_image(store)[1]
    assert set(new.packs) & set(old.packs) == {old[0].pack}
    assert (list(new.order), files_of(store)) == (list(old.order), files)


def test_damage_in_the_image_changes_nothing(store):
    path = Path(store.url, pack_key(load_image(store)[1].packs[0]))
    data = path.read_bytes()
    path.unlink()
    path.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
    before = {key: store.get(key) for key in keys(store)}
    with pytest.raises(Damaged, match=f"cannot recode .*{path.name} .*, and no image has changed"):
        recode(store)
    assert {key: store.get(key) for key in keys(store)} == before


def test_another_images_damaged_document_is_left_with_a_warning(store):
    store.put(key := image_key(bytes(32), "locations"), b"damaged")
    assert recode(store, (warnings := []).append).bytes_added
    assert [key in warning for warning in warnings] == [True]


def copies(store):
    for step in itertools.count():
        yield step, WatchedStore(shutil.copytree(store.url, f"{store.url}-{step}"))


def test_a_second_run_finishes_one_that_stopped_at_any_write(store):
    old_packs = keys(store, "packs/")
    for step, copy in copies(store):
        writes = itertools.count()

        def fail(key, step=step, writes=writes):
            if not key.startswith("gc/") and next(writes) >= step:
                raise Unavailable("the store is down")

        copy.before_put = fail
        try:
            recode(copy)
            break
        except Unavailable:
            copy.before_put = lambda key: None
        assert files_of(copy) == MODEL
        recode(copy)
        assert is_recoded(copy, old_packs)
    assert step == 3


@pytest.mark.slow
def test_gc_may_repack_and_delete_at_any_point(store, tmp_path):
    # With most of its pack unused, gc wants to repack the model.
    add_image(sparse := WatchedStore(tmp_path / "s"), source_of(tmp_path / "big", MODEL | {"z": noise(200_000)}), "app")
    add_image(sparse, source_of(tmp_path / "model", MODEL), "app")
    old_packs = keys(sparse, "packs/")
    for step, copy in copies(sparse):
        recode(stopped := Interrupted(copy.url, step, lambda copy=copy: collect_twice(copy)))
        if not stopped.happened:
            break
        assert is_recoded(copy, old_packs)
        assert load_image(copy)[1].tables.planes
    assert step > 15


def test_the_command_says_what_changed(store):
    assert "no image" in casfs("recode", "app", "typo", "--store", store.url, check=False).stderr
    assert not load_image(store)[1].tables.planes
    changed, written = casfs("recode", "app", "--store", store.url).stdout.splitlines()
    assert re.fullmatch(r"app:latest \S+: 161 KB was stored as 14\S+ KB \(91%\), and is now 13\S+ KB \(81%\)", changed)
    assert written.startswith("wrote 13")
    assert casfs("recode", "app", "--store", store.url).stdout.endswith(" KB, with nothing to recode\n")
