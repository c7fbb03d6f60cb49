"""Large files' downloads, on a directory store whose answers can be held back or spoiled."""

import os
from pathlib import Path

import pytest
import trio
import trio.testing

from cache_tiers.digest import digest_of
from cache_tiers.disk import writeback
from cache_tiers.disk.segments import chunk_list
from cache_tiers.fetch.origin import Origin
from cache_tiers.fetch.readahead import Advice
from cache_tiers.fetch.requests import Priority
from cache_tiers.locations import ChunkTable, FileContent, Locations, pack_u32
from tests.cache_tiers.test_tiers import CHUNKS, SIZE, Rig, Scripted, failing, gate, held_by, tail_held_by  # noqa: F401


def content_of(chunk_ids):
    data = b"".join(CHUNKS[chunk_id] for chunk_id in chunk_ids)
    return FileContent(digest_of(data), len(data), b"", chunk_ids, range(SIZE, len(data) + 1, SIZE)), data


FILE, DATA = content_of(range(len(CHUNKS)))


async def download(rig, content=FILE):
    await rig.tiers.downloads.download(rig.origin, [content], Priority.WARM)


async def read(rig, offset, length, ahead=range(0), streaming=False):
    found = await rig.tiers.downloads.read(rig.origin, FILE, offset, length, Advice(False, ahead, True, streaming))
    return b"".join(found) if isinstance(found, list) else found and await found.read()


async def settle(rig):
    while rig.tiers.network.busy:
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
    rig.tiers.network.link(rig.origin).bandwidth.rate = 200e6  # Otherwise that read's speed would size the ranges.
    await download(rig)
    assert whole(rig) == DATA and os.stat(rig.disk.path(FILE.digest)).st_ino == inode
    assert fetched(rig) == len(DATA) and len(rig.store.requests) <= 7
    assert not list(tmp_path.glob("disk/[ps]*/*")) and len(DATA) <= rig.disk.used < 1.02 * len(DATA)


def another_image(rig, store):
    """Return an origin that has the same file with its chunks in the opposite order, and the file as it lists it."""
    chunk_ids = range(len(CHUNKS))[::-1]
    table = ChunkTable(
        b"".join(digest_of(CHUNKS[chunk_id]) for chunk_id in chunk_ids), pack_u32([SIZE] * len(chunk_ids))
    )
    return Origin(
        store, table, Locations.of([rig.origin.locations[chunk_id] for chunk_id in chunk_ids])
    ), FILE._replace(chunk_ids=chunk_ids)


@pytest.mark.parametrize("script", [[], [failing]])
async def test_an_image_finishes_the_download_that_another_began(tmp_path, nursery, script):
    rig = Rig(tmp_path, nursery)
    assert await read(rig, 5, 100) == DATA[5:105]
    await settle(rig)
    origin, content = another_image(rig, rig.store)
    rig.store.script = list(script)
    await rig.tiers.downloads.download(origin, [content], Priority.WARM)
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
        await rig.tiers.downloads.download(origin, [content], Priority.WARM)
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


@pytest.mark.parametrize("hangs", [False, True])
async def test_what_a_partial_file_has_is_read_while_its_store_is_down(tmp_path, nursery, gate, hangs):  # noqa: F811
    rig = Rig(tmp_path, nursery)
    await read(rig, 0, 8 * SIZE)
    await settle(rig)
    rig = Rig(tmp_path, nursery)
    rig.tiers.network.link(rig.origin).bandwidth.rate = 1e6
    rig.store.script = [held_by(gate) if hangs else failing] * 100
    with trio.move_on_after(0.2 if hangs else 30):
        assert await read(rig, 20 * SIZE, 8 * SIZE) is None

    async def check(offset):
        assert await read(rig, offset, 100) == DATA[offset:][:100]

    async with trio.open_nursery() as readers:
        for offset in range(0, 8 * SIZE, SIZE // 4):
            readers.start_soon(check, offset)


async def test_a_file_larger_than_the_cache_streams_through_it(tmp_path, nursery):
    rig = Rig(tmp_path, nursery, disk=16 * SIZE)
    partial = rig.disk.partials.path(FILE.digest)
    for offset in [*range(0, len(DATA), SIZE), 0]:
        assert await read(rig, offset, SIZE, range(offset, offset + 2 * SIZE)) == DATA[offset : offset + SIZE]
        await settle(rig)
        assert os.stat(partial).st_blocks * 512 <= rig.disk.used + 8192 <= rig.disk.limit + 8192
    assert fetched(rig) == len(DATA) + 2 * SIZE


@pytest.fixture
def slow_disk(monkeypatch):
    monkeypatch.setattr(writeback, "is_behind", lambda: True)


@pytest.mark.parametrize(("memory", "written"), [(100 << 20, False), (8 << 20, True)])
async def test_a_stream_passes_a_slow_disk_as_far_as_memory_allows(tmp_path, nursery, slow_disk, memory, written):
    rig, step, most = Rig(tmp_path, nursery, memory=memory), 3 * SIZE // 2, 0
    for offset in range(0, len(DATA), step):
        assert await read(rig, offset, step, range(offset, len(DATA)), streaming=True) == DATA[offset : offset + step]
        await settle(rig)
        most = max(most, rig.tiers.memory.used)
    assert fetched(rig) == len(DATA) and (rig.disk.used > 0) is written
    assert 0 < most <= memory and rig.tiers.memory.used == 0
    await download(rig)
    assert whole(rig) == DATA


async def test_what_a_stream_leaves_unread_reaches_the_disk(tmp_path, nursery, slow_disk):
    rig = Rig(tmp_path, nursery)
    assert await read(rig, 0, SIZE, range(len(DATA)), streaming=True) == DATA[:SIZE]
    await settle(rig)
    await download(rig)
    assert whole(rig) == DATA and fetched(rig) == len(DATA) + SIZE and rig.tiers.memory.used == 0


async def test_chunks_that_are_decoded_after_a_stream_has_ended_do_not_stay_in_memory(tmp_path, nursery, slow_disk):
    """An attempt that was dropped for a faster one goes on in its thread, with no range to show for it."""
    rig = Rig(tmp_path, nursery)
    await read(rig, 0, SIZE, streaming=True)
    async with rig.tiers.downloader.opened(rig.origin, FILE) as opened:
        while opened.users > 1:
            await trio.sleep(0.05)
        opened.store({9: CHUNKS[9]}, in_memory=True)
    assert rig.tiers.memory.used == 0
    await download(rig)
    assert whole(rig) == DATA


async def test_an_index_that_lists_wrong_chunks_for_a_digest_cannot_spoil_that_file_for_others(tmp_path, nursery):
    rig = Rig(tmp_path, nursery)
    await download(rig, FILE._replace(chunk_ids=range(len(CHUNKS))[::-1]))
    rig.origin = Origin(rig.store, rig.origin.chunks, rig.origin.locations)
    assert await read(rig, 0, 100) is None
    rig.disk.drop_if_disputed(FILE.digest, chunk_list(rig.origin.chunks, FILE))
    await download(rig)
    assert whole(rig) == DATA
