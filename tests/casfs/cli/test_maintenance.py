import json
from pathlib import Path

import pytest

from cache_tiers.errors import Unsupported
from cache_tiers.packs import pack_key
from cache_tiers.stores.directory import DirectoryStore
from cache_tiers.stores.opener import open_store
from indexer.format.checkpoints import catalog_key, profile_key
from indexer.format.metadata import image_key, load_index, load_locations
from tests.support.layers import file, hardlink, layer, oci_image, whiteout
from tests.support.maintenance import add_checkpoint, add_image, add_profile, keys, noise, problems
from tools import servers
from tools.faults import Fault, faulty_proxy

BASE = layer(file("a", noise(1)), hardlink("a\x1b[2J", "a"), file("b", noise(2)))


@pytest.fixture
def shared(node, tmp_path):
    """A store in which `one` shows /a and `two` has deleted it; the pack that holds it; and the source of `one`."""
    store, source = open_store(node.store), oci_image(tmp_path / "one", BASE)
    digest = add_image(store, source, "one")
    add_image(store, oci_image(tmp_path / "two", BASE, layer(whiteout("a"), whiteout("a\x1b[2J"))), "two")
    add_image(store, oci_image(tmp_path / "other", layer(file("c", noise(3)))), "other")
    [pack] = load_locations(store, load_index(store, digest)).packs
    return store, Path(node.store, pack_key(pack)), source


def harms(done):
    [problem] = json.loads(done.stdout)["problems"]
    assert done.returncode == 1
    return {(harm["image"], harm["part"]): harm["paths"] for harm in problem["affects"]}


def test_verify_traces_a_wrong_byte_to_images_and_paths_and_repair_mends_it(node, shared):
    store, pack, source = shared
    pack.write_bytes(pack.read_bytes().replace(noise(1)[:8], b"12345678"))
    paths = ["/a", "/a\x1b[2J"]
    found = harms(node("verify", "--json", check=False))
    assert found == {("one:latest", "files"): paths, ("two:latest", "files"): [], ("two:latest", "layer"): ["/a"]}
    done = node("verify", "one", check=False)
    assert "affects one:latest\n    /a\n    /a\\x1b[2J\n" in done.stdout
    assert "casfs index --repair" in done.stderr
    add_image(store, source, "one", repair=True)
    assert node("verify").stdout.endswith("no problems\n")


@pytest.mark.parametrize(("keep", "paths"), [(None, ["/a", "/a\x1b[2J", "/b"]), (-1, ["/b"])])
def test_a_quick_verify_sees_a_missing_or_cut_pack(node, shared, keep, paths):
    _, pack, _ = shared
    if keep:
        pack.write_bytes(pack.read_bytes()[:keep])
    else:
        pack.unlink()
    assert harms(node("verify", "--quick", "--json", check=False))["one:latest", "files"] == paths


def test_verify_checks_every_document_and_hot_pack(node, tmp_path):
    store = open_store(node.store)
    digest = add_image(store, oci_image(tmp_path / "img", BASE), "app")
    add_profile(store, digest, "app", b"/b")
    needed = [key for key in keys(store) if key.startswith(("names", "images", "layers", "chains", "packs"))]
    assert image_key(digest, "profile") in needed
    for key in needed:
        data = store.get(key)
        store.put(key, data[:-1])
        assert list(problems(store)) == [key]
        store.put(key, data)


def test_verify_checks_checkpoints_in_a_store_that_cannot_be_listed(tmp_path):
    class Unlisted(DirectoryStore):
        def list(self, prefix):
            raise Unsupported("as over HTTP")

    store = DirectoryStore(tmp_path / "store")
    digest = add_image(store, oci_image(tmp_path / "img", BASE), "app")
    assert not problems(Unlisted(store.url), digest)
    before = keys(store)
    record = add_checkpoint(store, digest, oci_image(tmp_path / "saved", layer(file("pages", noise(3)))), b"/b")
    needed = keys(store, "packs/") - before | {catalog_key(digest), profile_key(digest, record.id)}
    for key in needed:
        data = store.get(key)
        store.put(key, data[:-1])
        assert list(problems(Unlisted(store.url), digest)) == [key]
        store.put(key, data)


def test_rm_and_gc_on_s3(make_node, s3_store, tmp_path):
    node, store = make_node(s3_store), open_store(s3_store)
    for seed, name in enumerate(["host:5000/a/b:1", "kept"]):
        add_image(store, oci_image(tmp_path / "img", layer(file("a", noise(seed)))), name)
    assert "no image typo:latest" in node.refused("rm", "host:5000/a/b:1", "typo")
    assert node.json("rm", "host:5000/a/b:1")["removed"][0]["image"] == "host:5000/a/b:1"
    assert "1 with no name" in node("gc").stdout
    assert "the next `casfs gc` deletes" in node("gc", "--grace", "0").stdout
    assert node.json("gc", "--grace", "0s")["deleted"]["packs"] == 1
    assert len(keys(store, "packs/")) == 1
    assert not problems(store)


def test_a_terminated_gc_gives_its_lease_back(make_node, minio, s3_store):
    with faulty_proxy(minio.port) as proxy:
        proxy.only, proxy.rates, proxy.stall = "gc/marks", {Fault.STALL: 1}, 120
        process = make_node(s3_store, servers.S3(proxy.port).env).start("gc")
        servers.wait_until(lambda: proxy.count("GET", "gc/marks"), "the pass to begin")
        process.terminate()
        assert process.wait(30) == 143
    assert keys(open_store(s3_store), "gc/") == set()


@pytest.mark.parametrize("grace", ["30", "1m", "-1d", "0never"])
def test_an_unclear_grace_is_refused(node, grace):
    assert "give a number and a unit" in node.refused("gc", "--grace", grace)


def test_a_pattern_without_a_rule_is_refused(node):
    assert "need --keep-last or --keep-within" in node.refused("gc", "--match", "app")


def test_a_rule_must_say_which_tags_it_may_remove(node, tmp_path):
    store = open_store(node.store)
    for name in ("app:prod", "app:new"):
        add_image(store, oci_image(tmp_path / "img", BASE), name)
    for rule in ("--keep-last=1", "--keep-within=0"):
        assert "need --match" in node.refused("gc", rule)
    assert node.json("gc", "--keep-last=1", "--match=*")["expired"] == ["app:prod"]
