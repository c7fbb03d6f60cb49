"""Profiles, read-ahead, warming and filling, through the command line and real mounts."""

import json
import mmap
import os
import random
import subprocess
import sys
from pathlib import Path

import pytest

from cache_tiers.digest import parse_digest
from cache_tiers.locations import view_u32
from cache_tiers.packs import pack_key
from cache_tiers.stores.opener import open_store
from casfs.control.client import Client
from indexer.format.metadata import image_key
from indexer.format.profiles import load_profile
from tests.support.layers import busybox_image, file, layer
from tools.servers import wait_until

MB = 1_000_000
START = [
    "sh",
    "-c",
    "cat /app/first /app/lib-1.0/second >/dev/null; dd if=/app/weights bs=4096 skip=2500 count=1 >/dev/null",
]


def noise(seed, size):
    return random.Random(seed).randbytes(size)


FILES = {
    "app/first": noise(1, 600_000),
    "app/lib-1.0/second": noise(2, 900_000),
    "app/other": noise(3, 300_000),
    "app/weights": noise(4, 24 * MB),
}


def source(directory, files):
    return busybox_image(directory, layer(*(file(name, data) for name, data in files.items())))


def index(node, directory, files, name):
    return node.json("index", source(directory, files), name)


def record(node, *command):
    return json.loads(node("profile", "app:1", "--json", "--", *command).stdout)


def settled(node):
    client = Client(node.cache, start=False)
    wait_until(lambda: not client.call("stats")["prefetching"], "background work to end")
    return client.call("stats")


def fetched(node):
    return settled(node)["tiers"]["store"]["bytes"]


@pytest.fixture
def app(node, tmp_path):
    node.digest = parse_digest(index(node, tmp_path / "app", FILES, "app:1")["digest"])
    return node


@pytest.fixture
def profiled(app):
    app.summary = record(app, *START)
    return app


def test_a_server_that_was_recorded_only_until_ready_gets_the_rest_of_its_libraries(node, make_node, tmp_path):
    files = {"app/kernels.so": noise(5, 8 * MB), "app/unused.so": noise(6, 8 * MB)}
    index(node, tmp_path / "one", files, "app:1")
    server = ["--", "sh", "-c", "head -c 1 /app/kernels.so >/ready; exec sleep 60"]
    ready = ["--ready-cmd", 'test -s "$CASFS_ROOT/ready"']
    node("profile", "app:1", *ready, *server)
    index(node, tmp_path / "two", files | {"app/new": b"x"}, "app:2")
    node("profile", "app:1", *ready, "--first-work", "test -s $CASFS_ROOT/ready", *server)
    fresh = make_node(node.store)
    fresh.mount("app:1")
    assert fetched(fresh) < 4 * MB
    fresh.mount("app:2")
    assert 8 * MB < fetched(fresh) < 12 * MB


def profile_of(node):
    return load_profile(open_store(node.store), node.digest)


def test_a_profile_brings_a_start_and_little_else(profiled, make_node):
    other = make_node(profiled.store)
    root = other.mount("app:1")
    before = fetched(other)
    assert profiled.summary["bytes"] <= before < profiled.summary["bytes"] + 100_000 < 5 * MB
    assert (root / "app/first").read_bytes() == FILES["app/first"]
    other("run", "app:1", "--", *START)
    stats = settled(other)
    assert stats["tiers"]["store"]["hits"] == 0 and stats["native_opens"] >= 2
    assert stats["tiers"]["store"]["bytes"] < before + 100_000
    assert stats["prefetch"]["used"] >= 1_500_000

    bare = make_node(profiled.store)
    bare.mount("app:1", "--no-prefetch")
    assert fetched(bare) < 100_000


def test_a_full_node_records_the_same_chunks_and_commands_add_up(profiled):
    on_empty = profile_of(profiled)
    profiled("warm", "app:1", "--all")
    profiled("profile", "app:1", "--replace", "--", *START)
    assert set(view_u32(profile_of(profiled).chunk_ids)) == set(view_u32(on_empty.chunk_ids))
    added = record(profiled, "sh", "-c", "cat /app/other >/dev/null")
    paths = list(dict.fromkeys(read.path for read in profile_of(profiled).reads if read.path.startswith(b"/app")))
    assert paths == [b"/app/first", b"/app/lib-1.0/second", b"/app/weights", b"/app/other"]
    assert added["commands"] == [["sh"]] and added["bytes_added"] < 400_000


def test_a_rebuild_inherits_the_profile_by_path_and_stores_only_the_difference(profiled, make_node, tmp_path):
    files = FILES | {"app/first": noise(5, 100_000), "app/weights": noise(6, 3 * MB) + FILES["app/weights"]}
    files["app/lib-1.1/second"] = files.pop("app/lib-1.0/second")
    old = profile_of(profiled)
    profiled.digest = parse_digest(index(profiled, tmp_path / "rebuilt", files, "app:2")["digest"])
    new = profile_of(profiled)
    [added] = set(new.locations.packs) - set(old.locations.packs)
    assert open_store(profiled.store).stat(pack_key(added)).size < 101_000
    other = make_node(profiled.store)
    root = other.mount("app:2")
    settled(other)
    for name in ("app/first", "app/lib-1.1/second"):
        assert (root / name).read_bytes() == files[name]
    with (root / "app/weights").open("rb", buffering=0) as weights:
        os.posix_fadvise(weights.fileno(), 0, 0, os.POSIX_FADV_RANDOM)
        assert os.pread(weights.fileno(), 1, 3 * MB + 2500 * 4096)[0] == FILES["app/weights"][2500 * 4096]
    assert other.stats()["tiers"]["store"]["hits"] == 0


