"""Weights that the release stored read whole here, and the release refuses byte planes by name."""
# ruff: noqa: F811

import json

import fsspec
import pytest

from cache_tiers.stores.opener import open_store
from tests.casfs.daemon.nodes import MIB
from tests.casfs.daemon.test_upgrade import release, released  # noqa: F401
from tests.support.indexing import files_of
from tests.support.layers import file, layer, oci_image
from tests.support.maintenance import keys
from tests.support.weights import weights

FILES = {"config.json": b"{}" * 500, "large": b"odd" + weights(17 * MIB), "small": weights(MIB, "fp32")}
REFUSAL = "has format version 2, not 1: upgrade casfs"


def test_a_node_reads_on_through_a_recode_and_the_release_refuses_the_result(release, make_node, tmp_path):
    old = make_node()
    new, store = make_node(old.store), open_store(old.store)
    source = oci_image(tmp_path / "model", layer(*(file(*each) for each in FILES.items())), compression=None)
    digest = json.loads(released(release, old, "index", "--json", source, "model"))["digest"]
    assert files_of(store, "model") == FILES
    root, old_packs = new.mount("model"), keys(store, "packs/")
    with open(root / "large", "rb", buffering=0) as large:
        assert large.read(100) == FILES["large"][:100]

    [image] = new.json("recode", "model")["images"]
    assert image["digest"] == digest
    assert image["stored_after"] < 0.69 * image["bytes"] < 0.77 * image["bytes"] < image["stored_before"]
    for _ in range(2):
        new("gc", "--grace", "0")
    assert old_packs.isdisjoint(keys(store))
    assert {name: (root / name).read_bytes() for name in FILES} == FILES
    assert not new.stats()["errors"]["damaged"]
    assert (
        fsspec.filesystem("casfs", store=old.store).cat_file("model/large", 5, 2 * MIB) == FILES["large"][5 : 2 * MIB]
    )

    before = keys(store)
    for command in ["mount", "model", old.directory / "mnt"], ["gc", "--grace", "0"], ["index", source, "again"]:
        with pytest.raises(AssertionError, match=REFUSAL):
            released(release, old, *command)
    assert keys(store) == before

    # An image without weights is still the release's to read, although its chunk lies in a pack of version 2.
    config = file("config.json", FILES["config.json"])
    new("index", oci_image(tmp_path / "plain", layer(config)), "plain")
    released(release, old, "mount", "plain", old.directory / "mnt")
    assert (old.directory / "mnt/config.json").read_bytes() == FILES["config.json"]
