import contextlib
import itertools
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from cache_tiers.errors import Error, NotFound, Unavailable
from casfs.rpc.errors import Exists, Invalid
from casfs.snapshotter.snapshots import TARGET_LABEL, Snapshots
from tests.casfs.snapshotter.folders import FolderImages, chain


@pytest.fixture
def snapshots(tmp_path, images):
    return Snapshots(tmp_path, images)


def lazy_layer(snapshots, images, name, parent=""):
    tree = images.add(chain(name))
    with pytest.raises(Exists):
        snapshots.prepare(name, parent, {TARGET_LABEL: chain(name)})
    return tree


def option(mount, name):
    return next(text.partition("=")[2] for text in mount.options if text.startswith(f"{name}="))


def ordinary_layer(snapshots, name, parent=""):
    mount = snapshots.prepare(f"extract {name}", parent, {})
    snapshots.commit(name, f"extract {name}", {})
    return Path(mount.source if mount.type == "bind" else option(mount, "upperdir"))


def lower(mount):
    return [Path(path).resolve() for path in option(mount, "lowerdir").split(":")]


def test_a_mount_ends_at_the_nearest_lazy_layer(snapshots, images):
    ordinary_layer(snapshots, "a")
    lazy_layer(snapshots, images, "b", "a")
    prefix = lazy_layer(snapshots, images, "c", "b")
    above = [ordinary_layer(snapshots, "d", "c"), ordinary_layer(snapshots, "e", "d")]
    assert images.mounted == {}
    assert lower(snapshots.prepare("container", "e", {})) == [*reversed(above), prefix]
    view = snapshots.view("view", "c", {})
    assert (view.type, Path(view.source).resolve(), view.options) == ("bind", prefix, ["ro", "rbind"])
    assert list(images.mounted.values()) == [chain("c")] * 2


def test_refusals_change_nothing(snapshots):
    ordinary_layer(snapshots, "base")
    snapshots.prepare("active", "base", {})
    snapshots.view("view", "base", {})
    before = snapshots.select([])
    for kind, operation, *args in [
        (Exists, snapshots.prepare, "active", "", {}),
        (Exists, snapshots.commit, "base", "active", {}),
        (NotFound, snapshots.prepare, "new", "missing", {TARGET_LABEL: chain("a")}),
        (NotFound, snapshots.remove, "missing"),
        (Invalid, snapshots.view, "new", "active", {}),
        (Invalid, snapshots.prepare, "", "", {}),
        (Invalid, snapshots.update, "base", {"a": "b"}, ["labels.a", "parent"]),
        (Error, snapshots.commit, "new", "view", {}),
        (Error, snapshots.mounts, "base"),
        (Error, snapshots.remove, "base"),
    ]:
        with pytest.raises(Error) as refusal:
            operation(*args)
        assert refusal.type is kind
    assert snapshots.select([]) == before


def test_update_follows_its_mask(snapshots):
    snapshots.prepare("key", "", {"a": "1", "b": "2", "c.d": "3"})
    assert snapshots.update("key", {"a": "x", "c.d": "y"}, ["labels.c.d", "labels.b"]).labels == {"a": "1", "c.d": "y"}
    assert snapshots.update("key", {"e": "5"}, []).labels == {"e": "5"}


def test_usage_counts_each_byte_once(snapshots, images):
    for name, parent in ("a", ""), ("b", "a"), ("c", "b"):
        lazy_layer(snapshots, images, name, parent)
    images.sizes = {chain("a"): (100, 1), chain("c"): (150, 4)}
    assert [snapshots.usage(name) for name in "abc"] == [(100, 1), (0, 0), (50, 3)]

    files = Path(option(snapshots.prepare("container", "c", {}), "upperdir"))
    empty, _ = snapshots.usage("container")
    (files / "data").write_bytes(os.urandom(1 << 20))
    (files / "link").hardlink_to(files / "data")
    (files / "hole").touch()
    os.truncate(files / "hole", 1 << 30)
    assert snapshots.usage("container") == (empty + (1 << 20), 3)


def test_a_very_deep_tree_is_measured_and_deleted(snapshots):
    files = Path(snapshots.prepare("container", "", {}).source)
    subprocess.run(["mkdir", "-p", "deep/" * 1500], cwd=files, check=True)
    assert snapshots.usage("container")[1] == 1501
    snapshots.remove("container")
    snapshots.cleanup()
    assert not files.parent.exists()


