"""`download` and `casfs://` read a store with no daemon between, so they check its signatures themselves."""

from pathlib import Path

import pytest

import casfs
from indexer.format import keys
from tests.support.layers import file, layer, oci_image

WAYS = {
    "download": lambda store, image: (store.download(image) / "w").read_bytes(),
    "casfs://": lambda store, image: casfs.FileSystem(store).cat_file(f"{image}:/w"),
}
pytestmark = pytest.mark.parametrize("read", WAYS.values(), ids=WAYS)


@pytest.fixture
def store(tmp_path):
    return casfs.Store(tmp_path / "store")


@pytest.fixture
def add(store, tmp_path):
    return lambda name, data: store.index(oci_image(tmp_path / "source", layer(file("w", data))), name)["digest"]


@pytest.fixture
def start_signing(monkeypatch):
    def start():
        private, public = keys.new_key()
        monkeypatch.setenv("CASFS_SIGNING_KEY", private)
        monkeypatch.setenv("CASFS_TRUST", keys.public_pem(public))

    return start


def test_only_a_signed_name_or_a_whole_digest_is_read(store, add, start_signing, read):
    unsigned = add("unsigned", b"anyone's")
    assert read(store, "unsigned") == b"anyone's"
    start_signing()
    signed = add("signed", b"ours")
    assert [read(store, image) for image in ("signed", signed[:19], unsigned)] == [b"ours", b"ours", b"anyone's"]
    with pytest.raises(casfs.Damaged, match="is not signed"):
        read(store, "unsigned")
    with pytest.raises(casfs.NotFound, match="give the whole digest"):
        read(store, unsigned[:19])
    start_signing()
    with pytest.raises(casfs.Damaged, match="CASFS_TRUST does not have"):
        read(store, "signed")


def test_an_earlier_value_of_a_name_cannot_be_put_back(store, add, start_signing, read):
    start_signing()
    first = add("model", b"first")
    earlier = (head := Path(store.url, "names/model/latest")).read_bytes()
    add("model", b"second")
    assert read(store, "model") == b"second"
    head.write_bytes(earlier)
    with pytest.raises(casfs.Damaged, match="older than"):
        read(store, "model")
    store.tag(f"model@{first}", "model")
    assert read(store, "model") == b"first"
