import types

import pytest

from cache_tiers.errors import Damaged, Denied, Error
from cache_tiers.stores.directory import DirectoryStore
from indexer.format import names
from indexer.format.metadata import image_key
from indexer.gc.collect import collect
from indexer.gc.retention import Policy
from indexer.promote.copy import copy_image
from indexer.promote.tag import tag_image
from tests.support.layers import file, layer, oci_image
from tests.support.maintenance import DAY, add_image, keys, noise, problems

ALL = ["*"]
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
        (Policy(match=ALL, last=2), "app:b1 app:b2 app:prod"),
        (Policy(match=ALL, within=8 * DAY), "app:b1 app:prod"),
        (Policy(match=ALL, last=4, within=DAY), "app:prod"),
        (Policy(match=["app:b*"]), "app:b1 app:b2 app:b3"),
        (Policy(match=["team/*"]), "team/x:1"),
        (Policy(last=2, match=["app"], keep_tags=["prod", "*4"]), "app:b1"),
        (Policy(match=ALL, last=2, keep_tags=["app:prod", "team/*:1"]), "app:b1 app:b2"),
        (Policy(match=["ap"]), ""),
        (Policy(match=["app:b*"], keep_tags=["prod"]), "app:b1 app:b2 app:b3"),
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


@pytest.mark.parametrize("dry_run", [True, False])
@pytest.mark.parametrize("pattern", ["prd", "Prod", "prod,b1", "app", "ap:prod", "2", ""])
def test_a_keep_tag_that_fits_nothing_stops_gc_before_it_removes_a_tag(store, pattern, dry_run):
    before = keys(store)
    with pytest.raises(Error, match=f"--keep-tag {pattern!r} fits no tag .* removed nothing"):
        collect(store, policy=Policy(match=["app"], keep_tags=["b1", pattern]), dry_run=dry_run)
    assert keys(store) == before


def test_a_pattern_that_fits_nothing_only_warns_while_no_tag_is_at_stake(store):
    warnings = []
    collect(store, policy=Policy(match=["ap", "app", "ap"], last=9, keep_tags=["stable"]), warn=warnings.append)
    assert [warning.partition(" fits no tag")[0] for warning in warnings] == ["--match 'ap'", "--keep-tag 'stable'"]


@pytest.mark.parametrize("how", ["index", "tag", "tag a digest", "copy"])
def test_a_tag_that_is_set_again_to_the_same_image_is_the_newest(store, tmp_path, how):
    ref, history = names.parse_image("app:b1"), keys(store, "history/")
    if how == "index":
        add_image(store, oci_image(tmp_path / "img", layer(file("a", noise(1, 100)))), "app:b1")
    elif how == "copy":
        copy_image(store, ref, other := DirectoryStore(tmp_path / "other"), ref, print, with_checkpoints=False)
        copy_image(other, ref, store, ref, print, with_checkpoints=False)
    else:
        tag_image(store, ref if how == "tag" else ref._replace(digest=names.resolve(store, ref)), ref, print)
    assert keys(store, "history/") == history
    assert collect(store, policy=Policy(match=["app"])).expired == ["app:b2", "app:b3", "app:b4", "app:prod"]


@pytest.mark.parametrize("harm", ["lost", "damaged", "ahead of its head"])
def test_setting_a_tag_again_mends_its_history(store, harm):
    ref = names.parse_image("app:b1")
    images, head = names.current_images(store, ref), store.get(names.name_key(ref))
    [event] = keys(store, names.history_prefix(ref))
    if harm == "lost":
        store.delete(event)
    elif harm == "damaged":
        store.put(event, b"x")
    else:
        names.publish_name(store, ref, names.current_images(store, names.parse_image("app:b2")))
        store.put(names.name_key(ref), head)
    names.publish_name(store, ref, images)
    assert names.current_images(store, ref) == images


def test_a_damaged_document_stops_gc_before_it_removes_a_tag(store):
    store.put(image_key(names.resolve(store, names.parse_image("team/x:2")), "locations"), b"x")
    before = keys(store)
    with pytest.raises(Damaged, match="gc deleted nothing"):
        collect(store, policy=Policy(match=["app"]))
    assert keys(store) == before


def test_a_pass_that_fails_later_names_the_tags_that_it_has_removed(store, monkeypatch):
    def put(key, data, put=store.put):
        if key == "gc/marks":
            raise Denied("no writes")
        put(key, data)

    monkeypatch.setattr(store, "put", put)
    warnings = []
    with pytest.raises(Denied):
        collect(store, policy=Policy(match=["app"], last=3), warn=warnings.append)
    assert warnings == ["gc stopped after it had removed these tags: app:b1, app:prod"]


def test_a_marked_image_that_an_expiring_tag_is_rolled_back_to_during_the_pass_stays(store, monkeypatch):
    old = names.parse_image("app:b1")
    ref, digest = names.parse_image("team/x:1"), names.resolve(store, old)
    names.remove_name(store, old)
    collect(store, grace=0)
    [platform] = names.current_images(store, ref)

    def list_after_the_roll_back(prefix, listing=store.list):
        if prefix == "gc/writers/":
            names.publish_name(store, ref, {platform: digest})
        return listing(prefix)

    monkeypatch.setattr(store, "list", list_after_the_roll_back)
    assert collect(store, grace=0, policy=Policy(match=["team/x"])).expired == []
    assert not problems(store, digest)


def test_the_image_of_an_expired_tag_has_its_grace(store):
    digest = names.resolve(store, names.parse_image("app:b1"))
    for dry_run in (True, False, False):
        report = collect(store, policy=Policy(match=ALL), dry_run=dry_run)
        assert (report.unnamed_images, report.marked.objects) == (5, 0)
    assert not problems(store, digest)
