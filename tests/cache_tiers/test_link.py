"""The scheduler of a link: who goes first, what is sent again, and what gives way."""

import itertools
import time

import pytest
import trio

from cache_tiers.digest import digest_of
from cache_tiers.fetch.bandwidth import FEWEST, FIRST, Bandwidth
from cache_tiers.fetch.requests import Priority
from tests.cache_tiers.test_downloads import DATA, FILE, content_of, download, whole
from tests.cache_tiers.test_tiers import CHUNKS, SIZE, Rig, gate, held_by  # noqa: F401


def crawling(gate):  # noqa: F811
    def answer(data):
        for start in range(0, len(data), 1024):
            yield data[start : start + 1024]
            gate.wait(0.05)

    return answer


async def until(condition):
    with trio.fail_after(30):
        while not condition():
            await trio.sleep(0.01)


def slow_link(rig):
    rig.tiers.network.link(rig.origin).bandwidth.rate = 1e6


async def test_on_a_slow_link_a_download_keeps_little_under_way_and_a_read_goes_before_it(tmp_path, nursery, gate):  # noqa: F811
    rig = Rig(tmp_path, nursery)
    slow_link(rig)
    rig.store.script = [held_by(gate)] * 2
    nursery.start_soon(download, rig, content_of(range(40))[0])
    await until(lambda: not rig.store.script)
    await rig.check(45, window=False)
    assert [length for _, length in rig.store.requests[:3]] == [SIZE] * 3
    assert rig.tiers.network.busy and not rig.tiers.local.holds(digest_of(CHUNKS[5]))


async def test_prefetch_that_has_outgrown_the_link_gives_way_to_a_reader_and_goes_on_later(tmp_path, nursery, gate):  # noqa: F811
    rig = Rig(tmp_path, nursery)
    rig.store.script = [held_by(gate)] * 3
    requests = rig.tiers.fetch(rig.origin, range(32), Priority.PROFILE)
    await until(lambda: len(rig.store.script) == 1)
    slow_link(rig)
    rig.store.script *= 10
    nursery.start_soon(rig.check, 40)
    await until(lambda: not any(request.started for request in requests))
    gate.set()
    await rig.settle()
    assert all(rig.tiers.local.holds(digest_of(chunk)) for chunk in CHUNKS[:32])


async def test_two_connections_that_crawl_are_replaced(tmp_path, nursery, gate):  # noqa: F811
    rig = Rig(tmp_path, nursery)
    rig.store.script = [crawling(gate)] * 2
    with trio.fail_after(60):  # Each would take 150 s.
        await download(rig)
    assert whole(rig) == DATA and rig.counters.hedges >= 2


async def test_a_disk_that_stalls_is_not_blamed_on_the_connection(tmp_path, nursery, monkeypatch):
    rig = Rig(tmp_path, nursery)
    write = rig.disk.partials.write
    rig.store.script = [lambda data: [data[:SIZE], data[SIZE:]]] * 4
    monkeypatch.setattr(rig.disk.partials, "write", lambda *args: time.sleep(1) or write(*args))
    await download(rig)
    assert rig.disk.has(FILE.digest) and rig.counters.hedges == 0


@pytest.mark.parametrize("rate", [2e6, 12e6, 250e6, 1250e6])
def test_the_window_is_a_fraction_of_a_second_of_the_link(rate):
    bandwidth = Bandwidth()
    bandwidth.answered(0.03)
    bandwidth.delivered(int(rate), seconds=1, flowing=0.97)
    assert 0.1 < bandwidth.window / rate < 0.3


def test_a_short_request_raises_the_estimate_but_does_not_lower_it():
    bandwidth = Bandwidth()
    bandwidth.delivered(10_000_000, seconds=0.05, flowing=0.02)
    bandwidth.delivered(1000, seconds=0.05, flowing=0.02)
    assert bandwidth.rate == pytest.approx(200e6)


@pytest.mark.parametrize("enough", [3, 14, 24])
def test_connections_settle_near_the_number_that_fills_the_link(enough):
    bandwidth, values = Bandwidth(), []
    for now in itertools.islice(itertools.count(), 60):
        bandwidth.probe(now, backlog=True)
        bandwidth.received += min(bandwidth.connections, enough) * 45_000_000
        values.append(bandwidth.connections)
    assert values[0] == FIRST and all(0.7 * enough <= each <= max(2 * enough, FEWEST) for each in values[30:])
