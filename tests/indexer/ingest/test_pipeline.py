import hashlib
import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from cache_tiers.errors import Damaged, Error
from cache_tiers.packs import PACK_SIZE, pack_key
from indexer.format import limits
from indexer.gc import marks
from indexer.ingest import dedup, packing
from indexer.ingest.pipeline import store_image
from indexer.sources.opener import SourceOptions, open_source
from tests.support.indexing import MIB, WatchedStore, files_of, index_into, load_image, noise, read_files
from tests.support.layers import file, layer, oci_image, whiteout, write_blob, write_manifest, write_tag

FILES = {"a": b"text " * 1000, "b/big": noise(3 * MIB), "b/copy": b"text " * 1000, "c": b"1"}


def layer_of(files):
    return layer(*(file(name, data) for name, data in files.items()))


@pytest.fixture
def store(tmp_path):
    return WatchedStore(tmp_path / "store")


@pytest.fixture
def image(tmp_path):
    return lambda *layers, **options: oci_image(tmp_path / "img", *layers, **options)


@pytest.fixture
def small_batches(monkeypatch):
    monkeypatch.setattr(dedup, "BATCH_BYTES", MIB)


def test_files_come_back_and_repeats_are_stored_once(store, image):
    _, summary = index_into(store, image(layer_of(FILES), layer(whiteout("c"), file("d", FILES["b/big"]))))
    assert files_of(store) == {"a": FILES["a"], "b/big": FILES["b/big"], "b/copy": FILES["a"], "d": FILES["b/big"]}
    assert summary.bytes_new == 3 * MIB + 5001
    stored = sum(info.size for info in store.list("") if not info.key.startswith(("names/", "history/", "settings")))
    assert summary.bytes_added == stored < 3 * MIB + 20_000


@pytest.mark.parametrize("layers", [[], [b""], [layer(file("empty"))]], ids=["no layers", "no bytes", "no chunks"])
def test_an_image_without_chunks_needs_no_pack(store, image, layers):
    assert index_into(store, image(*layers))[0] == index_into(store, image(*layers))[0]
    assert (files_of(store), store.under("packs/")) == ({}, [])


def test_the_digest_depends_on_neither_the_store_nor_the_compression(store, image, tmp_path):
    index_into(store, image(layer(file("other", FILES["b/big"][MIB:]))), "other")
    digest, summary = index_into(store, image(layer_of(FILES)))
    assert summary.bytes_shared > MIB
    assert index_into(WatchedStore(tmp_path / "empty"), image(layer_of(FILES), compression="zstd"))[0] == digest


