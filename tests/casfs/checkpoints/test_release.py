"""Checkpoints that earlier releases made, taken through the upgrade steps of the changelog."""

import re

import pytest

from cache_tiers.stores.opener import open_store
from tests.casfs.checkpoints.test_restore import PAUSE
from tests.casfs.daemon.test_upgrade import older_release, release, released  # noqa: F401
from tests.support.layers import busybox_image, file, layer
from tests.support.plain_text import objects_showing

SECRET = "kept-from-the-store"


def encrypt(node):
    """Return the old IDs and the new."""
    return dict(re.findall(r"encrypted checkpoint (\w+) .* now (\w+)", node("checkpoint", "encrypt").stdout))


def test_a_plain_checkpoint_is_restored_only_once_it_is_encrypted(release, make_node, tmp_path):  # noqa: F811
    node = make_node(env={"CASFS_CHECKPOINT_KEY": ""})
    store = open_store(node.store)
    (tmp_path / "weights").write_text("weights")
    released(release, node, "index", f"path:{tmp_path}", "weights")
    released(release, node, "index", busybox_image(tmp_path / "image"), "app")
    script = f": {SECRET}; echo $TOKEN >/written; {PAUSE}; cat /written /m/weights; ls /run/casfs"
    arguments = ["--mount=type=image,src=weights,dst=/m", f"-eTOKEN={SECRET}", "app", "sh", "-c", script]
    for runtime in "runc", "runsc":
        released(release, node, "checkpoint", "create", "--ready-file=/tmp/ready", "--runtime", runtime, *arguments)
    released(release, node, "shutdown")
    assert {key.split("/")[0] for key in objects_showing(store, SECRET.encode())} == {"checkpoints", "packs"}

    assert "it is not encrypted: if an earlier release" in node.refused("run", "--restore=always", *arguments)
    old = {each["id"]: each["encrypted"] for each in node.json("checkpoint", "ls", "app")}
    assert list(old.values()) == [False, False]
    new = encrypt(node)
    assert new.keys() == old.keys()
    assert not encrypt(node)
    for _ in range(2):
        node("gc", "--grace", "0")
    assert not objects_showing(store, SECRET.encode())
    assert sorted(info.key[-20:-8] for info in store.list("checkpoints/") if "profile" in info.key) == sorted(
        [*new.values()] * 2
    )
    node("verify")
    for runtime in "runc", "runsc":
        done = node("run", "--restore=always", "--runtime", runtime, *arguments)
        assert done.stdout == f"{SECRET}\nweightsrestored\n"
        assert "no seccomp filter: create it again" in done.stderr
    assert "has other settings" in node.refused("run", "--restore=always", "--cap-drop=ALL", *arguments)
    node("shutdown")
    with pytest.raises(AssertionError, match="format version 2"):
        released(release, node, "checkpoint", "ls", "app")


@pytest.mark.parametrize("runtime", ["runc", "runsc"])
def test_the_first_releases_checkpoint_restores_until_its_volume_changes(older_release, make_node, tmp_path, runtime):  # noqa: F811
    node = make_node()
    (volume := tmp_path / "w").mkdir()
    (volume / "model").write_text("old")
    image = busybox_image(tmp_path / "image", layer(file("etc/group", "root:x:0:\nwheel:x:10:root\n")))
    script = f"model=$(cat /w/model); {PAUSE}; echo $model"
    arguments = ["--runtime", runtime, "-v", f"{volume}:/w", "app", "sh", "-c", script]
    released(older_release, node, "index", image, "app")
    made = released(older_release, node, "checkpoint", "create", "--ready-file", "/tmp/ready", *arguments).split()[1]
    released(older_release, node, "shutdown")

    made = encrypt(node)[made]
    done = node("run", *arguments)
    assert (done.stdout, f"restored checkpoint {made}" in done.stderr) == ("old\n", True)
    (volume / "model").write_text("new")
    done = node("run", *arguments)
    assert (done.stdout, "has no record of what it read, and /w/model" in done.stderr) == ("new\n", True)
    assert node("run", "--restore", "always", *arguments).stdout == "old\n"
