"""The benchmark's store server and its inputs. A fault in them would give wrong figures and no error."""

import contextlib
import ssl
import sys
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest
import safetensors

from tools import servers
from tools.bench.commands import run
from tools.bench.gil import GilMeter
from tools.bench.links import make_certificates
from tools.bench.synthetic import write_weights

BODY = bytes(range(256)) * 8192


@pytest.fixture
def serve(tmp_path):
    """Start sendstore over HTTPS, and give its link and a function that opens one of its objects."""
    certificates = make_certificates(tmp_path / "certificates")
    (tmp_path / "bucket").mkdir()
    (tmp_path / "bucket/body").write_bytes(BODY)
    https = urllib.request.HTTPSHandler(context=ssl.create_default_context(cafile=certificates.bundle))
    opener = urllib.request.build_opener(https, urllib.request.ProxyHandler({}))
    with contextlib.ExitStack() as stack:

        def start(*options):
            link = stack.enter_context(
                servers.sendstore(tmp_path / "link", tmp_path, f"--tls={certificates.server}", *options)
            )

            def request(key, **arguments):
                return opener.open(urllib.request.Request(f"https://{link.address}/bucket/{key}", **arguments))

            return link, request

        yield start


def test_what_every_connection_carries_is_counted(serve):
    link, request = serve("--writable")
    request("new/key", data=b"0123456789", method="PUT").close()

    with request("new/key", headers={"Range": "bytes=2-4"}) as part, request("body") as whole:
        assert (part.read(), whole.read()) == (b"234", BODY)
    assert link.take_counts() == servers.Traffic(3, 3 + len(BODY))


def test_a_small_reply_does_not_queue_behind_long_ones_on_a_slow_link(serve):
    link, request = serve("--total-mbs=0.2")
    with ThreadPoolExecutor(3) as pool, contextlib.ExitStack() as stack:
        for response in pool.map(request, ["body"] * 3):
            stack.enter_context(response).read(1)
        with request("body", headers={"Range": "bytes=0-9999"}) as small:
            assert small.read() == BODY[:10_000]
        assert link.take_counts().bytes < len(BODY) / 2


def test_only_the_chosen_connection_crawls(serve):
    link, request = serve("--crawl=1", "--crawl-mbs=0.01")
    with request("body") as crawling:
        crawling.read(1)
        with request("body") as usual:
            assert usual.read() == BODY
        assert link.take_counts().bytes < len(BODY) * 1.5


def test_synthetic_weights_are_normal_and_do_not_repeat(tmp_path):
    write_weights(tmp_path / "model.safetensors", "seed", 2)

    tensors = [tensor for _, tensor in safetensors.deserialize((tmp_path / "model.safetensors").read_bytes())]
    first, second = ((numpy.frombuffer(each["data"], "<u2").astype("u4") << 16).view("f4") for each in tensors)
    assert [each["dtype"] for each in tensors] == ["BF16", "BF16"]
    assert (second.mean(), second.std()) == pytest.approx((0, 0.02), abs=1e-4)
    assert (first == second).mean() < 0.05


def test_the_gil_meter_counts_python_code_and_not_work_that_releases_the_lock(tmp_path):
    meter = GilMeter(tmp_path)
    script = """
import hashlib, os, sys, threading, time

def held():
    time.sleep(0.001)  # The time is added when the lock is dropped.
    return int.from_bytes(open(os.environ["GIL_METER"], "rb").read(), sys.byteorder) / 1e9

def share(work):
    def repeat():
        while time.thread_time() < 0.1:
            work()
    before, cpu = held(), time.process_time()
    threads = [threading.Thread(target=repeat) for _ in range(2)]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    return (held() - before) / (time.process_time() - cpu)

data = bytes(4 << 20)
print(share(lambda: sum(range(10_000))), share(lambda: hashlib.sha256(data)))
"""
    python, hashing = map(float, run(sys.executable, "-c", script, env=meter.env).output.split())
    assert 0.8 < python <= 1.01 and hashing < 0.2 and meter.seconds() > 0.15
