from cache_tiers.stores.opener import open_store
from tests.support.indexing import files_of
from tests.support.layers import file, layer, oci_image
from tests.support.maintenance import add_image, add_profile, problems


def test_promotion_to_a_bucket_and_a_roll_back(node, s3_store, tmp_path):
    staging, production = open_store(node.store), open_store(s3_store)
    for text in ("good", "bad"):
        digest = add_image(staging, oci_image(tmp_path / "img", layer(file("a", text))), "app:rc")
        add_profile(staging, digest, "app", b"/a")
        assert f"to {s3_store}" in node("copy", "app:rc", s3_store, "host:5000/app:prod").stdout
    node.env["CASFS_STORE"] = s3_store
    bad, good = node.json("history", "host:5000/app")
    assert (bad["state"], good["state"]) == ("current", "stored")
    assert "(was host:5000/app:prod)" in node("images", "--all").stdout
    node("tag", f"host:5000/app@{good['digest']}", "host:5000/app:prod")
    assert files_of(production, "host:5000/app:prod") == {"a": b"good"}
    assert node("history", "host:5000/app:prod").stdout.count("stored") == 2
    assert not problems(production)
    assert "casfs images --all" in node.refused("tag", f"app@{'0' * 64}", "app")
    assert "no history of app" in node.refused("history", "app")


def test_a_copy_of_a_digest_moves_no_tag_that_was_not_named(node, tmp_path):
    other = tmp_path / "other"
    digest = add_image(open_store(node.store), oci_image(tmp_path / "img", layer(file("a", "old"))), "app:1").hex()
    add_image(open_store(str(other)), oci_image(tmp_path / "img", layer(file("a", "new"))), "app")
    for image in (f"app@blake3:{digest}", f"app:latest@{digest}"):
        assert "give the copy a name" in node.refused("copy", image, other)
    node("copy", f"app@blake3:{digest}", other, "app:old")
    assert [files_of(open_store(str(other)), name)["a"] for name in ("app", "app:old")] == [b"new", b"old"]
