"""What eviction takes and spares, and a disk that something else has filled. The chaos run measures disk use."""

import contextlib
import errno
import os
import shutil

import pytest

from cache_tiers.disk.space import default_min_free
from indexer.format.large_files import LARGE
from tests.casfs.daemon.nodes import content, fails_with, kill
from tests.support.layers import file, layer, oci_image
from tools.servers import wait_until
from tools.stress.reader import expected
from tools.stress.volumes import file_system, take_inodes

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


def test_an_image_that_was_warmed_into_a_small_cache_never_evicts_its_own_chunks(make_node):
    """Reading it makes second copies: whole files of the small ones, and downloads of the shards."""
    sizes = {f"model-{part}-of-2.safetensors": LARGE for part in (1, 2)} | {f"f{n}": LARGE // 8 for n in range(16)}
    node = make_node(
        env={"CASFS_CACHE_SIZE": str(LARGE * 11 // 2), "CASFS_MEMORY_SIZE": "0", "CASFS_READ_TIMEOUT": "1s"}
    )
    files = {name: expected(name, 0, size) for name, size in sizes.items()}
    tar = layer(*(file(name, data) for name, data in files.items()))
    node("index", oci_image(node.directory / "source", tar, compression=None), "app")
    assert "kept compressed" in node("warm", "app", "--all").stderr
    os.rename(node.store, node.directory / "away")
    for mode in ("kernel", "fuse"):
        mount = node.mount("app", "--mode", mode)
        assert all((mount / name).read_bytes() == data for name, data in files.items())
        node("umount", mount)
        node.settle()
    assert node.cached("files") and node.stats()["evictions"] == 0


def test_a_model_that_is_pinned_beside_a_mounted_one_outlasts_a_third_and_a_wipe(make_node):
    """The mounted model's whole file leaves no share of the cache for another, so the pinned one stays partial."""
    node = make_node(env={"CASFS_CACHE_SIZE": str(LARGE * 5 // 2), "CASFS_MEMORY_SIZE": "0"})
    for name in "abc":
        (folder := node.directory / name).mkdir()
        (folder / "model.safetensors").write_bytes(expected(name, 0, LARGE))
        node("index", f"path:{folder}", name)
    node("warm", "a", "--all")
    node.mount("a")
    node("cache", "prune")
    node("warm", "b", "--all", "--pin")
    assert len(node.cached("files")) == 1
    assert (node.mount("c") / "model.safetensors").read_bytes() == expected("c", 0, LARGE)
    assert whole_images(node) == "ab"
    for path in [*node.cached("partial"), *node.cached("files")]:
        path.unlink()
    wait_until(lambda: "a" not in (whole := whole_images(node)) and "b" in whole, "the pin to be fetched again", 30)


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
    assert "cannot write to" in message
    for mount in mounts:
        node("umount", mount)


def test_by_default_a_fifth_of_the_disk_stays_free_also_when_others_write(node, small_disk):
    def free():
        return shutil.disk_usage(small_disk).free

    node.env["CASFS_MIN_FREE"] = ""
    mount = node.mount("app", "--mode", "fuse")
    assert (mount / "big").read_bytes() == content("big")
    node.settle()
    assert 5_900_000 < free() < 12_000_000  # The log is not counted until the next look.
    with (small_disk / "filler").open("ab", buffering=0) as filler:
        for _ in range(4):
            assert filler.write(bytes(5_000_000)) == 5_000_000
            wait_until(lambda: free() > 5_900_000, "the cache to give way", 10)
    assert "--min-free" in node.refused("warm", "a", "--all")
    assert (mount / "medium").read_bytes() == content("medium")


def test_inodes_are_counted_like_bytes(make_node):
    node = make_node(env={"CASFS_MIN_FREE": ""})
    files = {f"f{number}": expected(str(number), 0, 200) for number in range(600)}
    node("index", oci_image(node.directory / "source", layer(*(file(*each) for each in files.items()))), "app")
    with file_system(node.directory / "disk", "ext4", 100_000_000, "-N512") as disk:
        node.move_cache(disk / "cache")
        floor = os.statvfs(disk).f_files // 5 - 1
        node("warm", "app", "--all")
        assert os.statvfs(disk).f_favail >= floor and len(node.cached("files")) > 250
        take_inodes(disk / "others", leave=20)
        wait_until(lambda: os.statvfs(disk).f_favail >= floor, "the cache to give way")
        mount = node.mount("app")
        assert {name: (mount / name).read_bytes() for name in files} == files
        node.settle()
        node("cache", "prune")
        take_inodes(disk / "others")
        assert " inodes" in node("doctor", check=False).stdout
        shutil.rmtree(disk / "others")
        node("shutdown", "--force")


def test_beside_a_kubelet_the_floor_is_above_its_thresholds_on_a_disk_of_any_size(tmp_path):
    with file_system(tmp_path / "disk", "tmpfs", 4096 * 10**9) as disk:
        assert default_min_free(disk, beside_kubelet=True) > 0.15 * 4096 * 10**9
        assert default_min_free(disk, beside_kubelet=False) == 20 * 10**9
