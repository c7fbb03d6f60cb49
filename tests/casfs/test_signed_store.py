"""The commands of signing and recovery, as the manual and the changelog give them."""
# ruff: noqa: F811

import json
from pathlib import Path

from cache_tiers.stores.directory import DirectoryStore
from indexer.format.profiles import PROFILE
from tests.casfs.daemon.test_upgrade import release, released  # noqa: F401
from tests.support.layers import busybox_image, file, layer, oci_image
from tests.support.signing import forge, objects, plant


def test_a_store_of_the_last_release_is_signed_and_loses_its_profiles_arguments(release, make_node, tmp_path):
    old = make_node()
    new, store = make_node(old.store), DirectoryStore(old.store)
    source = busybox_image(tmp_path / "img", layer(file("motd", "hello")))
    digest = json.loads(released(release, old, "index", "--json", source, "app"))["digest"]
    released(release, old, "profile", "app", "--", "true", "--api-key=hunter2")

    def profiles_with_the_secret():
        profiles = (data for key, data in objects(store, "images/").items() if key.endswith("/profile"))
        return sum(b"hunter2" in PROFILE.unseal(data, "a profile") for data in profiles)

    made = new.json("key", "create", tmp_path / "release")
    assert Path(made["key"]).stat().st_mode & 0o777 == 0o600
    signer = {"CASFS_SIGNING_KEY": made["key"]}
    new.config.write_text(f"trust = {json.dumps(made['public_key'])}\n")
    assert f"app:latest in the store {store.url} is not signed" in new.refused("run", "app", "cat", "/motd")
    assert new("sign", env=signer).stdout == "signed 8 records; 0 had this key's signature already\n"
    new("tag", "app", "app", "--repository", "registry.example/app", env=signer)
    assert new("run", "app", "cat", "/motd").stdout == "hello"
    assert "with their signatures, against the source: no problems" in new("verify", "app", "--source", source).stdout
    # Nodes of the last release read a signed store, so signing need not wait for them.
    assert released(release, old, "run", "app", "cat", "/motd") == "hello"

    rebuilt = busybox_image(tmp_path / "img", layer(file("motd", "again")))
    assert new.json("index", rebuilt, "app:2", env=signer)["digest"] != digest
    assert (len(objects(store, "lineage/")), profiles_with_the_secret()) == (1, 1)
    new("gc")
    assert profiles_with_the_secret() == 0


def test_verify_shows_a_forgery_against_the_source_and_repair_removes_it(node, tmp_path):
    real, other = (oci_image(tmp_path / text, layer(file("same", "same"), file("motd", text))) for text in ("ok", "no"))
    digest = node.json("index", real, "app")["digest"]
    forge(forged := DirectoryStore(tmp_path / "forged"), real, other, "app")
    plant(DirectoryStore(node.store), forged, "layers/", "chains/")
    [problem] = node.json("verify", check=False)["problems"]
    assert problem["message"] == "pods get other files than the image has"

    plant(DirectoryStore(node.store), forged, "names/")
    found = node.json("verify", "app", "--source", real, check=False)["problems"]
    paths = {each["key"].partition("/")[0]: each["affects"][0]["paths"] for each in found}
    assert paths == {"layers": ["/motd"], "chains": ["/motd"], "names": ["/motd"]}
    repaired = node.json("index", "--repair", real, "app")
    assert (repaired["digest"], repaired["layers_read"]) == (digest, 1)
    node("verify", "app", "--source", real)


def test_a_commands_trust_holds_on_a_daemon_that_has_none(node, tmp_path):
    node("index", oci_image(tmp_path / "img", layer(file("motd", "hello"))), "app")
    node("key", "create", "release", cwd=tmp_path)
    assert "exists, and a key is never replaced" in node.refused("key", "create", "release", cwd=tmp_path)
    assert (node.mount("app") / "motd").read_text() == "hello"
    refusal = node.refused("mount", "app", node.directory / "m", env={"CASFS_TRUST": "release.pub"}, cwd=tmp_path)
    assert "is not signed" in refusal
