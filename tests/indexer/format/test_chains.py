import hashlib

import pytest

from cache_tiers.errors import Damaged, Unsupported
from indexer.build.image import build_prefix
from indexer.format.chains import chain_ids, chain_key, lookup
from indexer.format.index import Index
from indexer.format.metadata import decode_locations
from tests.support.indexing import WatchedStore, index_into, read_files
from tests.support.layers import file, layer, oci_image, whiteout

LAYERS = [layer(file("a", "old"), file("b", "deleted later")), layer(file("a", "new")), layer(whiteout("b"))]


def sha256(data):
    return f"sha256:{hashlib.sha256(data).hexdigest()}"


IDS = chain_ids(map(sha256, LAYERS))


@pytest.fixture
def store(tmp_path):
    store = WatchedStore(tmp_path / "store")
    store.whole, _ = index_into(store, oci_image(tmp_path / "img", *LAYERS))
    store.requests.clear()
    return store


def test_chain_ids_follow_the_oci_specification():
    first, second, third = map(sha256, LAYERS)
    two = sha256(f"{first} {second}".encode())
    assert [first, two, sha256(f"{two} {third}".encode())] == IDS


def test_each_prefix_is_found_with_one_request(store):
    assert [lookup(store, chain_id).image for chain_id in IDS] == [None, None, store.whole]
    assert lookup(store, sha256(b"unknown")) is None
    assert len(store.requests) == 4


@pytest.mark.parametrize(
    ("length", "files"),
    [(1, {"a": b"old", "b": b"deleted later"}), (2, {"a": b"new", "b": b"deleted later"}), (3, {"a": b"new"})],
)
def test_any_prefix_is_built_without_writing(store, length, files):
    built = build_prefix(store, lookup(store, IDS[length - 1]))
    index = Index.decode(built.index_data, built.digest)
    assert read_files(store, index, decode_locations(built.locations_data, index)) == files
    assert store.asked("put") == []


def test_a_longer_image_leaves_a_prefix_its_own_index(store, tmp_path):
    base, _ = index_into(store, oci_image(tmp_path / "img", LAYERS[0]), "base")
    index_into(store, oci_image(tmp_path / "img", *LAYERS, layer(file("c", "more"))), "longer")
    assert [lookup(store, chain_id).image for chain_id in IDS] == [base, None, store.whole]


def test_a_chain_under_the_wrong_key_is_refused_and_indexing_repairs_it(store, tmp_path):
    store.put(chain_key(IDS[2]), store.get(chain_key(IDS[0])))
    with pytest.raises(Damaged, match="lists other layers"):
        lookup(store, IDS[2])
    index_into(store, oci_image(tmp_path / "img", *LAYERS))
    assert lookup(store, IDS[2]).image == store.whole


def test_only_a_digest_becomes_a_key(store):
    with pytest.raises(Unsupported):
        lookup(store, "sha256:../names/app/latest")
