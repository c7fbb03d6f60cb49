import os
import subprocess

import pytest

from tests.support.layers import device, directory, file, hardlink, layer, oci_image, symlink, whiteout
from tools.tree import tree_differences, tree_dump


@pytest.mark.root
def test_a_dump_sees_what_an_image_describes(tmp_path):
    lower = layer(
        directory("d", mode=0o700, uid=7),
        file("d/a", "text", xattrs={"user.binary": b"\xff\x00"}),
        hardlink("b", "d/a"),
        symlink("link", "d/a"),
        device("null", 1, 3),
        file("gone"),
    )
    source = oci_image(tmp_path / "img", lower, layer(whiteout("gone")))
    subprocess.run(["umoci", "raw", "unpack", "--image", source.removeprefix("oci:"), tmp_path / "root"], check=True)

    dump = tree_dump(tmp_path / "root")
    assert list(dump) == [".", "b", "d", "d/a", "link", "null"]
    assert (dump["d"].mode, dump["d"].uid) == (0o700, 7)
    assert (dump["b"].links, dump["b"].xattrs) == (("b", "d/a"), {"user.binary": b"\xff\x00"})
    assert (dump["link"].content, dump["null"].device) == ("d/a", (1, 3))

    os.chown(tmp_path / "root/d", 8, 0)
    assert tree_differences(dump, tree_dump(tmp_path / "root")) == ["'d': uid is 8, not 7"]
