"""The shared tier on a real Valkey."""

import os
import random
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from types import SimpleNamespace

import pytest
import redis
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from cache_tiers import shared
from cache_tiers.errors import Damaged, NotFound
from cache_tiers.shared.tier import BLOCK, LEASE, SharedTier, Tally, block_key
from cache_tiers.stores.directory import DirectoryStore
from tools import servers

KEY = "packs/aa/aa"
PACK = random.Random(0).randbytes(40 * BLOCK + 1234)


def read(tier, store, start, length, known_size=None):
    """Check that a range comes out right, and return what it cost."""
    tally = Tally()
    known_size = len(PACK) if known_size is None else known_size
    data = b"".join(tier.stream(store, KEY, start, length, known_size=known_size, tally=tally))
    assert len(data) == length and PACK.startswith(data, start)
    return tally


@pytest.fixture(scope="module")
def store(make_directory):
    store = DirectoryStore(make_directory())
    store.put(KEY, PACK)
    return store


@pytest.fixture
def make_tier():
    with ExitStack() as stack:
        yield lambda url: stack.enter_context(closing(SharedTier(url)))


@pytest.fixture(scope="module")
def server(make_directory):
    with servers.valkey(make_directory()) as server:
        yield server


@pytest.fixture
def admin(server):
    with redis.Redis("127.0.0.1", server.port) as client:
        client.flushall()
        yield client


@pytest.fixture
def tier(server, admin, make_tier):
    return make_tier(f"redis://{server.address}")


def test_a_whole_object_is_shared_and_never_trusted(tier, store, admin, tmp_path):
    def decode(data):
        if data != PACK:
            raise Damaged("wrong bytes")
        return "decoded"

    assert tier.load(store, KEY, decode) == "decoded"
    zeros = DirectoryStore(tmp_path)
    zeros.put(KEY, bytes(len(PACK)))
    assert tier.load(zeros, KEY, decode) == "decoded"
    admin.set(block_key(KEY, 3), bytes(BLOCK))
    assert tier.load(store, KEY, decode) == "decoded"
    assert not admin.exists(block_key(KEY, 3))
    with pytest.raises(NotFound):
        tier.load(store, "packs/bb/bb", decode)


def test_a_range_is_fetched_once_in_whole_blocks(tier, store):
    assert read(tier, store, 100, 3 * BLOCK) == Tally(store_bytes=4 * BLOCK, store_requests=1)
    assert read(tier, store, 7, 4 * BLOCK - 7) == Tally(shared_bytes=4 * BLOCK - 7)
    assert read(tier, store, 5, 0) == Tally()


def test_each_run_of_missing_blocks_is_one_request(tier, store):
    read(tier, store, 3 * BLOCK, 2 * BLOCK)
    assert read(tier, store, 0, 8 * BLOCK) == Tally(2 * BLOCK, 6 * BLOCK, store_requests=2)


def test_a_short_last_block_serves_what_it_has_and_grows(tier, store):
    assert read(tier, store, 0, 10, known_size=100).store_bytes == 100
    assert read(tier, store, 50, 50) == Tally(shared_bytes=50)
    assert read(tier, store, 50, 51).store_bytes == BLOCK
    assert read(tier, store, 0, 10, known_size=100) == Tally(shared_bytes=10)


OFFSETS = st.builds(
    lambda block, off: min(max(block * BLOCK + off, 0), len(PACK)), st.integers(0, 41), st.integers(-2, 2)
)


@settings(max_examples=20, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.lists(OFFSETS, min_size=3, max_size=3).map(sorted), max_size=4))
def test_any_ranges_give_the_stores_bytes(tier, store, admin, ranges):
    admin.flushall()
    for start, end, known_size in ranges:
        tally = read(tier, store, start, end - start, known_size=known_size)
        assert tally.shared_bytes <= end - start <= tally.shared_bytes + tally.store_bytes


def test_values_expire_and_their_keys_have_a_version(server, admin, make_tier, store):
    read(make_tier(f"valkey://{server.address}/0?ttl=600"), store, 17 * BLOCK, 1)
    assert admin.keys() == [b"casfs:1:{packs/aa/aa:1}:17"]
    assert 500 < admin.ttl(block_key(KEY, 17)) <= 600


def test_twelve_nodes_together_draw_each_block_once(server, admin, make_tier, store):
    together = threading.Barrier(12)

    def node(number):
        tier, chance = make_tier(f"redis://{server.address}?timeout=10"), random.Random(number)
        together.wait()
        start = chance.randrange(8 * BLOCK) if number else 0
        return read(tier, store, start, len(PACK) - start)

    with ThreadPoolExecutor(12) as pool:
        assert sum(tally.store_bytes for tally in pool.map(node, range(12))) == len(PACK)


def test_a_node_waits_for_the_one_that_holds_the_lease(tier, store, admin):
    holder = tier.stream(store, KEY, 0, 3 * BLOCK, known_size=len(PACK), tally=Tally())
    next(holder)
    with ThreadPoolExecutor() as pool:
        waiter = pool.submit(read, tier, store, 0, 4 * BLOCK)
        # It fetches the block that nobody holds before it waits.
        servers.wait_until(lambda: admin.strlen(block_key(KEY, 3)), "the waiter's own block")
        assert not waiter.done()
        assert b"".join(holder) == PACK[BLOCK : 3 * BLOCK]
        assert waiter.result() == Tally(3 * BLOCK, BLOCK, 1)


