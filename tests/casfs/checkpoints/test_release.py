"""Checkpoints that the first release made."""

import pytest

from tests.casfs.checkpoints.test_restore import PAUSE
from tests.casfs.daemon.test_upgrade import older_release, released  # noqa: F401
from tests.support.layers import busybox_image, file, layer


@pytest.mark.parametrize("runtime", ["runc", "runsc"])
def test_a_released_checkpoint_restores_until_its_volume_changes(older_release, make_node, tmp_path, runtime):  # noqa: F811
    node = make_node()
    (volume := tmp_path / "w").mkdir()
    (volume / "model").write_text("old")
    image = busybox_image(tmp_path / "image", layer(file("etc/group", "root:x:0:\nwheel:x:10:root\n")))
    script = f"model=$(cat /w/model); {PAUSE}; echo $model"
    arguments = ["--runtime", runtime, "-v", f"{volume}:/w", "app", "sh", "-c", script]
    released(older_release, node, "index", image, "app")
    made = released(older_release, node, "checkpoint", "create", "--ready-file", "/tmp/ready", *arguments).split()[1]
    released(older_release, node, "shutdown")

    done = node("run", *arguments)
    assert (done.stdout, f"restored checkpoint {made}" in done.stderr) == ("old\n", True)
    (volume / "model").write_text("new")
    done = node("run", *arguments)
    assert (done.stdout, "has no record of what it read, and /w/model" in done.stderr) == ("new\n", True)
    assert node("run", "--restore", "always", *arguments).stdout == "old\n"
