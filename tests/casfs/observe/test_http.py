import contextlib
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import msgspec
import pytest
import requests

from casfs.observe import http
from tests.support.stats import sample_stats, serving


def get(address, path, method="GET"):
    return requests.request(method, f"http://{address}{path}", timeout=20)


def connect(address, request=b""):
    host, port = address.split(":")
    client = socket.create_connection((host, int(port)), timeout=20)
    client.sendall(request)
    return client


def test_stats_is_the_document_and_head_has_no_body():
    with serving() as address:
        answer = get(address, "/stats?anything")
        with connect(address, b"HEAD /stats HTTP/1.0\r\n\r\n") as client:
            head = b"".join(iter(lambda: client.recv(4096), b""))
    assert answer.json() == msgspec.to_builtins(sample_stats())
    assert b"Content-Length: %d\r\n" % len(answer.content) in head and head.endswith(b"\r\n\r\n")


def test_health_follows_the_daemon():
    with serving(failures=[["no cache"], []].pop) as address:
        answers = [get(address, "/healthz") for _ in range(2)]
    assert [(each.status_code, each.text) for each in answers] == [(200, "ok\n"), (503, "unhealthy\nno cache\n")]


@pytest.mark.parametrize(
    ("request_bytes", "status"),
    [
        (b"POST /stats HTTP/1.1\r\n\r\n", 405),
        (b"DELETE / HTTP/1.1\r\n\r\n", 405),
        (b"GET /../http.py HTTP/1.1\r\n\r\n", 404),
        (b"\x16\x03\xff\r\n\r\n", 400),
        (b"GET /".ljust(http.MAX_REQUEST_BYTES + 1, b"a"), 431),
    ],
    ids=lambda value: value if isinstance(value, int) else "",
)
def test_anything_else_is_refused(request_bytes, status):
    with serving() as address, connect(address, request_bytes) as client:
        assert client.recv(12).endswith(b" %d" % status)


def test_a_failure_costs_one_answer():
    with serving(stats=[sample_stats()].pop) as address:
        paths = ["/stats", "/stats", "/healthz"]
        assert [get(address, path).status_code for path in paths] == [200, 500, 200]


def test_stalled_clients_take_no_thread_and_keep_nobody_out():
    with serving() as address, contextlib.ExitStack() as stack:
        threads = threading.active_count()
        for _ in range(100):
            stack.enter_context(connect(address, b"GET /stats HT"))
        assert get(address, "/metrics").ok
        assert threading.active_count() <= threads


@pytest.mark.slow
def test_clients_above_the_limit_wait_until_idle_ones_are_dropped(monkeypatch):
    monkeypatch.setattr(http, "MAX_CLIENTS", 6)
    monkeypatch.setattr(http, "IDLE_SECONDS", 1)
    with serving() as address, contextlib.ExitStack() as stack:
        stalled = [stack.enter_context(connect(address, b"GET /stats HT")) for _ in range(6)]
        assert get(address, "/healthz").ok
        assert stalled[0].recv(1) == b""


def test_an_answer_that_nobody_reads_holds_up_no_other():
    stats = sample_stats()
    stats.images[0].name = "x" * 12_000_000  # more than the sockets' buffers take
    with serving(lambda: stats) as address, connect(address, b"GET /stats HTTP/1.1\r\n\r\n") as idle:
        assert idle.recv(1) == b"H"
        assert get(address, "/stats").json()["images"][0]["name"] == stats.images[0].name


def test_waiting_clients_share_one_document_and_do_not_hold_up_health():
    calls, release = [], threading.Event()

    def slow_stats():
        calls.append(None)
        release.wait()
        return sample_stats()

    with serving(slow_stats) as address, contextlib.ExitStack() as stack:
        stack.callback(release.set)
        clients = [stack.enter_context(connect(address, b"GET /stats HTTP/1.1\r\n\r\n")) for _ in range(6)]
        assert get(address, "/healthz").ok
        release.set()
        assert {client.recv(12) for client in clients} == {b"HTTP/1.1 200"}
    assert len(calls) <= 2


def test_leaving_does_not_wait_for_the_daemon_and_the_next_server_takes_over_the_socket():
    def stuck():
        entered.set()
        release.wait()
        return []

    entered, release = threading.Event(), threading.Event()
    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor() as pool:
        address = f"127.0.0.1:{listener.getsockname()[1]}"
        with http.serve(listener, sample_stats, stuck):
            pool.submit(get, address, "/healthz")
            entered.wait()
        release.set()
        queued = pool.submit(get, address, "/healthz")
        with http.serve(listener, sample_stats, list):
            assert queued.result().ok
