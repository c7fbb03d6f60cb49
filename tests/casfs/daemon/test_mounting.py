"""`casfs mount`, `umount` and `shutdown` as a user meets them."""

import contextlib
import errno
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.casfs.daemon.nodes import MIB, SIZES, content, fails_with, is_gone, is_mounted, kill
from tests.support.layers import file, layer, oci_image
from tools.servers import S3, free_port, wait_until


def test_both_modes_show_the_image_read_only_with_true_numbers(node):
    said = node("mount", "app", node.directory / "new/deep dir,with:signs").stdout
    assert "in kernel mode (root, and the kernel has EROFS" in said
    mounts = [node.directory / "new/deep dir,with:signs", node.mount("app", "--mode", "fuse")]
    assert [each["mode"] for each in node.json("mounts")] == ["kernel", "fuse"]
    for mount in mounts:
        assert all((mount / name).read_bytes() == content(name) for name in SIZES)
        assert (mount / "medium").stat().st_blocks * 512 == SIZES["medium"]
        assert (mount / "again").samefile(mount / "small") and (mount / "small").stat().st_nlink == 2
        assert (mount / "link").lstat().st_size == len("private/note")
        assert node.run(mount / "bin/id", "-u").stdout == "0\n"
        fails_with(errno.EROFS, (mount / "new").touch)
        fails_with(errno.ENOENT, (mount / "absent").stat)
        fails_with(errno.ENAMETOOLONG, (mount / ("x" * 256)).stat)

    assert "mounts are in use" in node.refused("shutdown")
    with (mounts[0] / "small").open():
        assert "is busy" in node.refused("umount", mounts[0])
        node("umount", "--force", mounts[0])
    processes = [node.supervisor, node.server]
    node("shutdown", "--force")
    assert str(node.directory) not in Path("/proc/self/mountinfo").read_text()
    wait_until(lambda: all(map(is_gone, processes)), "the daemon to end", 10)
    assert "no daemon is running" in node("shutdown").stderr


def test_files_added_under_a_mounted_overlay_are_read_natively_and_counted(node, proxy):
    mount = node.mount("app", "--mode", "kernel")
    early = node.probe(mount / "big")
    assert early.read("read", 0) == "right"
    node("warm", "app", "--all")
    node.settle()
    before, requests = node.stats(), proxy.count()
    assert all((mount / name).read_bytes() == content(name) for name in ("small", "medium"))
    after = node.stats()
    assert after["fuse_reads"] == before["fuse_reads"]
    assert after["native_opens"] - before["native_opens"] == 2
    assert after["tiers"]["disk"]["hits"] - before["tiers"]["disk"]["hits"] == 2
    assert early.read("mmap", 20 * MIB) == "right"
    assert proxy.count() == requests


def test_a_writable_layer_keeps_whole_files_until_it_is_discarded(node):
    mount = node.mount("app", "--rw", "--mode", "kernel")
    (mount / "medium").chmod(0o600)
    (mount / "small").unlink()
    (mount / "notes").write_text("mine")
    assert "the changes are kept in" in node("umount", mount).stderr
    (kept,) = node.json("cache", "ls")["writable_layers"]
    with open(f"{kept['path']}/medium", "rb") as copy:
        assert copy.read() == content("medium")
    node("cache", "prune")

    assert "to another image are not shown" in node("mount", "a", mount, "--rw").stderr
    assert os.listdir(mount) == ["a"]
    node("umount", mount)
    node("mount", "app", mount, "--rw", "--mode", "fuse")
    assert (mount / "notes").read_text() == "mine" and not (mount / "small").exists()
    node("umount", "--discard", mount)
    assert os.listdir(node.state / "layers") == []


def test_after_a_tag_has_moved_its_writable_layer_is_not_hidden(make_node):
    node = make_node()
    mount = node.directory / "my work"

    def build(text):
        return node.json("index", oci_image(node.directory / "image", layer(file("version", text))), "app")["digest"]

    old = build("1")
    node("mount", "app", mount, "--rw")
    (mount / "notes").write_text("mine")
    node("umount", mount)
    build("2")
    for spelling in "app", "app:latest":
        complaint = node.refused("mount", spelling, mount, "--rw")
        assert f"`casfs mount --rw app@{old} '{mount}'`" in complaint and not is_mounted(mount)
        assert f"`casfs umount --discard '{mount}'`" in complaint
        node("mount", "--rw", f"app@{old}", mount)
        assert (mount / "notes").read_text() == "mine"
        node("umount", mount)
    node("umount", "--discard", mount)
    node("mount", "app", mount, "--rw")
    assert {path.name: path.read_text() for path in mount.iterdir()} == {"version": "2"}


