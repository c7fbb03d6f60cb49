"""The read-through path, on a directory store whose answers can be held back or spoiled."""

import random
import threading

import pytest
import trio

from cache_tiers.counters import Counters
from cache_tiers.digest import digest_of
from cache_tiers.disk import recovery
from cache_tiers.disk.tier import Disk
from cache_tiers.errors import Damaged, NotFound, Unavailable
from cache_tiers.fetch.network import Network
from cache_tiers.fetch.origin import Origin
from cache_tiers.fetch.requests import Priority
from cache_tiers.locations import ChunkTable, Locations, pack_u32
from cache_tiers.memory import Memory
from cache_tiers.packs import PackBuilder, pack_key
from cache_tiers.stores.directory import DirectoryStore
from cache_tiers.tiers import Tiers
from tests.support.tiers import Needs

SIZE = 256 << 10
CHUNKS = [random.Random(seed).randbytes(SIZE) for seed in range(48)]
NO_FILE = (bytes(32), 0)


class Scripted(DirectoryStore):
    """Each request takes its answer from `script`, a function of the true bytes, and after that answers truly."""

    def __init__(self, url):
        super().__init__(url)
        self.script, self.requests = [], []

    def stream(self, key, start=0, length=None):
        self.requests.append((start, length))
        answer = self.script.pop(0) if self.script else lambda data: [data]
        yield from answer(b"".join(super().stream(key, start, length)))


class Rig:
    def __init__(self, directory, nursery, disk=100 << 20, memory=100 << 20, read_timeout=30):
        self.store, self.counters = Scripted(str(directory / "store")), Counters()
        self.disk = Disk(directory / "disk", disk, Needs(), self.counters)
        recovery.load(self.disk)
        memory = Memory(memory)
        self.tiers = Tiers(memory, self.disk, Network(nursery, None, self.counters), self.counters, read_timeout)
        table = ChunkTable(b"".join(map(digest_of, CHUNKS)), pack_u32([SIZE] * len(CHUNKS)))
        self.origin = Origin(self.store, table, self.pack(CHUNKS))

    def pack(self, chunks):
        builder = PackBuilder()
        for chunk in chunks:
            builder.add(digest_of(chunk), chunk)
        pack, data, places = builder.finish()
        self.store.put(pack_key(pack), data)
        return Locations.of([places[digest_of(chunk)] for chunk in CHUNKS])

    async def check(self, chunk_id, window=True):
        data = await self.tiers.cached(self.origin, chunk_id, NO_FILE) or await self.tiers.demand(
            self.origin, chunk_id, window
        )
        assert data == CHUNKS[chunk_id]

    async def settle(self):
        for request in set(self.tiers.fetcher.requests(self.origin).values()):
            await request.done.wait()


@pytest.fixture
def gate():
    event = threading.Event()
    yield event
    event.set()


def held_by(gate):
    return lambda data: [data] if gate.wait(30) else []


def tail_held_by(gate):
    def answer(data):
        yield data[:SIZE]
        gate.wait(30)
        yield data[SIZE:]

    return answer


def failing(data):
    raise Unavailable("down")


async def test_concurrent_misses_in_a_window_share_one_request_and_each_tier_counts(tmp_path, nursery):
    rig = Rig(tmp_path, nursery)
    async with trio.open_nursery() as readers:
        for chunk_id in [*range(4)] * 6:
            readers.start_soon(rig.check, chunk_id)
    await rig.settle()
    await rig.check(15)
    await rig.check(15)
    counters = rig.counters
    assert [length for _, length in rig.store.requests] == [16 * SIZE]
    assert (counters.memory.hits, counters.disk.hits, counters.store.hits, counters.disk.misses) == (1, 1, 24, 24)


async def test_a_window_leaves_out_what_the_node_holds(tmp_path, nursery):
    rig = Rig(tmp_path, nursery)
    rig.tiers.fetch(rig.origin, range(10), Priority.WARM)
    await rig.settle()
    await rig.check(12)
    assert [length for _, length in rig.store.requests] == [10 * SIZE, 6 * SIZE]


