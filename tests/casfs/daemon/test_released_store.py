"""A store that the release wrote is promoted, expired and repacked by this code, while nodes of both read it."""

import json

from cache_tiers.stores.opener import open_store
from tests.casfs.daemon.nodes import MIB
from tests.casfs.daemon.test_upgrade import release, released  # noqa: F401
from tests.support.indexing import noise
from tests.support.layers import file, layer, oci_image
from tests.support.maintenance import add_profile, keys

KEPT = {"first": noise(MIB, 1), "later": noise(5 * MIB, 2), "weights.bin": noise(17 * MIB, 3)}
DROPPED = file("m-dropped", noise(8 * MIB, 4))


def test_nodes_of_both_releases_read_on_through_a_compaction(release, make_node, tmp_path):  # noqa: F811
    old = make_node()
    new, store = make_node(old.store), open_store(old.store)
    first, later, weights = (file(name, data) for name, data in KEPT.items())
    for tag, entries in ("1", [first, later, DROPPED, weights]), ("2", [first, later, weights]):
        source = oci_image(tmp_path / "img", layer(*entries), compression=None)
        digest = json.loads(released(release, old, "index", "--json", source, f"app:{tag}"))["digest"]
    add_profile(store, bytes.fromhex(digest[7:]), "app", b"/first")
    new("tag", "app:2", "prod")
    released(release, old, "mount", "prod", old.directory / "mnt")
    assert old.server.environ()["PYTHONPATH"] == str(release / "code")
    roots = [old.directory / "mnt", new.mount("prod")]

    packs = keys(store, "packs/")
    report = new.json("gc", "--keep-last", "1", "--grace", "0")
    assert (report["expired"], report["repacked"]["packs"]) == (["app:1"], 1)
    assert new.json("gc", "--grace", "0")["deleted"]["packs"] == len(packs - keys(store, "packs/")) == 1
    for root in roots:
        assert {name: (root / name).read_bytes() for name in reversed(KEPT)} == KEPT

    new("copy", "prod", copied := tmp_path / "copied")
    for url in old.store, copied:
        assert "no problems" in released(release, old, "verify", "--store", url)
        assert json.loads(released(release, old, "gc", "--json", "--store", url))["deleted"]["objects"] == 0