@pytest.mark.parametrize("expiry", [100, None], ids=["a dead node", "a lease that never ends"])
def test_a_lease_that_brings_nothing_is_overtaken(tier, store, admin, monkeypatch, expiry):
    monkeypatch.setattr(shared.tier, "FILL_TIMEOUT", 600 if expiry else 0.1)
    admin.set(block_key(KEY, 1), b"", px=expiry)
    assert read(tier, store, 0, 3 * BLOCK).store_bytes == 3 * BLOCK
    assert read(tier, store, 0, 3 * BLOCK).store_bytes == 0


def test_a_slow_fetch_renews_its_leases(tier, store, admin, monkeypatch):
    with closing(tier.stream(store, KEY, 0, 3 * BLOCK, known_size=0, tally=Tally())) as pieces:
        next(pieces)
        admin.persist(block_key(KEY, 2))
        monkeypatch.setattr(shared.tier, "time", SimpleNamespace(monotonic=lambda: time.monotonic() + LEASE / 2))
        next(pieces)
        assert 0 < admin.ttl(block_key(KEY, 2)) <= LEASE < admin.ttl(block_key(KEY, 1))


def test_the_stores_failure_is_raised_and_frees_the_leases(tier, store, admin):
    with pytest.raises(NotFound):
        list(tier.stream(store, "packs/none", 0, 3 * BLOCK, known_size=0, tally=Tally()))
    assert admin.keys() == []
    assert tier.available


def test_a_reader_that_stops_frees_its_leases(tier, store, admin):
    with closing(tier.stream(store, KEY, 0, 3 * BLOCK, known_size=0, tally=Tally())) as pieces:
        next(pieces)
    assert admin.keys() == [block_key(KEY, 0).encode()]


def test_values_of_the_wrong_shape_are_replaced(tier, store, admin):
    admin.set(block_key(KEY, 0), b"short")
    admin.rpush(block_key(KEY, 1), b"a list")
    assert read(tier, store, 0, 2 * BLOCK) == Tally(0, 2 * BLOCK, 1)
    assert read(tier, store, 0, 2 * BLOCK) == Tally(2 * BLOCK)


def test_wrong_bytes_keep_their_length_and_can_be_forgotten(tier, store, admin):
    read(tier, store, 0, 3 * BLOCK)
    admin.set(block_key(KEY, 1), bytes(20 * BLOCK))
    data = b"".join(tier.stream(store, KEY, 0, 3 * BLOCK, known_size=0, tally=Tally()))
    assert data == PACK[:BLOCK] + bytes(BLOCK) + PACK[2 * BLOCK : 3 * BLOCK]
    tier.forget(KEY, BLOCK + 5, 10)
    assert read(tier, store, 0, 3 * BLOCK) == Tally(2 * BLOCK, BLOCK, 1)


def test_a_full_server_still_serves_what_it_has(short_path, make_tier, store):
    with servers.valkey(short_path) as server, redis.Redis("127.0.0.1", server.port) as admin:
        tier = make_tier(f"redis://{server.address}")
        read(tier, store, 0, BLOCK)
        admin.config_set("maxmemory", 1)
        assert read(tier, store, 0, 3 * BLOCK) == Tally(BLOCK, 2 * BLOCK, 1)
        assert tier.available


def test_a_cluster_spreads_a_pack_and_survives_a_lost_server(make_directory, make_tier, store):
    with ExitStack() as stack:
        admins = []
        for slots in (range(8192), range(8192, 16384)):
            bus = servers.free_port()
            options = ["--cluster-enabled", "yes", "--cluster-port", bus, "--requirepass", "secret"]
            rights = "+set +getrange +exists +pexpire +del +ping +command +cluster|slots +asking"
            options += f"--user casfs on >least ~casfs:* {rights}".split()
            server = stack.enter_context(servers.valkey(make_directory(), *options))
            admins.append(stack.enter_context(redis.Redis("127.0.0.1", server.port, password="secret")))
            admins[-1].cluster("addslots", *slots)
            admins[0].cluster("meet", "127.0.0.1", server.port, bus)
        servers.wait_until(lambda: all(each.cluster("info")["cluster_state"] == "ok" for each in admins), "the cluster")

        tier = make_tier(f"redis://casfs:least@{server.address}")
        assert read(tier, store, 0, len(PACK)) == Tally(0, len(PACK), 2)
        assert all(each.dbsize() for each in admins)
        tier.forget(KEY, 15 * BLOCK, 2 * BLOCK)
        assert read(tier, store, 0, len(PACK)) == Tally(len(PACK) - 2 * BLOCK, 2 * BLOCK, 1)
        os.kill(admins[0].info()["process_id"], signal.SIGKILL)
        read(tier, store, 0, len(PACK))
        assert not tier.available


@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGSTOP])
def test_a_server_lost_midway_is_passed_over_until_it_is_back(make_directory, make_tier, store, stop):
    with ExitStack() as stack:
        server = stack.enter_context(servers.valkey(make_directory()))
        with redis.Redis("127.0.0.1", server.port) as admin:
            pid = admin.info()["process_id"]
        tier = make_tier(f"redis://{server.address}")
        pieces = tier.stream(store, KEY, 0, len(PACK), known_size=0, tally=Tally())
        first = next(pieces)
        os.kill(pid, stop)
        assert first + b"".join(pieces) == PACK
        assert read(tier, store, 5, 100) == Tally(store_bytes=100, store_requests=1)
        tier.forget(KEY, 0, 100)
        assert (tier.available, tier.outages) == (False, 1)

        if stop == signal.SIGSTOP:
            os.kill(pid, signal.SIGCONT)
        else:
            stack.enter_context(servers.valkey(make_directory(), port=server.port))
        servers.wait_until(lambda: tier.available, "the probe")
        read(tier, store, 35 * BLOCK, 100)
        assert read(tier, store, 35 * BLOCK, 100) == Tally(shared_bytes=100)
