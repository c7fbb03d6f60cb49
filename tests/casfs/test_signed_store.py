"""The commands of signing and recovery, as the manual gives them."""

from cache_tiers.stores.directory import DirectoryStore
from tests.support.layers import file, layer, oci_image
from tests.support.signing import forge, plant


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
    assert (tmp_path / "release.key").stat().st_mode & 0o777 == 0o600
    assert "exists, and a key is never replaced" in node.refused("key", "create", "release", cwd=tmp_path)
    assert (node.mount("app") / "motd").read_text() == "hello"
    refusal = node.refused("mount", "app", node.directory / "m", env={"CASFS_TRUST": "release.pub"}, cwd=tmp_path)
    assert "is not signed" in refusal
