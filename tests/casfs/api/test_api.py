import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import casfs
from tests.support.layers import file, layer, oci_image

CHECKOUT = Path(casfs.__file__).parents[1]


def test_the_page_names_all_that_is_public():
    page = (CHECKOUT / "docs/python.md").read_text()
    methods = [name for kind in (casfs.Store, casfs.Node) for name in vars(kind) if not name.startswith("_")]
    assert [name for name in [*casfs.__all__, *methods] if name not in page] == []


def test_importing_the_package_loads_no_library():
    script = "import sys; before = set(sys.modules); import casfs; print(*set(sys.modules) - before)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    ours = {name for name in loaded if name.partition(".")[0] not in sys.stdlib_module_names}
    assert ours == {"casfs", "cache_tiers", "cache_tiers.errors"}


def test_a_store_of_the_release_is_listed_promoted_and_read(tmp_path):
    store = casfs.Store(shutil.copytree(CHECKOUT / "tests/golden/v1/store", tmp_path / "store"))
    named, lost = store.images(all=True)
    assert (named["image"], named["profile"], lost["tag"]) == ("host:5000/golden:1", True, None)
    store.tag(named["image"], "prod")
    other = casfs.Store(tmp_path / "other")
    assert store.copy("prod", other, checkpoints=True)["checkpoints"] == 0  # It is not encrypted, so must not spread.
    described = other.inspect("prod")
    assert (described["digest"], described["profile"]["commands"]) == (named["digest"], [["/bin/tool"]])
    assert casfs.FileSystem(other).cat_file("prod:/etc/motd") == b"hello\n"
    with pytest.raises(casfs.NotFound, match="no image typo"):
        store.inspect("typo")


def test_a_mount_lasts_as_long_as_its_block(node, tmp_path):
    store = casfs.Store(node.store)
    indexed = store.index(oci_image(tmp_path / "img", layer(file("a", "text"))), "app")
    assert store.images() == node.json("images")
    here = casfs.Node(store, cache_dir=node.cache)
    with pytest.raises(casfs.NotFound, match="no daemon"):
        here.stats()
    with pytest.raises(FileNotFoundError), here.mount("app", rw=True) as root:
        (root / "b").write_text("mine")
        (root / "absent").read_text()
    assert not root.exists()
    assert node.call("cache_list")["writable_layers"] == []
    with here.mount("app", node.directory / "mnt", mode="fuse") as root:
        held = (root / "a").open()
    with held:
        assert (os.path.ismount(root), held.read()) == (False, "text")
    assert here.warm("app", all=True)["digest"] == indexed["digest"]
    assert here.stats()["tiers"]["store"]["bytes"] > 0
    with pytest.raises(casfs.NotFound, match="no image typo"), here.mount("typo"):
        pass


def test_arguments_that_the_commands_refuse_are_refused(tmp_path):
    store = casfs.Store(tmp_path / "store")
    with pytest.raises(casfs.Error, match="name the store to copy to"):
        store.copy("app", "")
    with (
        pytest.raises(casfs.Error, match="not a mode"),
        casfs.Node(store, cache_dir=tmp_path).mount("app", mode="Fuse"),
    ):
        pass