def test_a_layer_goes_unasked_only_when_it_holds_no_change(node):
    mount = node.mount("a", "--rw")
    mount.chmod(0o700)
    node.call("umount", target=str(mount))
    node("mount", "b", mount, "--rw")
    kill(node.supervisor, node.server)
    assert "nothing was discarded" in node.refused("umount", "--discard", mount)
    node("mount", "a", mount, "--rw")
    assert mount.stat().st_mode & 0o777 == 0o700
    node.call("umount", target=str(mount))
    node("umount", "--discard", mount)
    assert os.listdir(node.state / "layers") == []


def test_an_empty_layer_is_not_removed_from_under_the_next_mount(new_node, tmp_path):
    """The daemon's `rm` is slow here, so the next mount arrives while the last one's layer is still being removed."""
    (slow := tmp_path / "rm").write_text(
        f'#!/bin/sh\ncase "$*" in */layers/*) touch {tmp_path}/began; sleep 1;; esac\n'
        f'{shutil.which("rm")} "$@"\ncase "$*" in */layers/*) touch {tmp_path}/ended;; esac\n'
    )
    slow.chmod(0o755)
    node = new_node()
    node.env["PATH"] = f"{tmp_path}:{os.environ['PATH']}"
    subprocess.run(["umount", mount := node.mount("a", "--rw")], check=True)
    wait_until((tmp_path / "began").exists, "the daemon to notice", 20)
    node.call("mount", id="0" * 16, store=node.store, image="a", target=str(mount), rw=True)
    (mount / "notes").write_text("mine")
    wait_until((tmp_path / "ended").exists, "the old layer to go", 20)
    assert [path.read_text() for path in node.state.glob("layers/*/upper/notes")] == ["mine"]


def test_a_mount_is_followed_when_it_is_moved_or_covered_and_let_go_when_unmounted(node):
    old, new = node.directory / "old", node.directory / "new"
    for mode in ("kernel", "fuse"):
        node("mount", "app", old / mode, "--mode", mode, *["--rw"] * (mode == "kernel"))
    old.rename(new)
    assert {each["target"] for each in node.call("mounts")} == {str(new / "kernel"), str(new / "fuse")}
    assert "is in use at" in node.refused("mount", "app", old / "kernel", "--rw")
    probe = node.probe(new / "fuse/big")
    subprocess.run(["mount", "-t", "tmpfs", "tmpfs", new / "fuse"], check=True)
    kill(node.server)
    assert (new / "kernel/medium").read_bytes() == content("medium") and probe.read("read", 9 * MIB) == "right"
    assert "mounted over it" in node.refused("umount", new / "fuse")
    for _ in range(2):
        subprocess.run(["umount", "--lazy", new / "fuse"], check=True)
    node("umount", new / "kernel")
    assert node.call("mounts") == []


def test_two_moved_mounts_of_one_image_are_told_apart(node):
    old, new = node.directory / "old", node.directory / "new"
    for name in "xy":
        node("mount", "a", old / name, "--mode", "fuse")
    old.rename(new)
    assert {each["target"] for each in node.call("mounts")} == {str(new / "x"), str(new / "y")}


def test_commands_that_start_together_share_one_daemon(node):
    commands = [node.start("mount", "a", node.directory / name, stderr=subprocess.DEVNULL) for name in "xyy"]
    assert sorted(command.wait(60) for command in commands) == [0, 0, 1]
    assert len(node.call("mounts")) == 2 and node.log.count("event=ready") == 1


