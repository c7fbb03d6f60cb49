import os
import random
import shutil
from pathlib import Path

import pytest
import zstandard

from cache_tiers.counters import Counters
from cache_tiers.digest import digest_of
from cache_tiers.disk import checking, recovery, seals
from cache_tiers.disk.changes import Changes
from cache_tiers.disk.tier import Disk
from cache_tiers.errors import Damaged
from tests.support.tiers import Needs


def read_chunk(disk, digest):
    return (place := disk.chunks.find(digest)) and disk.read(*place)


def opened(root, limit=1_000_000, needs=None):
    disk = Disk(root, limit, needs or Needs(), Counters())
    recovery.load(disk)
    return disk


def add_file(disk, seed, size=100_000):
    data = random.Random(seed).randbytes(size)
    return digest_of(data) if disk.write_file(digest_of(data), size, [data]) else None


def add_segment(disk, seed, size=100_000):
    data = random.Random(seed).randbytes(size)
    return digest_of(data) if disk.write_segment({digest_of(data): data}) else None


def blocks(root):
    return sum(path.stat().st_blocks * 512 for path in root.glob("*/*"))


def test_the_limit_holds_and_what_is_read_stays(tmp_path):
    disk = opened(tmp_path)
    hot, cold = add_segment(disk, "hot"), add_file(disk, "cold")
    for seed in range(30):
        assert (add_file if seed % 2 else add_segment)(disk, seed)
        assert digest_of(read_chunk(disk, hot)) == hot
        assert blocks(tmp_path) <= disk.used <= disk.limit
    assert not disk.has(cold) and not os.path.exists(disk.path(cold))


def test_a_segment_is_not_evicted_while_it_is_open(tmp_path):
    disk = opened(tmp_path)
    segment = disk.chunks.find(add_segment(disk, "read", 400_000))[0]
    with disk.opened(segment):
        added = [add_segment(disk, seed) for seed in range(12)]
        assert disk.has(segment) and all(read_chunk(disk, each) for each in added[-5:])
        assert blocks(tmp_path) <= disk.used <= disk.limit
    assert disk.evict(0)


def test_files_in_use_are_never_evicted_and_leave_room_for_windows(tmp_path):
    disk = opened(tmp_path, needs=Needs(in_use=True))
    chunks = [add_segment(disk, seed) for seed in range(2)]
    files = [add_file(disk, seed) for seed in range(100, 110)]
    assert [digest is not None for digest in files] == [True] * 7 + [False] * 3
    assert disk.write_document("profile", bytes(40_000)) and all(read_chunk(disk, each) for each in chunks)
    assert all(add_segment(disk, seed) for seed in range(200, 220))
    assert all(map(disk.has, files[:7]))


def test_contents_and_recency_survive_a_restart(tmp_path):
    disk = opened(tmp_path)
    chunk, old, used = add_segment(disk, 0), add_file(disk, 1), add_file(disk, 2)
    seals.save_use(disk.path(used), 1)
    seals.save_use(disk.path(old), 2)
    disk.touch(used)
    recovery.save_recency(disk)
    again = opened(tmp_path)
    assert again.used == disk.used
    again.evict(again.used - 1)
    assert (again.has(old), again.has(used), digest_of(read_chunk(again, chunk))) == (False, True, chunk)


@pytest.mark.root
def test_only_files_that_may_have_changed_are_suspects_until_they_are_checked(tmp_path):
    disk = opened(tmp_path)
    synced, written_to, cut = (add_file(disk, seed) for seed in range(3))
    recovery.sync(disk)
    unsynced = add_file(disk, 3)
    with open(disk.path(written_to), "r+b") as file:
        file.write(b"rot!")
    before = os.stat(disk.path(cut))
    os.truncate(disk.path(cut), 4096)
    os.utime(disk.path(cut), ns=(before.st_atime_ns, before.st_mtime_ns))
    disk.touch(synced, written_to, cut)
    recovery.save_recency(disk)
    assert set(opened(tmp_path).suspects) == {written_to, cut} | (set() if disk.volume.identity() else {unsynced})
    (tmp_path / "boot").write_text("an earlier mount")
    for _ in range(2):
        disk = opened(tmp_path)
        recovery.sync(disk)
        assert set(disk.suspects) == {written_to, cut, unsynced} and not disk.own_opens
    assert [checking.settle(disk, digest) for digest in (written_to, cut, unsynced)] == [False, False, True]
    recovery.sync(disk)
    again = opened(tmp_path)
    assert (set(again.order.keys()), again.suspects) == ({synced, unsynced}, {})


@pytest.mark.root
def test_changes_are_noticed_after_a_wipe_while_something_holds_the_old_folder(tmp_path):
    changes = Changes(disk := opened(tmp_path))
    held = os.open(disk.files, os.O_RDONLY)
    shutil.rmtree(disk.files)
    disk.make_folders()
    files = [add_file(disk, seed) for seed in range(3)]
    for count in (1, 2):
        os.truncate(disk.path(files[count]), 10)
        changes.collect()
        assert set(disk.suspects) == set(files[1 : count + 1])
    os.close(held)


def test_a_write_that_fails_leaves_nothing(tmp_path):
    def pieces():
        yield b"begun"
        raise Damaged("wrong")

    disk = opened(tmp_path)
    with pytest.raises(Damaged):
        disk.write_file(bytes(32), 10, pieces())
    assert (disk.used, list(tmp_path.glob("*/*"))) == (0, [])


@pytest.mark.root
def test_verify_removes_what_has_rotted_and_a_cut_segment_is_dropped_at_start(tmp_path):
    disk = opened(tmp_path)
    text = b"text " * 1000
    disk.write_segment({digest_of(text): zstandard.compress(text)})
    chunk, cut, file = add_segment(disk, 0), add_segment(disk, 1), add_file(disk, 2)
    os.truncate(disk.path(disk.chunks.find(cut)[0]), 5000)
    disk = opened(tmp_path)
    assert cut not in disk.chunks
    for key in (disk.chunks.find(chunk)[0], file):
        path = Path(disk.path(key))
        path.write_bytes(path.read_bytes()[:-4] + b"rot!")
    checked, damaged = checking.verify(disk, lambda done, total: None)
    assert (checked, len(damaged)) == (3, 2)
    assert (chunk in disk.chunks, disk.has(file), digest_of(text) in disk.chunks) == (False, False, True)
