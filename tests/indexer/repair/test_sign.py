"""Signing a store that exists, changing its key, and writing names beside someone who has no key."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from cache_tiers.digest import parse_digest
from cache_tiers.errors import Error, NotFound
from cache_tiers.stores.directory import DirectoryStore
from casfs.api.catalog import history
from indexer.format import names
from indexer.format.signatures import Untrusted
from indexer.gc.collect import collect
from indexer.gc.retention import Policy
from indexer.promote.copy import copy_image
from indexer.repair.sign import sign_store
from tests.support.indexing import files_of, index_into, noise
from tests.support.layers import file, layer, oci_image
from tests.support.maintenance import problems
from tests.support.signing import Key, holding, objects

OLD, NEW = Key.new(), Key.new()
APP = names.ImageRef("app")
KEPT = file("kept", noise(5000, 1))


def sign(store, unsigned=False, dry_run=False):
    with ThreadPoolExecutor(2) as pool:
        return sign_store(store, pool, print, unsigned=unsigned, dry_run=dry_run)


@pytest.fixture
def store(tmp_path):
    store = DirectoryStore(tmp_path / "store")
    store.source = oci_image(tmp_path / "img", layer(file("a", "a")), layer(KEPT))
    index_into(store, store.source)
    return store


def test_signing_keeps_images_and_their_ages_and_spares_the_indexer_a_download(store):
    head, before = names.load_name(store, APP), objects(store)
    with holding(OLD):
        assert sign(store, dry_run=True).signed == 8
        assert objects(store) == before
        assert sign(store) == (8, 0, {})
        assert sign(store) == (0, 8, {})
    with holding(trust=[OLD]):
        assert not problems(store)
        signed = names.load_name(store, APP)
    assert (signed.platforms, signed.updated) == (head.platforms, head.updated)
    with holding(OLD):
        assert index_into(store, store.source)[1].bytes_read == 0


def test_a_new_key_signs_only_what_the_old_one_did(store):
    planted = store.get("names/app/latest")
    with holding(OLD):
        sign(store)
    store.put("names/planted/latest", planted)
    with holding(NEW):
        assert sign(store).signed == 0
    with holding(NEW, trust=[OLD]):
        assert sign(store) == (8, 0, {"names/planted/latest": "it is not signed, although other records are"})
    with holding(trust=[NEW]):
        assert list(problems(store)) == ["names/planted/latest"]
    with holding(NEW):
        assert sign(store, unsigned=True) == (1, 8, {})


def test_a_writer_without_the_key_is_refused_before_it_changes_anything(store):
    with holding(OLD):
        sign(store)
    before = objects(store)
    with pytest.raises(Error, match=r"is signed.*set CASFS_SIGNING_KEY"):
        index_into(store, store.source, "other")
    assert objects(store) == before


@pytest.mark.parametrize("trust", [[], [OLD]])
def test_gc_expires_and_repacks_without_the_key(tmp_path, trust):
    store = DirectoryStore(tmp_path / "store")
    with holding(OLD):
        index_into(store, oci_image(tmp_path / "img", layer(KEPT, file("old", noise(20_000, 2)))), "app:1")
        index_into(store, oci_image(tmp_path / "img", layer(KEPT)), "app:2")
    with holding(trust=trust):
        report = collect(store, grace=0, policy=Policy(["*"]))
        assert (report.expired, report.repacked.packs) == (["app:1"], 1)
        assert collect(store, grace=0).deleted.packs == 1
    with holding(trust=[OLD]):
        assert not problems(store)
        assert files_of(store, "app:2") == {"kept": KEPT[1]}
        with pytest.raises(NotFound):
            files_of(store, "app:1")


def test_a_tag_that_is_set_during_its_removal_stays_signed_if_the_remover_has_the_key(tmp_path, monkeypatch):
    store, first, second = DirectoryStore(tmp_path), bytes(32), bytes([1]) * 32

    def set_again_and_delete(key):
        names.publish_name(store, APP, {"any": second})
        DirectoryStore.delete(store, key)

    with holding(OLD):
        names.publish_name(store, APP, {"any": first})
        monkeypatch.setattr(store, "delete", set_again_and_delete)
        names.remove_name(store, APP)
    with holding(trust=[OLD]):
        assert names.resolve(store, APP) == second


@pytest.mark.parametrize("platform", ["linux~amd64~v3", "any", "removed"])
def test_a_signer_passes_over_an_event_that_was_planted(tmp_path, platform):
    store = DirectoryStore(tmp_path / "store")
    event = names.Event(names.unquote_name(platform), None if platform == "removed" else b"planted", [], 0)
    store.put(f"history/app/latest/999999999999-00-{platform}", names.EVENT.encode(event))
    with holding(OLD):
        for digest in b"first", b"second":
            names.publish_name(store, APP, {"linux/amd64": digest})
            assert names.load_name(store, APP).platforms == {"linux/amd64": digest}


def test_the_history_offers_only_signed_images_to_roll_back_to(store, tmp_path):
    first = names.resolve(store, APP)
    second, _ = index_into(store, oci_image(tmp_path / "second", layer(KEPT)))
    with holding(OLD):
        sign(store)
    names.publish_name(store, APP, {"linux/amd64": b"planted"})
    warnings = []
    with holding(OLD):
        index_into(store, store.source)
        assert not sign(store).left
        listed = [parse_digest(each["digest"]) for each in history(store, "app", warnings.append)]
    assert listed == [first, second, first]
    assert ["is not signed" in each for each in warnings] == [True]


def test_a_copy_takes_only_what_it_trusts_and_signs_it_for_its_new_name(store, tmp_path):
    target, prod = DirectoryStore(tmp_path / "target"), names.ImageRef("prod")
    with holding(OLD):
        sign(store)
    with holding(NEW), pytest.raises(Untrusted):
        copy_image(store, APP, target, prod, print, with_checkpoints=False)
    with holding(NEW, trust=[OLD]):
        copy_image(store, APP, target, prod, print, with_checkpoints=False)
    with holding(trust=[NEW]):
        assert not problems(target)
        assert files_of(target, "prod")["a"] == b"a"