@pytest.mark.root
def test_the_root_folder_ignores_the_umask_and_keeps_its_owner(snapshots):
    os.chown(ordinary_layer(snapshots, "remapped"), 7, 8)
    with contextlib.ExitStack() as stack:
        stack.callback(os.umask, os.umask(0o077))
        status = ordinary_layer(snapshots, "top", "remapped").stat()
    assert (status.st_mode & 0o7777, status.st_uid, status.st_gid) == (0o755, 7, 8)


def test_removal_frees_the_node_and_spares_the_lazy_tree(snapshots, images):
    (lazy_layer(snapshots, images, "a") / "file").touch()
    snapshots.prepare("container", "a", {})
    assert images.kept == {chain("a")}
    images.failure = Unavailable("busy")
    snapshots.remove("container")
    snapshots.remove("a")
    assert images.mounted
    images.failure = None
    snapshots.cleanup()
    assert (images.kept, images.mounted) == (set(), {})
    assert (images.trees[chain("a")] / "file").exists()


def test_a_prefix_that_left_the_store_says_what_to_do(snapshots, images):
    lazy_layer(snapshots, images, "a")
    images.trees.clear()
    with pytest.raises(Error, match="index its image again") as refusal:
        snapshots.prepare("container", "a", {})
    assert refusal.type is Error
    assert [snapshot.name for snapshot in snapshots.select([])] == ["a"]


def test_after_a_reboot_the_tree_is_mounted_again(tmp_path, snapshots, images):
    lazy_layer(snapshots, images, "a")
    before = snapshots.prepare("container", "a", {"label": "kept"})
    rebooted = FolderImages(tmp_path / "elsewhere")
    tree = rebooted.add(chain("a"))
    restarted = Snapshots(tmp_path, rebooted)
    assert restarted.select([]) == snapshots.select([])
    assert restarted.mounts("container") == before
    assert (lower(before), rebooted.kept) == ([tree], {chain("a")})


def test_a_damaged_record_costs_one_snapshot_and_no_files(tmp_path, snapshots, images):
    files = ordinary_layer(snapshots, "a")
    ordinary_layer(snapshots, "b")
    (files.parent / "record").write_bytes(b"rot")
    restarted = Snapshots(tmp_path, images)
    restarted.cleanup()
    assert [snapshot.name for snapshot in restarted.select([])] == ["b"]
    assert files.exists()


def test_the_state_of_version_1_opens(tmp_path, images):
    """Never make these files again: they stand for what users have on their nodes."""
    root = shutil.copytree(Path(__file__).parents[2] / "golden/snapshotter-v1", tmp_path / "root")
    tree = images.add(chain("base"))
    snapshots = Snapshots(root, images)
    assert [(each.name, each.parent, each.kind, each.labels) for each in snapshots.select([])] == [
        ("container", "unpacked", "active", {"owner": "golden"}),
        ("unpacked", "base", "committed", {}),
        ("base", "", "committed", {"containerd.io/snapshot.ref": chain("base")}),
    ]
    assert images.kept == {chain("base")}
    mount = snapshots.mounts("container")
    unpacked, lazy = lower(mount)
    assert ((unpacked / "motd").read_text(), lazy) == ("unpacked\n", tree)
    assert Path(option(mount, "upperdir"), "note").read_text() == "written\n"


def test_a_kill_at_any_step_leaves_a_whole_state(tmp_path, monkeypatch):
    """The disk is copied at every fsync, and a snapshotter is started from each copy."""
    live = tmp_path / "live"
    live.mkdir()
    images = FolderImages(tmp_path / "images")
    snapshots = Snapshots(live, images)
    copies = []

    def copying(call):
        def step(*args):
            copies.append((tmp_path / str(len(copies)), dict(images.mounted)))
            subprocess.run(["cp", "-a", live, copies[-1][0]], check=True)
            return call(*args)

        return step

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", copying(os.fsync))
        lazy_layer(snapshots, images, "a")
        ordinary_layer(snapshots, "b", "a")
        snapshots.prepare("container", "b", {})
        snapshots.remove("container")

    states = []
    for root, mounted in copies:
        images.mounted = mounted
        restarted = Snapshots(root, images)
        restarted.cleanup()
        found = restarted.select([])
        states.append([snapshot.name for snapshot in reversed(found)])
        assert len(os.listdir(root / "snapshots")) == len(found)
        active = [snapshot for snapshot in found if snapshot.kind == "active"]
        for snapshot in active:
            assert all(path.is_dir() for path in lower(restarted.mounts(snapshot.name)))
        assert len(images.mounted) == len(active)
    expected = [[], ["a"], ["a", "extract b"], ["a", "b"], ["a", "b", "container"], ["a", "b"]]
    assert [state for state, _ in itertools.groupby(states)] == expected
