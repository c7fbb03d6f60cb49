"""The directories of each format version must open in every later release. Their store no longer exists."""

import shutil
import subprocess
from pathlib import Path

import pytest

from casfs.cache_layout import CacheLayout
from casfs.mounts.table import MountTable
from tools.golden_cache import PLACE, STORE, TARGET

GOLDEN = Path(__file__).parents[2] / "golden"


@pytest.fixture(params=["cache-v1", "cache-v2"])
def node(request, make_node):
    node = make_node(STORE)
    place = node.cache if request.param == "cache-v1" else node.directory
    shutil.copytree(GOLDEN / request.param, place, dirs_exist_ok=True)
    subprocess.run(["mount", "-t", "tmpfs", "tmpfs", PLACE], check=True)
    yield node
    subprocess.run(["umount", "--lazy", PLACE], check=True)


def test_its_mount_record_pin_data_and_writable_layer_are_all_understood(node):
    (record,) = MountTable(CacheLayout(node.cache).mounts, node.cache / "late").load()
    assert (record.path, record.name, record.writable, record.mode) == (TARGET, "golden:1", True, "kernel")

    assert node.json("cache", "prune")["freed"] == 0
    assert "clearing a stale mount" in node.log and not (node.state / "mounts" / record.id).exists()
    listed = node.json("cache", "ls")
    (image,), (layer,) = listed["images"], listed["writable_layers"]
    assert (image["names"], image["pinned"], image["resident"]) == (["golden:1"], True, 615)
    assert (layer["target"], layer["digest"]) == (str(TARGET), image["digest"])
    assert node.json("cache", "verify") == {"checked": 3, "damaged": 0, "remount": []}

    node("mount", "golden:1", TARGET, "--rw")
    assert (TARGET / "greeting").read_text() == "hello\n" * 100
    assert (TARGET / "motd").read_text() == "changed by the user\n"


def test_a_cache_from_a_later_release_is_refused_untouched(node):
    (node.cache / "format").write_text("casfs cache 3\n")
    before = sorted(node.cache.rglob("*"))
    assert "newer format (casfs cache 3): upgrade casfs" in node.refused("cache", "prune")
    assert sorted(node.cache.rglob("*")) == before
