"""What eviction takes and spares, and a disk that something else has filled. The chaos run measures disk use."""

import contextlib
import errno

import pytest

from tests.casfs.daemon.nodes import content, fails_with, kill
from tools.stress.reader import expected
from tools.stress.site import file_system

SIZE = 4_000_000


def warm(node, image):
    node.call("warm", store=node.store, image=image, everything=True, pin=False)


def whole_images(node):
    listed = node.call("cache_list")["images"]
    return "".join(sorted(each["names"][0][0] for each in listed if each["resident"] == each["size"]))


def test_eviction_follows_recency_with_native_opens_and_across_a_restart(node):
    node("warm", "a", "--all")
    for image in "bc":
        warm(node, image)
    mount = node.mount("a", "--mode", "kernel")
    assert (mount / "a").read_bytes() == expected("a", 0, SIZE)
    assert node.stats()["fuse_reads"] == 0
    node("umount", mount)
    node("daemon", "--reload")
    node("cache", "prune", "--keep", "5M")
    assert whole_images(node) == "a"


def test_pinned_and_mounted_images_are_spared(new_node):
    node = new_node(cache_size="21M")
    node("warm", "a", "--all", "--pin")
    warm(node, "b")
    mount = node.mount("b")
    kill(node.server)
    for image in "cde":
        warm(node, image)
    stats = node.stats()
    assert stats["evictions"] and stats["cache"]["used"] <= 21_000_000
    assert set("abe") <= set(whole_images(node)) < set("abcde")
    assert "raise --cache-size" in node.refused("warm", "app", "--all", "--pin")
    assert node.json("cache", "prune")["freed"] > 0
    assert whole_images(node) == "ab"
    assert [line.split()[0] for line in node("cache", "ls").stdout.splitlines() if "yes" in line] == ["a:latest"]
    node("warm", "a", "--unpin")
    node("umount", mount)
    assert node.json("cache", "prune")["used"] == 0


def test_an_image_far_larger_than_both_caches_reads_right(new_node):
    node = new_node(cache_size="3M", memory_size="0")
    for mode in ("kernel", "fuse"):
        mount = node.mount("app", "--mode", mode)
        assert all((mount / name).read_bytes() == content(name) for name in ("small", "big", "medium"))
    assert node.stats()["cache"]["used"] <= 3_000_000


def fill_up(disk):
    with (disk / "filler").open("ab", buffering=0) as filler:
        fails_with(errno.ENOSPC, lambda: [filler.write(bytes(65536)) for _ in range(10_000)])


@pytest.fixture
def small_disk(node):
    with file_system(node.directory / "disk", "tmpfs", 30_000_000) as disk:
        node.move_cache(disk / "cache")
        yield disk
        with contextlib.suppress(FileNotFoundError):
            (disk / "filler").unlink()
        node("shutdown", "--force")


def test_a_full_disk_fails_no_read_no_restart_and_no_mount_that_eviction_can_make_room_for(node, small_disk):
    node("warm", "a", "--all")
    fill_up(small_disk)
    mounts = [node.mount("app", "--mode", mode) for mode in ("kernel", "fuse")]
    node("cache", "prune")
    fill_up(small_disk)
    assert (mounts[0] / "big").read_bytes() == content("big")
    assert node.stats()["errors"]["disk"]
    fill_up(small_disk)
    kill(node.server)
    assert (mounts[1] / "big").read_bytes() == content("big")
    node("cache", "prune")
    fill_up(small_disk)
    message = node.refused("mount", "b", node.directory / "b")
    assert "cannot write to the cache" in message
    for mount in mounts:
        node("umount", mount)
