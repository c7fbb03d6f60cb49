"""A store may hold layers that an earlier tar reader read wrongly. Indexing again corrects them."""

import pytest

from cache_tiers.stores.directory import DirectoryStore
from indexer.format import chains, layers
from indexer.format.names import parse_image
from indexer.promote.copy import copy_image
from tests.indexer.sources.test_tar_as_go import PREFIX, member
from tests.support.indexing import files_of, index_into, load_image
from tests.support.layers import file, layer, oci_image

BASE = member("f", b"data", {PREFIX: b"srv/app"}) + member("hidden", b"first") + member("hidden", b"second")
RIGHT = {"srv/app/f": b"data", "hidden": b"second"}


@pytest.fixture
def base(tmp_path):
    return oci_image(tmp_path / "img", BASE)


@pytest.fixture
def misread(base, tmp_path, monkeypatch):
    store = DirectoryStore(tmp_path / "store")
    with monkeypatch.context() as earlier:
        earlier.setattr("indexer.sources.tar_header._gnu_prefix", lambda field: b"")
        earlier.setattr("indexer.format.layers.READER", 1)
        earlier.setattr("indexer.ingest.layers.READER", 1)
        index_into(store, base)
    assert "f" in files_of(store)
    return store


def test_the_layer_is_read_once_more_and_no_chunk_is_stored_again(misread, base):
    digest, summary = index_into(misread, base)
    assert (files_of(misread), summary.layers_read, summary.bytes_new) == (RIGHT, 1, 0)
    assert chains.lookup(misread, load_image(misread)[0].tables.diff_ids[0]).image == digest
    assert index_into(misread, base)[1].layers_read == 0


def test_an_image_is_built_again_after_another_has_corrected_its_layers(misread, base, tmp_path):
    index_into(misread, oci_image(tmp_path / "other", BASE, layer(file("top"))), "other")
    assert index_into(misread, base)[1].layers_read == 0
    assert files_of(misread) == RIGHT


def test_a_copy_brings_the_better_record(misread, base, tmp_path):
    index_into(source := DirectoryStore(tmp_path / "source"), base)
    copy_image(source, parse_image("app"), misread, parse_image("app"), print, with_checkpoints=False)
    record = layers.load_layer(misread, load_image(misread)[0].tables.diff_ids[0])
    assert record.decode_entries()[0].path == b"srv/app/f"
