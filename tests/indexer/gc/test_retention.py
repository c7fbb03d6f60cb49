import types
from concurrent.futures import ThreadPoolExecutor

import pytest

from cache_tiers.stores.directory import DirectoryStore
from indexer.format import names
from indexer.gc.collect import collect
from indexer.gc.retention import Policy, expire, expired_tags
from tests.support.layers import file, layer, oci_image
from tests.support.maintenance import DAY, add_image, noise, problems

TAGS = {"app:prod": 0, "app:b1": 1, "app:b2": 2, "team/x:1": 3, "team/x:2": 4, "app:b3": 9, "app:b4": 10}


@pytest.fixture
def store(tmp_path, monkeypatch):
    """Each tag is written on its day, long ago."""
    store = DirectoryStore(tmp_path / "store")
    with monkeypatch.context() as patch:
        for tag, day in TAGS.items():
            patch.setattr(names, "time", types.SimpleNamespace(time=lambda day=day: day * DAY))
            add_image(store, oci_image(tmp_path / "img", layer(file("a", noise(day, 100)))), tag)
    return store


@pytest.mark.parametrize(
    ("policy", "expired"),
    [
        (Policy(last=2), "app:b1 app:b2 app:prod"),
        (Policy(within=8 * DAY), "app:b1 app:prod"),
        (Policy(last=4, within=DAY), "app:prod"),
        (Policy(match=["app:b*"]), "app:b1 app:b2 app:b3"),
        (Policy(match=["team/*"]), "team/x:1"),
        (Policy(last=2, match=["app"], keep_tags=["prod", "*4"]), "app:b1"),
        (Policy(last=2, keep_tags=["app:prod", "team/*:b1", "a*"]), "app:b1 app:b2"),
        (Policy(match=["ap"]), ""),
    ],
)
def test_a_dry_run_foretells_the_tags_that_go(store, policy, expired):
    before = list(store.list(""))
    foretold = collect(store, grace=0, policy=policy, dry_run=True)
    assert list(store.list("")) == before
    done = collect(store, grace=0, policy=policy)
    assert foretold.expired == done.expired == expired.split()
    assert foretold.marked == done.marked
    assert done.marked.images == len(done.expired)
    assert set(map(str, names.list_names(store))) == TAGS.keys() - set(done.expired)


def test_a_pattern_that_fits_no_tag_is_named(store):
    warnings = []
    policy = Policy(match=["ap", "app", "ap"], keep_tags=["prod", "prd", "app:b1", "2"])
    collect(store, policy=policy, dry_run=True, warn=warnings.append)
    named = [warning.partition(" fits no tag")[0] for warning in warnings]
    assert named == ["--match 'ap'", "--keep-tag 'prd'", "--keep-tag '2'"]


def test_the_image_of_an_expired_tag_has_its_grace(store):
    digest = names.resolve(store, names.parse_image("app:b1"))
    for dry_run in (True, False, False):
        report = collect(store, policy=Policy(), dry_run=dry_run)
        assert (report.unnamed_images, report.marked.objects) == (5, 0)
    assert not problems(store, digest)


def test_a_tag_that_has_moved_since_it_was_judged_stays(store):
    ref = names.parse_image("app:prod")
    with ThreadPoolExecutor(1) as pool:
        judged = expired_tags(store, pool, Policy())[ref]
    names.publish_name(store, ref, names.current_images(store, names.parse_image("app:b4")))
    assert not expire(store, ref, judged)
    assert ref in names.list_names(store)
