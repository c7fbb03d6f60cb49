"""The kernel serves whole files unchecked, so whatever happens to them on the disk has to be noticed, and mended."""

import os

import pytest
from blake3 import blake3

from tests.casfs.daemon.nodes import SIZES, content, kill
from tools.servers import wait_until
from tools.stress.volumes import attach, drop_out, file_system, flip_on_device


def whole_file(node, name):
    return node.cache / "data/files" / blake3(content(name)).hexdigest()


def warm(node, image="app", pin=False):
    return node.call("warm", store=node.store, image=image, everything=True, pin=pin)


def wrong_files(mount):
    return [name for name in SIZES if (mount / name).read_bytes() != content(name)]


def spoil_each_in_its_own_way(node):
    os.truncate(whole_file(node, "big"), 100_000)
    with whole_file(node, "medium").open("r+b") as file:
        file.write(b"not this")
    (other := node.cache / "data/other").write_bytes(bytes(SIZES["small"]))
    other.rename(whole_file(node, "small"))


def rot(volume, path):
    with path.open("rb") as file:
        flip_on_device(volume, file.fileno())


@pytest.fixture
def volume(node):
    with file_system(node.directory / "volume", "ext4", 200_000_000) as point:
        node.move_cache(point / "cache")
        node("cache", "prune")
        os.sync()
        yield point
        node("shutdown", "--force", check=False)


def test_files_that_a_detached_volume_lost_are_not_served(node, volume):
    warm(node)
    daemon = node.supervisor, node.server
    drop_out(volume)
    kill(*daemon)
    attach(volume)
    assert whole_file(node, "small").read_bytes() != content("small")
    assert wrong_files(node.mount("app", "--mode", "kernel")) == []


def test_files_that_were_changed_are_neither_mounted_nor_counted_as_warm(node):
    node("warm", "app", "--all")
    node("shutdown")
    spoil_each_in_its_own_way(node)
    assert node.json("warm", "app", "--all")["fetched"] > SIZES["big"] // 2
    mount = node.mount("app", "--mode", "kernel")
    assert wrong_files(mount) == [] and node.stats()["fuse_reads"] == 0
    node.mount("app", "--mode", "fuse")  # It keeps the image open, with the EROFS image checked.
    node("umount", mount)
    spoil_each_in_its_own_way(node)
    os.truncate(*node.cache.glob("data/documents/*erofs"), 2000)
    assert wrong_files(node.mount("app", "--mode", "kernel")) == []
    assert node.stats()["errors"]["damaged"] == 6


def test_a_file_that_a_mount_holds_is_mended_in_place_once_the_store_answers(node, proxy):
    node("warm", "app", "--all")
    mount = node.mount("app", "--mode", "kernel")
    assert wrong_files(mount) == []
    inode, proxy.down = whole_file(node, "big").stat().st_ino, True
    os.truncate(whole_file(node, "big"), 100_000)
    wait_until(lambda: not whole_file(node, "big").exists(), "the file to be set aside")
    kill(node.server)
    proxy.down = False
    wait_until(whole_file(node, "big").exists, "the file to be mended", 30)
    assert wrong_files(mount) == [] and whole_file(node, "big").stat().st_ino == inode


CUT_AGAIN = """
import os, cache_tiers.disk.tier as tier
adopt = tier.Disk.adopt_file
def cut_and_adopt(disk, path, *rest):
    if "/damaged/" in path:
        tier.Disk.adopt_file = adopt
        os.truncate(path, 10)
        open(f"{disk.root}/../cut-again", "w").close()
    return adopt(disk, path, *rest)
tier.Disk.adopt_file = cut_and_adopt
"""


def test_a_file_that_is_damaged_again_just_as_it_is_mended_is_mended_again(node, short_path):
    (short_path / "sitecustomize.py").write_text(CUT_AGAIN)
    node("shutdown", check=False)
    node.env["PYTHONPATH"] = str(short_path)
    node("warm", "app", "--all")
    mount = node.mount("app", "--mode", "kernel")
    assert wrong_files(mount) == []
    os.truncate(whole_file(node, "medium"), 1000)
    wait_until((node.cache / "cut-again").exists, "the first mending", 30)
    wait_until(lambda: not wrong_files(mount), "the second mending", 10)


def test_rot_is_caught_by_fuse_mode_by_verify_and_with_no_command_at_all(node, volume):
    warm(node)
    kernel = node.mount("app", "--mode", "kernel")
    assert wrong_files(kernel) == []

    rot(volume, whole_file(node, "medium"))
    assert wrong_files(node.mount("app", "--mode", "fuse")) == []
    wait_until(lambda: not wrong_files(kernel), "the file to be mended")

    rot(volume, whole_file(node, "small"))
    rot(volume, node.cached("segments")[0])
    done = node("cache", "verify", check=False)
    assert done.returncode == 1 and "2 were damaged" in done.stdout and "unmount" not in done.stderr
    assert wrong_files(kernel) == []

    rot(volume, whole_file(node, "big"))
    assert wrong_files(kernel) == ["big"]
    kill(node.server)
    wait_until(lambda: node.stats()["errors"]["damaged"], "the background check", 30)
    wait_until(lambda: not wrong_files(kernel), "the file to be mended")
