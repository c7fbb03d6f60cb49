"""Large files' downloads, on a directory store whose answers can be held back or spoiled."""

import itertools
import os
import random
import threading
import time
from pathlib import Path

import pytest
import trio
import trio.testing

from cache_tiers.counters import Counters
from cache_tiers.digest import digest_of
from cache_tiers.disk import recovery
from cache_tiers.disk.partial import Slice
from cache_tiers.disk.segments import chunk_list
from cache_tiers.disk.tier import Disk
from cache_tiers.fetch.connections import FEWEST, FIRST, ConnectionLimit
from cache_tiers.fetch.readahead import Advice
from cache_tiers.fetch.requests import Origin, Priority
from cache_tiers.locations import ChunkTable, FileContent, Locations, pack_u32
from tests.cache_tiers.test_tiers import CHUNKS, SIZE, Rig, Scripted, failing, gate, held_by, tail_held_by  # noqa: F401
from tests.support.tiers import Needs


def content_of(rows):
    data = b"".join(CHUNKS[row] for row in rows)
    return FileContent(digest_of(data), len(data), b"", rows, range(SIZE, len(data) + 1, SIZE)), data


FILE, DATA = content_of(range(len(CHUNKS)))


async def download(rig, content=FILE):
    await rig.tiers.large.download(rig.origin, [content], Priority.WARM)


async def read(rig, offset, length, ahead=range(0)):
    found = await rig.tiers.large.read(rig.origin, FILE, offset, length, Advice(False, ahead, sequential=True))
    return found and await found.read()


async def settle(rig):
    while rig.tiers.downloader.busy:
        await trio.sleep(0.01)


def whole(rig, content=FILE):
    return Path(rig.disk.path(content.digest)).read_bytes()


def fetched(rig):
    return sum(length for _, length in rig.store.requests)


async def test_a_partial_file_that_something_truncates_is_begun_again(tmp_path, nursery):
    rig = Rig(tmp_path, nursery)
    assert await read(rig, 5, 100) == DATA[5:105]
    await settle(rig)
    os.truncate(rig.disk.partials.path(FILE.digest), 0)
    for _ in range(2):
        await download(rig)
    assert whole(rig) == DATA


async def test_reads_do_not_keep_a_download_from_being_checked_again(tmp_path, nursery, mock_clock):
    rig = Rig(tmp_path, nursery)
    await download(rig)
    for _ in range(5):
        await read(rig, 5, 100)
        mock_clock.jump(10)
        await trio.testing.wait_all_tasks_blocked()
    assert not rig.tiers.downloader.has_begun(FILE.digest)


async def test_a_download_is_fetched_once_and_becomes_the_whole_file_with_no_copy(tmp_path, nursery):
    rig = Rig(tmp_path, nursery)
    assert await read(rig, 5, 100) == DATA[5:105]
    inode = os.stat(rig.disk.partials.path(FILE.digest)).st_ino
    await download(rig)
    assert whole(rig) == DATA and os.stat(rig.disk.path(FILE.digest)).st_ino == inode
    assert fetched(rig) == len(DATA) and len(rig.store.requests) <= 5
    assert not list(tmp_path.glob("disk/[ps]*/*")) and len(DATA) <= rig.disk.used < 1.02 * len(DATA)


def another_image(rig, store):
    """Return an origin that has the same file with its chunks in the opposite rows, and the file as it lists it."""
    rows = range(len(CHUNKS))[::-1]
    table = ChunkTable(b"".join(digest_of(CHUNKS[row]) for row in rows), pack_u32([SIZE] * len(rows)))
    return Origin(store, table, Locations.of([rig.origin.locations[row] for row in rows])), FILE._replace(rows=rows)


@pytest.mark.parametrize("script", [[], [failing]])
async def test_an_image_finishes_the_download_that_another_began(tmp_path, nursery, script):
    rig = Rig(tmp_path, nursery)
    assert await read(rig, 5, 100) == DATA[5:105]
    await settle(rig)
    origin, content = another_image(rig, rig.store)
    rig.store.script = list(script)
    await rig.tiers.large.download(origin, [content], Priority.WARM)
    assert digest_of(whole(rig)) == FILE.digest


async def test_a_download_does_not_wait_for_the_ranges_of_a_hung_store(tmp_path, nursery, gate):  # noqa: F811
    rig = Rig(tmp_path, nursery)
    (tmp_path / "mirror").symlink_to("store")
    origin, content = another_image(rig, Scripted(str(tmp_path / "mirror")))
    rig.store.script = [held_by(gate)] * 20
    nursery.start_soon(download, rig)
    while not rig.store.requests:
        await trio.sleep(0.01)
    with trio.fail_after(20):
        await rig.tiers.large.download(origin, [content], Priority.WARM)
    assert digest_of(whole(rig)) == FILE.digest


