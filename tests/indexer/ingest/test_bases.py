import contextlib
import itertools
import shutil

import pytest

from cache_tiers.errors import Damaged, NotFound
from cache_tiers.stores.directory import DirectoryStore
from indexer.format import names
from indexer.format.metadata import bases_of, image_key, load_index, stored_images
from indexer.gc.collect import collect
from indexer.ingest import bases
from indexer.promote.copy import copy_image
from indexer.promote.tag import tag_image
from tests.support.indexing import files_of
from tests.support.layers import file, layer, oci_image
from tests.support.maintenance import Interrupted, add_image, keys, problems


def library(version):
    return layer(*(file(f"lib/{number}", f"{version} {number}") for number in range(300)))


LIBRARY = library(1)


@pytest.fixture(autouse=True)
def _small_images_too(monkeypatch):
    monkeypatch.setattr(bases, "LEAST", 0)


@pytest.fixture
def store(tmp_path):
    return DirectoryStore(tmp_path / "store")


@pytest.fixture
def build(store, tmp_path):
    def build(number, lower=LIBRARY, into=store, **options):
        source = oci_image(tmp_path / "img", lower, layer(file("main", str(number))))
        return add_image(into, source, f"app:{number}", **options)

    return build


def base_of(store, image):
    return set(bases_of(store, image).values())


def test_builds_share_one_base_until_much_has_changed(store, build):
    images = [build(0), build(1), build(2), build(3, library(2)), build(4, library(2))]
    assert [base_of(store, image) for image in images] == [set(), {images[0]}, {images[0]}, set(), {images[3]}]
    assert files_of(store, "app:2")["main"] == b"2"
    assert not problems(store)


def test_a_base_outlives_its_image_for_as_long_as_it_is_needed(store, build):
    first, second = build(0), build(1)
    for tag, left in ("0", {"index", "erofs"}), ("1", set()):
        names.remove_name(store, names.ImageRef("app", tag))
        for _ in range(2):
            collect(store, grace=0)
        assert keys(store, f"images/{first.hex()}/") == {image_key(first, part) for part in left}
        assert list(stored_images(store)) == ([second] if left else [])
        assert not problems(store)


def test_a_base_that_is_indexed_again_stays_whole(store, build):
    first, _ = build(0), build(1)
    store.delete(image_key(first, "locations"))
    assert base_of(store, build(0)) == set()
    assert not problems(store)


def test_a_damaged_base_is_found_and_a_repair_does_without_it(store, build):
    first, second = build(0), build(1)
    store.put(image_key(first, "index"), store.get(image_key(first, "index"))[:-9])
    with pytest.raises(Damaged, match=first.hex()):
        load_index(store, second)
    assert base_of(store, build(2)) == base_of(store, build(1, repair=True)) == set()
    assert list(problems(store)) == [image_key(first, "index")]


def test_a_copy_needs_no_base_from_its_source(store, build, tmp_path):
    images, target, prod = [build(0), build(1), build(2)], DirectoryStore(tmp_path / "target"), names.ImageRef("prod")
    for tag in "12":
        copy_image(store, names.ImageRef("app", tag), target, prod, pytest.fail, with_checkpoints=False)
    assert [base_of(target, image) for image in images[1:]] == [set(), {images[1]}]
    assert not problems(target)


@pytest.mark.slow
@pytest.mark.parametrize("writer", ["indexer", "tag"])
def test_a_base_that_gc_takes_at_any_point_is_not_relied_on(store, build, writer):
    build(0)
    second = build(1)
    names.remove_name(store, names.ImageRef("app", "0"))
    for step in itertools.count(0, 2):
        copy = DirectoryStore(shutil.copytree(store.url, f"{store.url}-{step}"))

        def drop_all(copy=copy):
            names.remove_name(copy, names.ImageRef("app", "1"))
            for _ in range(2):
                collect(copy, grace=0)

        stopped = Interrupted(copy.url, step, drop_all)
        if writer == "indexer":
            build(2, into=stopped)
        else:
            with contextlib.suppress(NotFound):
                tag_image(stopped, names.ImageRef("app", digest=second), names.ImageRef("prod"), print)
        if not stopped.happened:
            break
        assert not problems(copy)
    assert step > 15
