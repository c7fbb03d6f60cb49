import itertools
import shutil
import threading
import types
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from cache_tiers.errors import Denied
from indexer.format import names
from indexer.format.metadata import image_key
from indexer.format.profile_reads import Read, chunk_ids_of
from indexer.format.profiles import PROFILE, load_profile
from indexer.gc import marks
from indexer.gc.collect import collect
from indexer.profiles.publish import profile_of
from tests.support.indexing import WatchedStore, files_of, load_image
from tests.support.layers import file, layer, oci_image
from tests.support.maintenance import Interrupted, add_checkpoint, add_image, add_profile, age, keys, noise, problems

FILES = {f"f{number}": noise(number, 5000) for number in range(12)}
KEPT = {name: FILES[name] for name in ("f1", "f2", "f7", "f11")}
APP = names.ImageRef("app")


def source_of(layout, files):
    return oci_image(layout, layer(*(file(name, data) for name, data in files.items())))


def size(store, prefix=""):
    return sum(info.size for info in store.list(prefix))


@pytest.fixture
def sparse(tmp_path):
    """A store whose only image uses a third of its pack."""
    store = WatchedStore(tmp_path / "store")
    add_image(store, source_of(tmp_path / "old", FILES), "app")
    add_image(store, source_of(tmp_path / "new", KEPT), "app")
    return store


def copies(store, stride=1):
    for step in itertools.count(0, stride):
        yield step, WatchedStore(shutil.copytree(store.url, f"{store.url}-{step}"))


def test_every_kind_of_document_follows_its_chunks(sparse, tmp_path):
    digest = names.resolve(sparse, APP)
    saved = source_of(tmp_path / "saved", {"pages": FILES["f2"]})
    add_checkpoint(sparse, digest, saved, b"/f7", b"/f1")
    add_profile(sparse, digest, "app", b"/f11", b"/f2")
    foretold, first = collect(sparse, grace=0, dry_run=True), collect(sparse, grace=0)
    assert (first.repacked.bytes, first.written.bytes) == (13 + 60_000, 13 + 20_000)
    assert (foretold.repacked, foretold.written, foretold.kept) == (first.repacked, first.written, first.kept)
    second = collect(sparse, grace=0)
    assert (second.deleted, second.repacked.packs) == (first.marked, 0)
    assert size(sparse, "packs/") < 46_000
    assert not problems(sparse)
    assert files_of(sparse) == KEPT


def test_a_hot_pack_is_repacked_by_itself_and_keeps_its_order(tmp_path):
    store = WatchedStore(tmp_path / "store")
    paths = [f"/{name}".encode() for name in reversed(FILES)]
    add_profile(store, add_image(store, source_of(tmp_path / "old", FILES), "app"), "app", *paths)
    digest = add_image(store, source_of(tmp_path / "new", dict(list(FILES.items())[2:])), "app")
    assert collect(store, grace=0).written.packs == 2
    digest = add_image(store, source_of(tmp_path / "new", dict(list(FILES.items())[4:])), "app")
    collect(store, grace=0)
    collect(store, grace=0)
    places = list(load_profile(store, digest).places().values())
    assert [at.offset for at in places] == list(range(13, 13 + 8 * 5000, 5000))
    assert not problems(store)


def test_repacking_does_not_lengthen_a_grace(sparse, tmp_path):
    age(sparse, 100)
    add_image(sparse, source_of(tmp_path / "last", {"other": noise(99)}), "app")
    age(sparse, 29)
    assert collect(sparse).repacked.packs == 1
    age(sparse, 2)
    collect(sparse)
    age(sparse, 1)
    collect(sparse)
    assert size(sparse, "packs/") == 13 + 20_000
    assert len(keys(sparse, "layers/")) == 1


def test_a_damaged_pack_is_left_for_verify_to_find(sparse):
    [key] = keys(sparse, "packs/")
    Path(sparse.url, key).write_bytes(sparse.get(key).replace(KEPT["f7"][:8], b"12345678"))
    warnings = []
    assert collect(sparse, grace=0, warn=warnings.append).repacked.packs == 0
    assert key in warnings[0]
    assert list(problems(sparse)) == [key]


def test_a_gc_that_may_not_write_packs_does_the_rest(sparse):
    def deny(key):
        if key.startswith("packs/"):
            raise Denied("no")

    sparse.before_put, warnings = deny, []
    collect(sparse, grace=0, warn=warnings.append)
    assert collect(sparse, grace=0).deleted.images == 1
    assert "nothing was repacked" in warnings[0]


def test_a_compaction_that_dies_at_any_write_is_finished_by_the_next(sparse):
    for step, store in copies(sparse):
        writes = itertools.count(step, -1)
        store.before_put = lambda key, writes=writes: 1 / (next(writes) > 0)
        try:
            collect(store, grace=0)
            break
        except ZeroDivisionError:
            store.before_put = lambda key: None
        for _ in range(2):
            assert not problems(store)
            collect(store, grace=0)
        assert not problems(store)
        assert size(store, "packs/") == 13 + 20_000
    assert step > 5


@pytest.mark.slow
@pytest.mark.parametrize("writer", ["an indexer that needs unused chunks", "a recording"])
def test_a_writer_at_any_point_of_a_compaction_loses_nothing(sparse, tmp_path, writer, monkeypatch):
    digest = names.resolve(sparse, APP)
    # As for weights, this profile points into the image's own pack, so the compaction rewrites it too.
    index, locations = load_image(sparse)
    reads = [Read(b"/f1", 0, 5000)]
    profile = profile_of(index, [], reads, {chunk_id: locations[chunk_id] for chunk_id in chunk_ids_of(index, reads)})
    sparse.put(image_key(digest, "profile"), PROFILE.encode(profile))
    source = source_of(tmp_path / "back", {"moved": FILES["f3"], **KEPT})
    idle, resume, runs = threading.Event(), threading.Event(), []
    monkeypatch.setattr(marks, "time", types.SimpleNamespace(sleep=lambda _: (idle.set(), resume.wait())))

    def write_as_far_as_it_goes():
        work = (
            (add_profile, store, digest, "app", b"/f7") if writer == "a recording" else (add_image, store, source, "b")
        )
        runs.append(pool.submit(*work))
        runs[-1].add_done_callback(lambda _: idle.set())
        idle.wait()

    for step, store in copies(sparse, 1 if writer == "a recording" else 3):
        idle.clear()
        resume.clear()
        stopped = Interrupted(store.url, step, write_as_far_as_it_goes)
        with ThreadPoolExecutor(1) as pool:
            try:
                collect(stopped, grace=0)
            finally:
                resume.set()
        if not stopped.happened:
            break
        runs[-1].result()
        collect(store, grace=0)
        assert not problems(store)
        assert len(load_profile(store, digest).reads) == 1 + (writer == "a recording")
    assert step > 30


@pytest.mark.slow
def test_a_compaction_and_a_deleting_pass_at_any_point_of_an_indexer(sparse, tmp_path):
    source = source_of(tmp_path / "back", {"moved": FILES["f3"], **KEPT})
    for step, store in copies(sparse):
        stopped = Interrupted(store.url, step, lambda store=store: [collect(store, grace=0) for _ in range(2)])
        add_image(stopped, source, "app")
        if not stopped.happened:
            break
        collect(store, grace=0)
        assert not problems(store)
    assert step > 15
