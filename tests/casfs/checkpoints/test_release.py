"""Stores and checkpoints that earlier releases made, taken through the upgrade steps of the changelog."""

import re
import shutil

import pytest

from cache_tiers.stores.opener import open_store
from tests.casfs.checkpoints.test_restore import PAUSE
from tests.casfs.daemon.test_upgrade import older_release, release, released  # noqa: F401
from tests.support.layers import busybox_image, file, layer
from tests.support.plain_text import objects_showing

SECRET = "kept-from-the-store"


def encrypt(node, *options):
    """Return the old IDs and the new."""
    return dict(re.findall(r"encrypted checkpoint (\w+) .* now (\w+)", node("checkpoint", "encrypt", *options).stdout))


def test_the_upgrade_signs_a_store_and_leaves_no_secret_in_it(release, make_node, tmp_path):  # noqa: F811
    node = make_node(env={"CASFS_CHECKPOINT_KEY": ""})
    store = open_store(node.store)
    (tmp_path / "weights").write_text("weights")
    released(release, node, "index", f"path:{tmp_path}", "weights")
    released(release, node, "index", source := busybox_image(tmp_path / "image"), "app")
    released(release, node, "profile", "app", "--", "true", f"--api-key={SECRET}")
    script = f": {SECRET}; echo $TOKEN >/written; {PAUSE}; cat /written /m/weights; ls /run/casfs | grep restored || :"
    arguments = ["--mount=type=image,src=weights,dst=/m", f"-eTOKEN={SECRET}", "app", "sh", "-c", script]
    for runtime in "runc", "runsc":
        released(release, node, "checkpoint", "create", "--ready-file=/tmp/ready", "--runtime", runtime, *arguments)
    released(release, node, "shutdown")
    assert {key.split("/")[0] for key in objects_showing(store, SECRET.encode())} == {"checkpoints", "packs", "images"}

    assert "it is not encrypted: if an earlier release" in node.refused("run", "--restore=always", *arguments)
    old = {each["id"]: each["encrypted"] for each in node.json("checkpoint", "ls", "app")}
    assert list(old.values()) == [False, False]
    new = encrypt(node)
    assert new.keys() == old.keys()
    assert not encrypt(node)
    done = node("run", *arguments)
    assert "is of an earlier release, so its replicas would draw the same random values" in done.stderr
    assert done.stdout == f"{SECRET}\nweights"
    assert node("checkpoint", "encrypt", "--shared-random-state").stdout.count("will be restored") == 2

    made = node.json("key", "create", tmp_path / "release")
    signer = {"CASFS_SIGNING_KEY": made["key"]}
    assert "is not signed" in node.refused("run", *arguments, env={"CASFS_TRUST": made["public_key"]})
    node("sign", env=signer)
    node("tag", "app", "app", "--repository", "registry.example.com/app", env=signer)
    node.config.write_text(f'trust = "{made["public_key"]}"')
    node("daemon", "--reload")
    # A rebuild inherits the profile, and not the secret in it.
    node("index", busybox_image(tmp_path / "rebuilt", layer(file("new"))), "app:2", env=signer)
    profiles = {info.key for info in store.list("images/") if info.key.endswith("/profile")}
    assert len(profiles - objects_showing(store, SECRET.encode())) == len(profiles) - 1 > 0

    for _ in range(2):
        node("gc", "--grace", "0")
    assert not objects_showing(store, SECRET.encode())
    assert sorted(info.key[-20:-8] for info in store.list("checkpoints/") if "profile" in info.key) == sorted(
        [*new.values()] * 2
    )
    node("verify")
    assert "with their signatures, against the source: no problems" in node("verify", "app", "--source", source).stdout
    for runtime in "runc", "runsc":
        done = node("run", "--restore=always", "--runtime", runtime, *arguments)
        assert done.stdout == f"{SECRET}\nweightsrestored\n"
        assert "it has NET_RAW and no seccomp filter" in done.stderr
    assert "has other settings" in node.refused("run", "--restore=always", "--cap-drop=ALL", *arguments)
    node("shutdown")
    node.config.write_text("")
    assert released(release, node, "cat", "weights", "/weights") == "weights"
    with pytest.raises(AssertionError, match="format version 2"):
        released(release, node, "checkpoint", "ls", "app")


def test_the_first_releases_checkpoint_restores_until_its_volume_changes(older_release, make_node, tmp_path):  # noqa: F811
    node = make_node()
    (volume := tmp_path / "w").mkdir()
    (volume / "model").write_text("old")
    program = shutil.copy(shutil.which("busybox"), volume / "sh")
    image = busybox_image(tmp_path / "image", layer(file("etc/group", "root:x:0:\nwheel:x:10:root\n")))
    script = f"model=$(cat /w/model); {PAUSE}; echo $model"
    arguments = ["--runtime", "runc", "-v", f"{volume}:/w", "app", "/w/sh", "-c", script]
    released(older_release, node, "index", image, "app")
    made = released(older_release, node, "checkpoint", "create", "--ready-file", "/tmp/ready", *arguments).split()[1]
    released(older_release, node, "shutdown")

    made = encrypt(node, "--shared-random-state")[made]
    done = node("run", *arguments)
    assert (done.stdout, f"restored checkpoint {made}" in done.stderr) == ("old\n", True)
    (volume / "model").write_text("new")
    done = node("run", *arguments)
    assert (done.stdout, "has no record of what it read, and /w/model" in done.stderr) == ("new\n", True)
    assert node("run", "--restore", "always", *arguments).stdout == "old\n"
    # Another build of a program that it has mapped is never taken, even one of the same size.
    build_id = re.compile(rb"(?<=\x14\0\0\0\x03\0\0\0GNU\0).{20}", re.DOTALL)
    program.write_bytes(build_id.sub(bytes(20), program.read_bytes(), 1))
    assert "build-ID" in node.refused("run", "--restore", "always", *arguments)