@pytest.mark.parametrize("damage", ["document", "pack lost", "pack wrong"])
def test_a_damaged_profile_only_costs_time(profiled, make_node, damage):
    pack = Path(profiled.store, pack_key(profile_of(profiled).locations.packs[0]))
    if damage == "document":
        Path(profiled.store, image_key(profiled.digest, "profile")).write_bytes(b"rot")
    elif damage == "pack lost":
        pack.unlink()
    else:
        pack.write_bytes(bytes(pack.stat().st_size))
    done = make_node(profiled.store)("run", "app:1", "--", "cat", "/app/first", text=False)
    assert done.stdout == FILES["app/first"]
    assert b"warning" in done.stderr and b"profile" in done.stderr
    record(profiled, *START)
    profiled("verify")


def test_a_random_read_stays_small_and_a_walk_is_read_ahead(app):
    root = app.mount("app:1")
    with (root / "app/weights").open("rb") as weights, mmap.mmap(weights.fileno(), 0, prot=mmap.PROT_READ) as pages:
        assert pages[20 * MB] == FILES["app/weights"][20 * MB]
        assert fetched(app) < 1.5 * MB
        # A byte of each page, in order. One long copy may run backwards, depending on where its target lies.
        assert pages[: 6 * MB : mmap.PAGESIZE] == FILES["app/weights"][: 6 * MB : mmap.PAGESIZE]
        assert fetched(app) > 15 * MB
        assert pages[:] == FILES["app/weights"]
    stats = settled(app)
    # On a busy machine, read-ahead gives way to the reader. Each request then loses a chunk, and is sent again.
    assert stats["store_requests"] < 45 and stats["tiers"]["store"]["bytes"] < 32 * MB


@pytest.mark.parametrize(("order", "native"), [("path", True), ("random", False)])
def test_only_a_scan_has_files_made_whole_ahead_of_it(node, tmp_path, order, native):
    files = {f"data/{number // 100:02}/{number:04}": noise(number, 500 + number) for number in range(1200)}
    index(node, tmp_path / "app", files, "app:1")
    root = node.mount("app:1", "--mode", "kernel")
    names = sorted(files) if order == "path" else random.Random(0).sample(sorted(files), 400)
    assert all((root / name).read_bytes() == files[name] for name in names)
    assert (settled(node)["fuse_reads"] < 200) == native


def test_warm_leaves_nothing_to_fetch_or_to_serve(profiled, make_node):
    other = make_node(profiled.store)
    part = other.json("warm", "app:1")
    assert part["fetched"] == profiled.summary["bytes"] and part["resident"] < part["size"]
    whole = other.json("warm", "app:1", "--all")
    assert whole["resident"] == whole["size"]
    assert other.json("warm", "app:1", "--all")["fetched"] == 0
    root = other.mount("app:1")
    before = settled(other)
    assert {name: (root / name).read_bytes() for name in FILES} == FILES
    after = other.stats()
    assert (after["fuse_reads"], after["store_requests"]) == (0, before["store_requests"])


def test_warm_says_when_there_is_no_profile_or_no_room(app, make_node):
    assert "has no profile" in app("warm", "app:1").stderr
    small = make_node(app.store, env={"CASFS_CACHE_SIZE": "10M"})
    assert "--cache-size" in small.refused("warm", "app:1", "--all")


def test_fill_fetches_the_rest(app):
    app.mount("app:1", "--fill")
    [image] = settled(app)["images"]
    assert image["resident"] == image["size"] > 25 * MB


@pytest.mark.parametrize("command", ["mount", "umount", "run", "profile", "warm", "cache", "stats", "shutdown"])
def test_commands_that_only_talk_to_the_daemon_import_nothing_heavy(command):
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "casfs", command, "--help"],
        capture_output=True,
        text=True,
        check=True,
    )
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "click" in imported
    assert not imported & {"botocore", "cryptography", "indexer.format.index", "indexer.format.names", "numpy", "trio"}


def test_a_pinned_profile_does_not_pin_what_else_the_image_reads(profiled, make_node):
    other = make_node(profiled.store, env={"CASFS_CACHE_SIZE": "20M"})
    other("warm", "app:1", "--pin")
    other("run", "app:1", "--", "sh", "-c", "cat /app/weights >/dev/null")
    assert other.stats()["evictions"] > 0
    assert other.json("warm", "app:1")["fetched"] == 0
    [image] = other.json("cache", "ls")["images"]
    assert image["pinned"]