def test_packs_are_bounded_and_in_the_layers_order(store, image, monkeypatch, small_batches):
    monkeypatch.setattr(packing, "PACK_SIZE", PACK_SIZE // 8)
    files = {f"{number:03}": noise(100_000, number) for number in range(120)}
    index_into(store, image(layer_of(files), compression=None))
    _, locations = load_image(store)
    assert list(locations.order) == list(range(120))
    assert [info.size <= PACK_SIZE // 8 for info in store.list("packs/")] == [True] * 3
    assert files_of(store) == files


def test_a_known_image_reads_no_layer_and_writes_only_its_name(store, image, tmp_path):
    top = layer(file("d", "top"))
    source = image(layer_of(FILES), top, compression=None)
    digest, _ = index_into(store, source)
    (tmp_path / "img/blobs/sha256" / hashlib.sha256(top).hexdigest()).write_bytes(bytes(len(top)))
    store.requests.clear()
    again, summary = index_into(store, source, "second")
    assert (again, summary.bytes_read, summary.bytes_added, summary.layers_skipped) == (digest, 0, 0, 2)
    assert {key.split("/")[0] for key in store.asked("put")} == {"gc", "history", "names"}
    index_into(store, source, "second")
    assert len(store.under("history/second/")) == 1


def test_known_layers_with_another_config_make_another_image(store, image):
    first, _ = index_into(store, image(layer_of(FILES)))
    second, summary = index_into(store, image(layer_of(FILES), config={"Cmd": ["x"]}))
    assert (first != second, summary.bytes_read) == (True, 0)
    assert json.loads(load_image(store)[0].tables.config)["config"] == {"Cmd": ["x"]}
    assert files_of(store) == FILES


def test_a_layer_listed_twice_is_read_once_and_applied_twice(store, image):
    twice = layer(file("a", "first"))
    _, summary = index_into(store, image(twice, layer(file("a", "second")), twice))
    assert (summary.layers_read, files_of(store)) == (2, {"a": b"first"})


def test_the_limit_on_entries_counts_all_layers_and_stops_before_the_next(store, image, monkeypatch):
    monkeypatch.setattr(limits, "ENTRIES", limits.Limit(4, "entries"))
    same = layer(file("a"), file("b"))
    index_into(store, image(same, same))
    with pytest.raises(Error, match=r"up to layer 3 .* past the limit of 4 entries"):
        index_into(store, image(same, same, same, b"never read"))


@pytest.mark.parametrize("architecture", ["x\x9b2J", "x" * 300, "a/b/c"])
def test_a_platform_that_cannot_be_part_of_a_key_is_refused_at_once(store, image, architecture):
    with pytest.raises(Error, match="name a Linux container image"):
        index_into(store, image(layer(file("a")), architecture=architecture))
    assert store.requests == []


def test_a_known_diff_id_is_not_believed_of_another_blob(store, image, tmp_path):
    layout = tmp_path / "img"
    index_into(store, image(layer_of(FILES)))
    honest = write_manifest(layout, layer_of(FILES))
    manifest = json.loads(layout.joinpath("blobs", *honest["digest"].split(":")).read_text())
    manifest["layers"] = [write_blob(layout, "application/vnd.oci.image.layer.v1.tar", layer(file("a", "other")))]
    with pytest.raises(Damaged, match="does not match its digest"):
        index_into(store, write_tag(layout, "wrong", write_blob(layout, honest["mediaType"], manifest)), "wrong")
    assert (len(store.under("blobs/")), len(store.under("names/"))) == (1, 1)


@pytest.mark.parametrize("name", ["app", "another"])
def test_a_rebuilt_layer_stores_only_its_difference(store, image, small_batches, name):
    files = {f"{number:03}": noise(50_000, number) for number in range(240)}
    index_into(store, image(layer_of(files), compression=None))
    files = {"0 first": noise(500_000, 1000), **files, "120": b"changed"}
    _, summary = index_into(store, image(layer_of(files), compression=None), name)
    assert summary.bytes_new == 500_007
    assert files_of(store, name) == files


@pytest.mark.parametrize("removed", [0, 200_000], ids=["inserted", "overwritten"])
def test_a_small_change_to_a_large_file_in_a_folder_adds_little(store, tmp_path, small_batches, removed):
    (folder := tmp_path / "model").mkdir()
    data = noise(20 * MIB)
    (folder / "weights").write_bytes(data)
    index_into(store, f"path:{folder}", "v1")
    (folder / "weights").write_bytes(data := data[: 7 * MIB] + noise(200_000, 1) + data[7 * MIB + removed :])
    _, summary = index_into(store, f"path:{folder}", "v2")
    assert summary.bytes_added < 1.5 * MIB
    assert files_of(store, "v2") == {"weights": data}


def test_chunks_are_still_found_when_the_newest_image_that_had_them_is_gone(store, image):
    index_into(store, image(layer_of(FILES)), "first")
    gone, _ = index_into(store, image(layer_of({**FILES, "c": b"2"})), "second")
    for key in store.under(f"images/{gone.hex()}/"):
        store.delete(key)
    assert index_into(store, image(layer_of({**FILES, "c": b"3"})), "third")[1].bytes_new == 1


def test_requests_do_not_grow_with_the_store(store, image, tmp_path):
    crowded = WatchedStore(tmp_path / "crowded")
    for number in range(10):
        index_into(crowded, image(layer(file("f", noise(1000, number)))), f"other{number}")
    for each in store, crowded:
        index_into(each, image(layer_of(FILES)))
        each.requests.clear()
        index_into(each, image(layer_of({**FILES, "c": b"2"})))
    assert len(crowded.requests) <= len(store.requests) + 4  # Whether a hook is asked for depends on timing.
    assert all(prefix.startswith(("history/app/", "names/app/", "gc/")) for prefix in crowded.asked("list"))


def test_the_write_order_is_packs_then_index_then_name(store, image):
    digest, _ = index_into(store, image(layer_of(FILES)))
    kinds = [key.replace(f"images/{digest.hex()}/", "").split("/")[0] for key in store.asked("put")]
    for earlier, later in [("packs", "layers"), ("packs", "locations"), ("layers", "blobs"), ("index", "chains")]:
        assert kinds.index(earlier) < kinds.index(later)
    assert max(map(kinds.index, ["erofs", "locations", "layers"])) < kinds.index("index") < kinds.index("history")


@pytest.mark.parametrize("failing", ["packs/", "layers/", "/locations", "/erofs", "/index", "blobs/", "chains/"])
def test_a_failed_write_changes_no_name_and_the_next_run_succeeds(store, image, failing):
    def fail(key):
        if failing in key:
            raise Error("no space left")

    index_into(store, image(layer(file("a", "old"))))
    store.before_put = fail
    with pytest.raises(Error, match="no space left"):
        index_into(store, image(layer_of(FILES)))
    assert files_of(store) == {"a": b"old"}
    store.before_put = lambda key: None
    index_into(store, image(layer_of(FILES)))
    assert files_of(store) == FILES


def test_indexers_can_write_one_store_at_once(store, image):
    sources = {f"app{n}": image(layer_of(FILES), layer(file("own", f"app{n}")), tag=f"t{n}") for n in range(6)}
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda name: index_into(store, sources[name], name), sources))
    for name in sources:
        assert files_of(store, name) == {**FILES, "own": name.encode()}


def test_a_marked_pack_is_neither_reused_nor_written_again_under_its_name(store, image):
    index_into(store, image(layer_of(FILES)))
    [marked] = store.under("packs/")
    store.put(marks.MARKS_KEY, marks.MARKS.encode(marks.Marks(1, {marked: 1})))
    index_into(store, image(layer_of(FILES)))
    store.delete(marked)
    assert files_of(store) == FILES


def test_a_pack_that_vanishes_during_the_run_changes_no_name(store, image):
    index_into(store, image(layer_of(FILES)), "base")
    [shared] = store.under("packs/")
    store.before_put = lambda key: key.startswith("packs/") and store.delete(shared)
    with pytest.raises(Error, match=f"{shared} has just vanished"):
        index_into(store, image(layer_of(FILES), layer(file("d", "top"))))
    assert len(store.under("names/")) == 1


def test_an_image_can_be_stored_without_a_name(store, image):
    with open_source(image(layer_of(FILES)), SourceOptions()) as source:
        stored = store_image(store, source.images[0], warn=print)
    assert read_files(store, stored.index, stored.locations) == FILES
    assert store.under("packs/") == [pack_key(pack) for pack in stored.locations.packs]
    assert store.under("names/") == []