async def test_a_miss_deep_in_a_window_is_asked_for_from_its_own_chunk(tmp_path, nursery):
    rig = Rig(tmp_path, nursery)
    await rig.check(10)
    await rig.settle()
    assert [length for _, length in sorted(rig.store.requests)] == [10 * SIZE, 6 * SIZE]


async def test_a_reader_does_not_wait_for_the_rest_of_its_window(tmp_path, nursery, gate):
    rig = Rig(tmp_path, nursery)
    rig.store.script = [tail_held_by(gate)]
    await rig.check(0)
    assert not rig.tiers.local.holds(digest_of(CHUNKS[1]))


async def test_a_read_goes_before_queued_prefetches_and_counts_as_a_miss(tmp_path, nursery, gate):
    rig = Rig(tmp_path, nursery)
    requests = [
        request for chunk_id in range(20) for request in rig.tiers.fetch(rig.origin, [chunk_id], Priority.PROFILE)
    ]
    rig.store.script = [held_by(gate)] * sum(request.started for request in requests)
    while rig.store.script:
        await trio.lowlevel.checkpoint()
    await rig.check(19)
    assert not requests[18].started
    assert (rig.counters.disk.misses, rig.counters.store.hits) == (1, 1)


async def test_an_unusually_slow_request_is_sent_again(tmp_path, nursery, gate):
    rig = Rig(tmp_path, nursery)
    rig.store.script = [held_by(gate)]
    await rig.check(0)
    assert (rig.counters.hedges, len(rig.store.requests)) == (1, 2)


async def test_failures_cut_bodies_and_wrong_bytes_are_ridden_out(tmp_path, nursery):
    def cut(data):
        yield data[: 2 * SIZE + 5]
        raise Unavailable("broke off")

    rig = Rig(tmp_path, nursery)
    rig.store.script = [failing, cut, lambda data: [bytes(len(data))]]
    await rig.check(3)
    await rig.check(6)
    assert rig.store.requests[2][1] == 14 * SIZE
    assert rig.counters.errors["store"] == 2 and rig.counters.errors["damaged"] >= 2


async def test_a_read_fails_once_its_timeout_has_passed_and_works_again_later(tmp_path, nursery):
    rig = Rig(tmp_path, nursery, read_timeout=0.5)
    rig.store.script = [failing] * 1000
    with pytest.raises(Unavailable, match="gave up"):
        await rig.check(0)
    rig.store.script.clear()
    rig.tiers.read_timeout = 30
    await rig.check(0)
    assert (rig.counters.store.misses, rig.counters.store.hits) == (1, 1)


async def test_a_lost_pack_is_found_through_new_locations(tmp_path, nursery):
    rig = Rig(tmp_path, nursery)
    rig.store.delete(pack_key(rig.origin.locations.packs[0]))

    async def relocate():
        rig.origin.locations = rig.pack(CHUNKS[::-1])

    rig.origin.relocate = relocate
    await rig.check(0)


@pytest.mark.parametrize(("content", "error"), [(None, NotFound), (bytes(13 << 20), Damaged)], ids=["lost", "wrong"])
async def test_a_pack_that_stays_bad_fails_without_waiting_for_ever(tmp_path, nursery, content, error):
    rig = Rig(tmp_path, nursery, read_timeout=3600)
    key = pack_key(rig.origin.locations.packs[0])
    rig.store.put(key, content) if content else rig.store.delete(key)
    with pytest.raises(error):
        await rig.check(0, window=False)


@pytest.mark.parametrize("memory", [0, 100 << 20])
async def test_reads_work_with_no_room_on_the_disk(tmp_path, nursery, memory):
    rig = Rig(tmp_path, nursery, disk=0, memory=memory)
    for chunk_id in range(4):
        await rig.check(chunk_id)
        await rig.settle()
    assert (len(rig.store.requests), rig.disk.used) == (1 if memory else 4, 0)


async def test_a_damaged_whole_file_is_dropped_and_never_served(tmp_path, nursery):
    rig = Rig(tmp_path, nursery)
    rig.disk.write_file(NO_FILE[0], SIZE, [bytes(SIZE)])
    await rig.check(0)
    assert not rig.disk.has(NO_FILE[0])