def test_bad_input_gets_one_line_and_leaves_nothing(node):
    def complaint(*args):
        done = node(*args, check=False)
        assert done.returncode == 1 and done.stdout == ""
        (line,) = done.stderr.splitlines()
        return line

    mount, place = node.mount("a"), node.directory / "place"
    assert "absent" in complaint("mount", "absent", place)
    assert "has no image" in complaint("mount", f"app@blake3:{'0' * 64}", place)
    assert "\\x1b" in complaint("mount", "\x1b[2J", place)
    assert str(node.directory / "typo") in complaint("mount", "app", place, "--store", node.directory / "typo")
    assert not place.exists()
    assert "is busy" in complaint("mount", "app", mount)
    assert "DIR is empty" in complaint("mount", "app", "")
    assert "not a directory" in complaint("mount", "app", node.config)
    assert "not empty" in complaint("mount", "app", node.directory)
    assert "inside the cache" in complaint("mount", "app", node.cache / "x")
    assert "Read-only" in complaint("mount", "app", mount / "below")
    assert "not a casfs mount" in complaint("umount", node.directory)
    assert "cannot make the cache" in complaint("mount", "app", place, "--cache-dir", node.config)
    (node.directory / "format").write_bytes(b"\xff a user's own file")
    assert "not a casfs cache" in complaint("mount", "app", place, "--cache-dir", node.directory)
    assert (node.directory / "format").read_bytes() == b"\xff a user's own file"
    assert len(os.listdir(node.state / "mounts")) == 1


def test_a_store_that_cannot_be_reached_is_named(node):
    node.env |= S3(port := free_port()).env
    assert str(port) in node.refused("mount", "app", node.directory / "place")


def test_what_the_machine_lacks_is_named_with_its_fix(node):
    def last_line(*command):
        words = [*command, "mount", "app", node.directory / "place"]
        done = subprocess.run(words, env=os.environ | node.env, capture_output=True, text=True, timeout=30)
        assert done.returncode == 1 and done.stderr.count("\n") == 1, done
        return done.stderr

    empty_dev = ["unshare", "-m", "sh", "-c", 'mount -t tmpfs tmpfs /dev && exec "$@"', "sh"]
    assert "there is no /dev/fuse" in last_line(*empty_dev, sys.executable, "-m", "casfs")
    assert not node.cache.exists()


def test_auto_falls_back_to_fuse_mode_and_says_why(node):
    """Layers on an overlay that is itself on an overlay leave the kernel no stacking level."""
    lower = node.directory / "base"
    lower.mkdir()
    with contextlib.ExitStack() as stack:
        node("warm", "a")
        files = node.cache / "data/files"
        for level in ("one", "two"):
            (empty := node.directory / f"{level}-empty").mkdir()
            (point := files if level == "two" else node.directory / level).mkdir(exist_ok=True)
            subprocess.run(["mount", "-t", "overlay", "-o", f"lowerdir={lower}:{empty}", "x", point], check=True)
            stack.callback(subprocess.run, ["umount", "--lazy", point], check=True)
            lower = point
        assert "overlay refuses" in node.refused("mount", "a", node.directory / "k", "--mode", "kernel")
        assert not is_mounted(node.directory / "k")
        assert "in fuse mode (overlay refuses" in node("mount", "a", node.directory / "f").stdout
        assert node.probe(node.directory / "f/a").read("read", 0) == "right"


def test_a_mount_keeps_its_image_when_the_tag_moves(make_node):
    node, mounts = make_node(), []
    for text in ("one", "two"):
        node("index", oci_image(node.directory / text, layer(file("version", text))), "app")
        mounts.append(node.mount("app"))
    mounts.append(node.mount(f"app@{node.json('mounts')[0]['digest']}"))
    assert [(mount / "version").read_text() for mount in mounts] == ["one", "two", "one"]


@pytest.mark.parametrize("mode", ["kernel", "fuse"])
def test_under_a_writable_layer_files_keep_one_device_and_their_inode_numbers(node, mode):
    mount = node.mount("app", "--mode", mode, "--rw")

    def identities():
        return [(status.st_dev, status.st_ino) for status in map(os.stat, (mount / name for name in names))]

    (mount / "new").touch()
    names = [".", "new", "private", "private/note", "many", "medium"]
    before = identities()
    assert len({device for device, _ in before}) == 1 and len(set(before)) == len(names)
    # A remount makes the kernel forget the unused inodes of this file system alone.
    subprocess.run(["mount", "--options-source=disable", "-o", "remount", mount], check=True)
    names.reverse()
    assert identities() == before[::-1]


def test_umount_gives_its_result_or_the_cause_of_its_failure_as_json(node):
    mount = node.mount("a", "--rw")
    (mount / "note").write_text("mine")
    result = node.json("umount", mount)
    assert (Path(result.pop("kept")) / "note").read_text() == "mine"
    assert result == {"target": str(mount), "in_use": False}
    assert node.json("umount", mount, check=False)["cause"] == "not_found"
