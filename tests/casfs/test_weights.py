"""Large data files through real mounts: readers, shards, profiles, restarts, and unmounting under a container."""

import mmap
import os
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from casfs.control.client import Client
from tests.casfs.test_cold_start import fetched, settled
from tests.support.node import casfs
from tools.servers import wait_until
from tools.stress.reader import expected

MIB = 1 << 20
SHARDS = {f"model-0000{number}-of-00003.safetensors": size * MIB for number, size in ((1, 20), (2, 18), (3, 5))}
SIZES = SHARDS | {"other.bin": 64 * MIB, "step-500.pt": 17 * MIB, "step-1000.pt": 17 * MIB}
FIRST, *_ = SHARDS


def content(name):
    return expected(name, 0, SIZES[name])


@pytest.fixture(scope="module")
def model_store(make_directory):
    """The shards are links, as in a Hugging Face cache."""
    folder, store = make_directory(), make_directory()
    (folder / "blobs").mkdir()
    for name in SIZES:
        if name in SHARDS:
            (folder / name).symlink_to(f"blobs/{expected(name, 0, 20).hex()}")
        (folder / name).write_bytes(content(name))
    casfs("index", "--store", store, f"path:{folder}", "model")
    return store


@pytest.fixture
def node(make_node, model_store):
    return make_node(model_store)


@pytest.mark.parametrize("mode", ["kernel", "fuse"])
def test_readers_at_different_offsets_share_one_download_that_is_then_native(node, mode):
    path, data, quarter = node.mount("model", "--mode", mode) / "other.bin", content("other.bin"), 16 * MIB

    def read(rank):
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as pages:
            start = rank * quarter
            return pages[start : start + quarter] if rank % 2 else os.pread(file.fileno(), quarter, start)

    with ThreadPoolExecutor(4) as pool:
        assert b"".join(pool.map(read, range(4))) == data
    stats = settled(node)
    assert stats["tiers"]["store"]["bytes"] < 1.1 * len(data) and stats["fuse_reads"] < 200
    assert not os.listdir(node.cache / "data/partial")
    assert (node.mount("model", "--mode", "kernel") / "other.bin").read_bytes() == data
    assert node.stats()["fuse_reads"] == stats["fuse_reads"]


def test_opening_a_shard_brings_its_set_and_nothing_else(node):
    root = node.mount("model")
    (root / "step-500.pt").open().close()
    assert fetched(node) < MIB
    (root / FIRST).open().close()
    assert 0 < fetched(node) - sum(SHARDS.values()) < MIB
    assert all((root / name).read_bytes() == content(name) for name in SHARDS if name != FIRST)
    assert node.stats()["fuse_reads"] == 0


@pytest.mark.parametrize(("rate", "native"), [(1, True), (1e15, False)])
def test_a_shard_is_native_if_its_download_is_fast_enough_to_wait_for(make_node, model_store, short_path, rate, native):
    """The daemon is told which rate is fast enough, so that the machine's speed decides nothing."""
    tuning = f"import casfs.prefetch.weights as w; w._WORTH_WAITING, w._CHECK_EVERY = {rate}, 60"
    (short_path / "sitecustomize.py").write_text(tuning)
    node = make_node(model_store, env={"PYTHONPATH": f"{short_path}:{Path(__file__).parents[2]}"})
    assert (node.mount("model", "--mode", "kernel") / FIRST).read_bytes() == content(FIRST)
    assert (node.stats()["fuse_reads"] == 0) == native


def test_a_profile_copies_no_weights_and_has_them_whole_before_they_are_opened(node, make_node, busybox, tmp_path):
    subprocess.run(["cp", "-al", node.store, store := node.directory / "store"], check=True)
    node.env["CASFS_STORE"] = str(store)
    node("index", busybox, "app")
    start = ["--mount", "type=image,src=model,dst=/m", "app", "--", "sh", "-c", "cat /m/other.bin >/dev/null"]
    before = sum(path.stat().st_size for path in store.glob("packs/*/*"))
    node("profile", *start)
    assert sum(path.stat().st_size for path in store.glob("packs/*/*")) < before + 3 * MIB
    for command in (["mount", "model", tmp_path / "m"], ["warm", "model"]):
        other = make_node(store)
        other(*command)
        assert 0 < fetched(other) - SIZES["other.bin"] < MIB
        assert (other.mount("model") / "other.bin").read_bytes() == content("other.bin")
        assert other.stats()["fuse_reads"] == 0


def test_weights_that_were_mapped_and_not_touched_are_in_the_profile(node, make_node, busybox):
    subprocess.run(["cp", "-al", node.store, store := node.directory / "store"], check=True)
    node.env["CASFS_STORE"] = str(store)
    node("index", busybox, "app")
    program = (
        "import mmap, time; open('/m/step-500.pt', 'rb').read(8); file = open('/m/other.bin', 'rb');"
        "pages = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ); open('/ready', 'w'); time.sleep(60)"
    )
    python = [
        word for path in ("/usr", "/lib", "/lib64") if os.path.exists(path) for word in ("-v", f"{path}:{path}:ro")
    ]
    options = ["--mount", "type=image,src=model,dst=/m", "--ready-cmd", "test -e $CASFS_ROOT/ready", *python]
    node("profile", *options, "app", "--", "/usr/bin/python3", "-c", program)
    (other := make_node(store))("warm", "model")
    assert 0 < fetched(other) - SIZES["other.bin"] < 2 * MIB


def test_a_warmed_model_takes_its_own_size_on_the_disk(node):
    node("warm", "model", "--all")
    taken = sum(path.stat().st_blocks * 512 for path in (node.cache / "data").glob("*/*"))
    assert all(1 <= size / sum(SIZES.values()) <= 1.02 for size in (taken, node.stats()["cache"]["used"]))


def test_a_partly_fetched_file_survives_a_kill(node):
    with (node.mount("model") / "other.bin").open("rb", buffering=0) as file:
        file.seek(24 * MIB)
        assert file.read(8 * MIB) == expected("other.bin", 24 * MIB, 8 * MIB)
        os.kill(settled(node)["daemon"]["pid"], signal.SIGKILL)
        assert file.read() == expected("other.bin", 32 * MIB, 32 * MIB)
    assert fetched(node) < MIB


@pytest.mark.parametrize("options", [["--mode", "kernel"], ["--mode", "fuse"], ["--rw"]], ids=" ".join)
def test_an_image_that_a_container_has_is_served_after_umount_until_that_ends(node, options):
    root, inside = node.mount("model", *options), node.directory / "inside"
    inside.mkdir()
    script = f'mount --bind {root} {inside} && umount {root} && echo && read go && cat "{inside}/other.bin"'
    with subprocess.Popen(["unshare", "-m", "sh", "-c", script], stdin=-1, stdout=-1, bufsize=0) as container:
        container.stdout.readline()
        assert "is served on" in node("umount", root).stderr
        assert not os.listdir(root) and node.json("mounts") == []
        assert "(detached)" in node.refused("shutdown")
        node("daemon", "--reload")
        assert container.communicate(b"\n", timeout=60)[0] == content("other.bin")
    wait_until(lambda: not os.listdir(node.state / "mounts"), "the mount to be let go", 20)
    node("shutdown")


def test_a_file_that_is_open_is_served_after_a_forced_umount(node):
    root = node.mount("model")
    with (root / "other.bin").open("rb") as file:
        node("umount", "--force", root)
        Client(node.cache).call("cache_prune", keep=0)
        assert file.read() == content("other.bin")
    assert node.json("cache", "prune")["used"] == 0
    assert str(root) not in Path("/proc/self/mountinfo").read_text()
