"""A store that the release wrote is promoted, expired and repacked by this code, while nodes of both read it."""
# ruff: noqa: F811

import json
from pathlib import Path

from cache_tiers.stores.opener import open_store
from indexer.ingest import bases
from tests.casfs.daemon.nodes import MIB
from tests.casfs.daemon.test_upgrade import release, released  # noqa: F401
from tests.support.indexing import noise
from tests.support.layers import file, layer, oci_image
from tests.support.maintenance import add_image, add_profile, keys

KEPT = {"first": noise(MIB, 1), "later": noise(5 * MIB, 2), "weights.bin": noise(17 * MIB, 3)}
DROPPED = file("m-dropped", noise(8 * MIB, 4))


def test_nodes_of_both_releases_read_on_through_a_compaction(release, make_node, tmp_path):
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
    report = new.json("gc", "--keep-last", "1", "--match", "*", "--grace", "0")
    assert (report["expired"], report["repacked"]["packs"]) == (["app:1"], 1)
    assert new.json("gc", "--grace", "0")["deleted"]["packs"] == len(packs - keys(store, "packs/")) == 1
    for root in roots:
        assert {name: (root / name).read_bytes() for name in reversed(KEPT)} == KEPT

    new("copy", "prod", copied := tmp_path / "copied")
    for url in old.store, copied:
        assert "no problems" in released(release, old, "verify", "--store", url)
        assert json.loads(released(release, old, "gc", "--json", "--store", url))["deleted"]["objects"] == 0


def test_a_node_fetches_a_base_once(make_node, tmp_path, monkeypatch):
    monkeypatch.setattr(bases, "LEAST", 0)
    new = make_node()
    store = open_store(new.store)
    library = layer(*(file(f"lib/{number}", str(number)) for number in range(300)))
    sources = (oci_image(tmp_path / "img", library, layer(file("main", text))) for text in "012")
    base, *_ = (add_image(store, source, f"app:{number}") for number, source in enumerate(sources))
    assert (new.mount("app:1") / "main").read_text() == "1"
    (folder := Path(new.store, "images", base.hex())).rename(tmp_path / "away")
    assert (new.mount("app:2") / "main").read_text() == "2"
    (tmp_path / "away").rename(folder)
