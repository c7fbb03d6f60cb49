"""A partial file's readers against its eviction and closing, on real threads."""

import os
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from cache_tiers.counters import Counters
from cache_tiers.digest import digest_of
from cache_tiers.disk import recovery
from cache_tiers.disk.budget import Block
from cache_tiers.disk.partial import Slice
from cache_tiers.disk.segments import chunk_list
from cache_tiers.disk.tier import Disk
from cache_tiers.locations import ChunkTable, FileContent, pack_u32
from tests.support.tiers import Needs

ENDS = [70_001 * (position + 1) for position in range(24)]
DATA = random.Random(0).randbytes(ENDS[-1]).replace(b"\0", b"\1")
FILE = FileContent(digest_of(DATA), len(DATA), b"", range(len(ENDS)), ENDS)


def chunks(positions):
    return {position: DATA[FILE.start(position) : ENDS[position]] for position in positions}


TABLE = ChunkTable(b"".join(map(digest_of, chunks(range(len(ENDS))).values())), pack_u32([ENDS[0]] * len(ENDS)))


@pytest.fixture
def disk(tmp_path):
    disk = Disk(tmp_path, 16 << 20, Needs(), Counters())
    recovery.load(disk)
    return disk


def spliced(data):
    reading, writing = os.pipe2(os.O_NONBLOCK)
    with open(reading, "rb") as pipe, open(writing, "wb"), data.spliced_into(writing) as whole:
        return pipe.read() if whole else None


@pytest.mark.parametrize("seed", range(4))
def test_readers_get_the_files_bytes_or_nothing_whatever_is_evicted_or_closed(disk, seed):
    files, stop = [disk.partials.open(FILE)], threading.Event()

    def write(dice):
        while not stop.is_set():
            first = dice.randrange(len(ENDS) - 4)  # Never the last chunk, so that it stays a partial file.
            disk.partials.write(files[-1], chunks(range(first, first + 4)), b"")

    def evict(dice):
        while not stop.wait(0.0005):
            if dice.random() < 0.05:
                disk.partials.close(files[-1])
                disk.drop(Block(FILE.digest, dice.randrange(7)))
                files.append(disk.partials.open(FILE))
            disk.drop(Block(FILE.digest, dice.randrange(7)))

    def read(dice):
        served = 0
        while served < 300:
            data = Slice(files[-1], offset := dice.randrange(len(DATA) - 50_000), length := dice.randrange(1, 50_000))
            found = dice.choice([spliced, Slice.read_now, Slice.read_cached])(data)
            assert found is None or found == DATA[offset : offset + length]
            served += found is not None

    with ThreadPoolExecutor(6) as threads:
        jobs = [write, write, evict, read, read, read]
        running = [threads.submit(job, random.Random(10 * seed + number)) for number, job in enumerate(jobs)]
        try:
            for reader in running[3:]:
                reader.result()
        finally:
            stop.set()
    assert [each.result() for each in running] == [None] * 6 and files[-1].missing == files[-1].present.count(0)


def test_closing_and_evicting_wait_for_a_reader_that_has_begun(disk):
    file = disk.partials.open(FILE)
    disk.partials.write(file, chunks(range(4)), b"")
    reading, writing = os.pipe()
    with ThreadPoolExecutor(2) as threads, file.spliced_into(writing, 0, 40_000) as whole:
        closing = threads.submit(disk.partials.close, file)
        evicting = threads.submit(disk.drop, Block(FILE.digest, 0))
        with pytest.raises(TimeoutError):
            evicting.result(0.2)
        assert whole and not closing.done() and os.read(reading, 40_000) == DATA[:40_000]


def test_an_evicted_file_holds_no_space_through_an_open_descriptor(disk):
    file = disk.partials.open(FILE)
    disk.partials.write(file, chunks(range(len(ENDS))), chunk_list(TABLE, FILE))
    assert disk.has(FILE.digest) and Slice(file, 5, 10).read_now() == DATA[5:15]
    disk.drop(FILE.digest)
    links = [f"/proc/self/fd/{number}" for number in range(psutil.Process().num_fds() + 64)]
    assert not [link for link in links if os.path.isfile(link) and str(disk.root) in os.readlink(link)]
    assert Slice(file, 5, 10).read_now() is None


def test_what_could_not_be_deleted_earlier_is_deleted_later(disk):
    disk.partials.write(file := disk.partials.open(FILE), chunks(range(3)), b"")
    disk.partials.close(file)
    disk.write_segment({digest_of(b"kept"): b"kept"})
    counted = set(disk.root.glob("*/*"))
    for leftover in "segments/99", f"partial/{'0' * 64}":
        (disk.root / leftover).write_bytes(b"left")
    recovery.delete_uncounted(disk)
    assert set(disk.root.glob("*/*")) == counted and len(counted) == 2


def test_a_file_that_is_cut_and_then_written_further_on_never_reads_as_zeros(disk):
    file = disk.partials.open(FILE)
    disk.partials.write(file, chunks(range(2)), b"")
    os.truncate(disk.partials.path(FILE.digest), 0)
    os.truncate(disk.partials.path(FILE.digest), ENDS[5])
    assert spliced(Slice(file, 0, 100)) is None and Slice(file, 0, 100).read_now() is None
    assert not disk.partials.write(file, chunks(range(2, len(ENDS))), b"") and not disk.has(FILE.digest)


@pytest.mark.parametrize("read", [spliced, Slice.read_now, Slice.read_cached])
def test_a_download_that_has_become_whole_is_not_read_once_something_else_writes_to_it(disk, read):
    file = disk.partials.open(FILE)
    disk.partials.write(file, chunks(range(len(ENDS))), chunk_list(TABLE, FILE))
    assert Slice(file, 100, 1000).read_now() == DATA[100:1100]
    os.chmod(path := disk.path(FILE.digest), 0o600)
    with open(path, "r+b") as whole:
        os.pwrite(whole.fileno(), b"\0", 500)
    assert read(Slice(file, 100, 1000)) is None
    file.close()