async def test_a_read_is_answered_before_its_range_ends(tmp_path, nursery, gate):  # noqa: F811
    rig = Rig(tmp_path, nursery)
    rig.store.script = [tail_held_by(gate)] * 4
    assert await read(rig, 0, SIZE, ahead=range(len(DATA))) == DATA[:SIZE]
    assert not rig.disk.has(FILE.digest)


async def test_a_stalled_range_is_sent_again(tmp_path, nursery, gate):  # noqa: F811
    rig = Rig(tmp_path, nursery)
    rig.store.script = [held_by(gate)]
    assert await read(rig, 0, SIZE) == DATA[:SIZE]
    assert rig.counters.hedges == 1


async def test_failed_ranges_and_wrong_bytes_are_ridden_out(tmp_path, nursery):
    rig = Rig(tmp_path, nursery)
    rig.store.script = [failing, lambda data: [data[:-1] + bytes([data[-1] ^ 1])], lambda data: [bytes(len(data))]]
    await download(rig)
    assert whole(rig) == DATA and rig.counters.errors["store"] == 1 and rig.counters.errors["damaged"] > 1


async def test_chunks_in_segments_in_other_files_or_twice_in_this_one_are_not_fetched_again(tmp_path, nursery):
    rig = Rig(tmp_path, nursery)
    rig.tiers.fetch(rig.origin, [40, 41], Priority.WARM)
    await rig.settle()
    await download(rig, content_of(range(30))[0])
    rig = Rig(tmp_path, nursery)
    changed, data = content_of([45, 45, *range(10), 40, 41, 46, *range(10, 30)])
    await download(rig, changed)
    assert whole(rig, changed) == data and fetched(rig) == 2 * SIZE


@pytest.mark.parametrize("torn", [False, True])
async def test_a_partial_file_is_checked_and_taken_up_by_the_next_process(tmp_path, nursery, torn):
    rig = Rig(tmp_path, nursery)
    await read(rig, 0, 20 * SIZE)
    await settle(rig)
    if torn:
        with open(rig.disk.partials.path(FILE.digest), "r+b") as partial:
            os.pwrite(partial.fileno(), bytes(4096), 3 * SIZE)
    rig = Rig(tmp_path, nursery)
    assert rig.disk.used >= 20 * SIZE
    assert await read(rig, 3 * SIZE, 100) in (None, DATA[3 * SIZE :][:100])
    await download(rig)
    assert whole(rig) == DATA and fetched(rig) == (28 + torn) * SIZE


async def test_a_file_larger_than_the_cache_streams_through_it(tmp_path, nursery):
    rig = Rig(tmp_path, nursery, disk=16 * SIZE)
    partial = rig.disk.partials.path(FILE.digest)
    for offset in [*range(0, len(DATA), SIZE), 0]:
        assert await read(rig, offset, SIZE, range(offset, offset + 2 * SIZE)) == DATA[offset : offset + SIZE]
        await settle(rig)
        assert os.stat(partial).st_blocks * 512 <= rig.disk.used + 8192 <= rig.disk.limit + 8192
    assert fetched(rig) == len(DATA) + 2 * SIZE


def test_no_hole_is_ever_read_as_data(tmp_path):
    disk = Disk(tmp_path, 1 << 30, Needs(), Counters())
    recovery.load(disk)
    file, stop, dice, served = disk.partials.open(FILE), threading.Event(), random.Random(0), 0

    def churn():
        while not stop.is_set():
            file.write({0: CHUNKS[0], 1: CHUNKS[1]})
            time.sleep(0.0002)
            file.evict(4096 * dice.randrange(100), 8192)

    (thread := threading.Thread(target=churn)).start()
    try:
        while served < 1000:
            with Slice(file, 0, 2 * SIZE).held() as present:
                assert not present or os.pread(file.descriptor, 2 * SIZE, 0) == DATA[: 2 * SIZE]
            served += present
            time.sleep(0)
    finally:
        stop.set()
        thread.join()


async def test_an_index_that_lists_wrong_chunks_for_a_digest_cannot_spoil_that_file_for_others(tmp_path, nursery):
    rig = Rig(tmp_path, nursery)
    await download(rig, FILE._replace(rows=range(len(CHUNKS))[::-1]))
    rig.origin = Origin(rig.store, rig.origin.chunks, rig.origin.locations)
    assert await read(rig, 0, 100) is None
    rig.disk.drop_if_disputed(FILE.digest, chunk_list(rig.origin.chunks, FILE))
    await download(rig)
    assert whole(rig) == DATA


@pytest.mark.parametrize("enough", [3, 14, 60])
def test_connections_settle_near_the_number_that_fills_the_link(enough):
    limit, received, values = ConnectionLimit(), 0, []
    for now in itertools.islice(itertools.count(0, 0.5), 60):
        limit.observe(now, received, backlog=True)
        received += min(limit.value, enough) * 45_000_000
        values.append(limit.value)
    assert values[0] == FIRST and all(0.75 * enough <= each <= max(1.7 * enough, FEWEST) for each in values[30:])
