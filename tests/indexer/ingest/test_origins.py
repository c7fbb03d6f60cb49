"""Which repositories a store lets have an image's layers."""

import uuid

import pytest
import requests

from cache_tiers.errors import Error
from cache_tiers.stores.directory import DirectoryStore
from indexer.format import chains, names
from indexer.ingest.pipeline import index_source
from indexer.promote.copy import copy_image
from indexer.promote.tag import tag_image
from indexer.sources.opener import SourceOptions, open_source
from tests.support.indexing import index_into, load_image
from tests.support.layers import file, layer, oci_image, push

APP = names.ImageRef("app")
BASE = layer(file("base", "base"))


def chains_of(store, name="app"):
    return [chains.lookup(store, each) for each in chains.chain_ids(load_image(store, name)[0].tables.diff_ids)]


def test_a_repository_gets_the_layers_that_it_holds(registry, tmp_path):
    store, first, second = DirectoryStore(tmp_path / "store"), uuid.uuid4().hex, uuid.uuid4().hex
    for name in first, second:
        reference = push(oci_image(tmp_path / "img", BASE, layer(file(name))), registry, f"{name}:1")
        summary = index_into(store, reference, name)[1]
    assert (summary.layers_skipped, summary.layers_read) == (1, 1)
    accept = {"Accept": "application/vnd.oci.image.manifest.v1+json"}
    reply = requests.get(f"{registry.url}/v2/{first}/manifests/1", headers=accept, timeout=10)
    manifest, blobs = reply.headers["Docker-Content-Digest"], [each["digest"] for each in reply.json()["layers"]]
    own, other = f"{registry.address}/{first}", f"{registry.address}/{second}"
    base, top = chains_of(store, first)
    assert top.gives(own, manifest, None)
    assert base.gives(own, "a later manifest", blobs[0])
    assert base.gives(other, "its own manifest", blobs[0])
    assert not top.gives(other, manifest, blobs[1])
    assert not top.gives(own, "a manifest of dummy layers", "a dummy layer")
    assert list(names.load_name(store, names.ImageRef(first)).sources.values()) == [f"{own}@{manifest}"]


@pytest.mark.parametrize(
    ("repository", "holds", "read"), [("one/b", True, 0), ("one/b", False, 1), ("two/b", True, 1), ("one/a", False, 0)]
)
def test_listing_a_blob_is_no_proof_of_holding_it(tmp_path, repository, holds, read):
    store, source = DirectoryStore(tmp_path / "store"), oci_image(tmp_path / "img", BASE)
    for each in "one/a", repository:
        with open_source(source, SourceOptions()) as opened:
            [image] = opened.images
            image.repository, image.manifest, image.holds = each, "sha256:m", lambda blob: holds
            summary = index_source(store, opened, APP, warn=print)[1]
    assert summary.layers_read == read


def test_repositories_are_allowed_by_index_tag_and_copy_and_outlive_a_repair(tmp_path):
    store, target = DirectoryStore(tmp_path / "store"), DirectoryStore(tmp_path / "target")
    source = oci_image(tmp_path / "img", BASE, layer(file("top")))
    index_into(store, source)
    assert [chain.origins for chain in chains_of(store)] == [(), ()]
    index_into(store, source, repositories=["ubuntu"])
    tag_image(store, APP, APP, print, ["GHCR.io/team/app:1.2 "])
    index_into(store, source, repair=True)
    copy_image(store, APP, target, APP, print, with_checkpoints=False, repositories=["localhost:5000/app"])
    for chain in chains_of(target):
        for repository in "docker.io/library/ubuntu", "ghcr.io/team/app", "localhost:5000/app":
            assert chain.gives(repository, "any manifest", "any blob")
        assert not chain.gives("ghcr.io/team/other", "any manifest", "any blob")
    with pytest.raises(Error, match="is not a URL"):
        index_into(store, source, repositories=["https://ghcr.io/team/app"])
