"""Backends classify what goes wrong, and the retrying store gets past it."""

import random

import pytest

from cache_tiers.errors import NotFound, Unavailable, Unreachable
from cache_tiers.retry import RetryPolicy
from cache_tiers.stores.base import PIECE
from cache_tiers.stores.opener import open_store
from cache_tiers.stores.retrying import RetryingStore
from cache_tiers.stores.transport import base as transport
from tools.faults import Fault
from tools.servers import free_port

DATA = random.Random(2).randbytes(8 * PIECE)
QUICK = RetryPolicy(failing=20, first_wait=0.001, longest_wait=0.01)
PASSING = [Fault.ERROR, Fault.THROTTLE, Fault.TOO_MANY, Fault.CONFLICT, Fault.RESET, Fault.LOST_ANSWER, Fault.CUT]


def test_a_backend_makes_one_attempt(behind_proxy):
    store, proxy, writer = behind_proxy
    writer.put("a", DATA)
    # S3's first successful GET changes how the later ones are made.
    for _ in range(2):
        for fault in PASSING:
            proxy.requests.clear()
            proxy.script.append(fault)
            with pytest.raises(Unavailable, match=r"^cannot read a in the store [^\n]*$"):
                store.get("a", 10, 2 * PIECE)
            assert proxy.count() == 1
        assert store.get("a", 0, 1) == DATA[:1]


def test_a_range_answered_with_200_gives_the_right_bytes(behind_proxy):
    store, proxy, writer = behind_proxy
    writer.put("a", DATA)
    store.get("ready")
    proxy.rates = {Fault.IGNORE_RANGE: 1}
    assert store.get("a", PIECE + 3, PIECE + 5) == DATA[PIECE + 3 : 2 * PIECE + 8]
    assert store.get("a", 0, 7) == DATA[:7]
    assert store.get("a", 9) == DATA[9:]
    assert proxy.bytes_sent > 3 * len(DATA)


def test_connections_are_reused_and_an_abandoned_body_reaches_no_later_request(behind_proxy):
    store, proxy, writer = behind_proxy
    writer.put("a", DATA)
    for start in range(10):
        store.get("a", start, 2 * PIECE)
        with pytest.raises(NotFound):
            store.get("absent")
    # A connection goes back to the pool on another thread, so the next request may come too soon for it.
    assert proxy.connections <= 4
    for _ in range(4):
        pieces = store.stream("a")
        next(pieces)
        pieces.close()
    assert store.get("a", 5, 5) == DATA[5:10]


def test_a_broken_body_is_resumed(behind_proxy):
    store, proxy, writer = behind_proxy
    writer.put("a", DATA)
    proxy.script.extend([Fault.CUT, Fault.THROTTLE, Fault.CUT])
    assert b"".join(RetryingStore(store, QUICK).stream("a")) == DATA
    first, *resumed = (request.range for request in proxy.requests)
    starts = [int(each.removeprefix("bytes=").removesuffix("-")) for each in resumed]
    assert first is None and len(starts) == 3
    assert 0 < starts[0] == starts[1] < starts[2] <= 6 * PIECE


def test_a_whole_document_is_read_again_from_its_start(behind_proxy):
    store, proxy, writer = behind_proxy
    writer.put("a", DATA)
    proxy.script.append(Fault.CUT)
    assert RetryingStore(store, QUICK).get("a") == DATA
    assert [request.range for request in proxy.requests] == [None, None]


def test_half_of_all_requests_failing_changes_no_result(behind_proxy):
    inner, proxy, writer = behind_proxy
    store = RetryingStore(inner, QUICK)
    proxy.rates = dict.fromkeys(PASSING, 0.07)
    for number in range(12):
        (store if inner.url.startswith("s3") else writer).put(f"k/{number}", DATA[number:PIECE])
        assert store.get(f"k/{number}", 7, 9000) == DATA[number + 7 : number + 9007]
        assert store.stat(f"k/{number}").size == PIECE - number
        if inner.url.startswith("s3"):
            assert len(list(store.list("k/"))) == number + 1
    assert sum(request.fault is not None for request in proxy.requests) > 10


def test_a_missing_key_is_not_retried_and_an_outage_is_not_a_missing_key(behind_proxy):
    inner, proxy, _ = behind_proxy
    store = RetryingStore(inner, RetryPolicy(failing=0.3, first_wait=0.01))
    with pytest.raises(NotFound):
        store.get("a")
    assert proxy.count() == 1
    proxy.down = True
    with pytest.raises(Unavailable, match="gave up after"):
        store.get("ready")
    proxy.down = False
    assert store.get("ready") == b"ready"


def test_a_stalled_answer_times_out(monkeypatch, behind_proxy):
    store, proxy, _ = behind_proxy
    monkeypatch.setattr(transport, "READ_TIMEOUT", 0.1)
    proxy.script.append(Fault.STALL)
    with pytest.raises(Unavailable, match="timed out"):
        store.get("ready")


@pytest.mark.parametrize("url", ["s3://bucket", "http://user:hunter2@{address}/x?token=hunter2"])
def test_a_store_that_refuses_connections_is_given_up_early(url, monkeypatch):
    address = f"127.0.0.1:{free_port()}"
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://{address}")
    store = RetryingStore(open_store(url.format(address=address), retry=False), RetryPolicy(1000, unreachable=0.2))
    with pytest.raises(Unreachable, match=f"cannot connect to http://{address} .*Connection refused") as caught:
        store.get("a")
    assert "hunter2" not in str(caught.value) + store.url
