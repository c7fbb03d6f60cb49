"""TLS, connections and the flow of a body, for the S3 and web stores."""

import contextlib
import multiprocessing
import random
import socket
import ssl
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import certifi
import pytest

from cache_tiers.errors import Error, NotFound, Unreachable
from cache_tiers.stores import ranges, transport
from cache_tiers.stores.opener import open_store
from cache_tiers.stores.transport.urllib3_client import Urllib3Client
from tools import servers

DATA = random.Random(3).randbytes(3 << 20)


@pytest.fixture(scope="module")
def secure_minio(make_directory):
    """MinIO over HTTPS. Its URL, and a whole CA bundle that ends with its private authority."""
    home, port = make_directory(), servers.free_port()
    (home / "certs").mkdir()
    (home / "data/casfs").mkdir(parents=True)
    new = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes"
    leaf = "-CA ca.crt -CAkey ca.key -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE"
    for rest in (
        "-subj /CN=ca -keyout ca.key -out ca.crt",
        f"-subj /CN=minio -keyout certs/private.key -out certs/public.crt {leaf}",
    ):
        subprocess.run(f"{new} {rest}".split(), cwd=home, check=True, capture_output=True)
    (home / "bundle").write_bytes(Path(certifi.where()).read_bytes() + (home / "ca.crt").read_bytes())
    command = ["minio", "server", "--quiet", "--address", f"127.0.0.1:{port}", "--certs-dir", "certs", "data"]
    with servers.running(command, home, lambda: servers.accepts(port), servers.MINIO_ENV):
        yield f"https://127.0.0.1:{port}", home / "bundle"


@pytest.fixture
def secure_store(secure_minio, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", secure_minio[0])
    monkeypatch.setenv("AWS_CA_BUNDLE", str(secure_minio[1]))
    store = open_store("s3://casfs/secure")
    store.put("a", DATA)
    return store


@pytest.mark.conda
def test_reads_over_https_do_not_use_pythons_tls(secure_store, monkeypatch):
    monkeypatch.delattr(Urllib3Client, "send")
    with ThreadPoolExecutor(16) as pool:
        assert all(pool.map(lambda start: secure_store.get("a", start) == DATA[start:], range(16)))
    assert [info.size for info in secure_store.list("")] == [secure_store.stat("a").size] == [len(DATA)]
    with pytest.raises(NotFound):
        secure_store.get("absent")


@pytest.mark.conda
def test_reads_leave_pythons_tls_again_after_a_passing_refusal(secure_minio, mock_server, monkeypatch, tmp_path):
    monkeypatch.setattr(transport, "_FALLBACK_SECONDS", 0)
    (bundle := tmp_path / "bundle").write_bytes(Path(certifi.where()).read_bytes())
    sender, url = transport.Transport(str(bundle)), f"{secure_minio[0]}/minio/health/live"
    assert (
        sender.send("GET", f"http://127.0.0.1:{mock_server(lambda request: (200, b'up', {}))}", {}).content(9) == b"up"
    )
    bundle.write_bytes(secure_minio[1].read_bytes())
    assert sender.send("GET", url, {}).status == 200
    monkeypatch.delattr(Urllib3Client, "send")
    assert sender.send("GET", url, {}).status == 200


@pytest.mark.conda
def test_writers_share_one_parse_of_the_bundle(secure_store, monkeypatch):
    monkeypatch.setattr(ssl.SSLContext, "load_verify_locations", lambda *_, **__: pytest.fail("parsed again"))
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda _: secure_store.put("a", DATA), range(8)))


@pytest.mark.conda
def test_an_untrusted_certificate_is_an_outage_until_the_bundle_is_mended(
    secure_store, secure_minio, monkeypatch, tmp_path
):
    bundle = tmp_path / "bundle"
    bundle.write_bytes(Path(certifi.where()).read_bytes())
    monkeypatch.delenv("AWS_CA_BUNDLE")
    (tmp_path / "config").write_text(f"[profile private]\nca_bundle = {bundle}\n")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    (tmp_path / "keys").write_text(
        f"[private]\naws_access_key_id = {servers.ACCESS_KEY}\naws_secret_access_key = {servers.SECRET_KEY}\n"
    )
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "keys"))
    monkeypatch.setenv("AWS_PROFILE", "private")
    store = open_store(secure_store.url, retry=False)
    for call in (store.get, store.stat, lambda key: store.put(key, b"")):
        with pytest.raises(Unreachable, match=r"certificate of https://127.0.0.1:\d+ is not trusted .* AWS_CA_BUNDLE"):
            call("a")
    bundle.write_bytes(secure_minio[1].read_bytes())
    with contextlib.suppress(Unreachable):
        store.get("a")
    assert store.get("a") == DATA


@pytest.mark.conda
@pytest.mark.parametrize(("content", "reason"), [(None, "No such file"), ("hello", "not in PEM format")])
def test_a_bad_bundle_is_named(secure_store, monkeypatch, tmp_path, content, reason):
    if content:
        (tmp_path / "bundle").write_text(content)
    monkeypatch.setenv("AWS_CA_BUNDLE", str(tmp_path / "bundle"))
    with pytest.raises(Error, match=f"cannot load the CA bundle {tmp_path}/bundle: .*{reason}"):
        open_store(secure_store.url).get("a")


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_reads_as_a_data_loaders_worker_does(mock_server):
    store = open_store(f"http://127.0.0.1:{mock_server(lambda request: (200, DATA, {}))}", retry=False)

    def check():
        assert store.get("a") == open_store(store.url).get("a") == DATA

    check()
    child = multiprocessing.get_context("fork").Process(target=check, daemon=True)
    child.start()
    child.join(60)
    assert child.exitcode == 0
    check()


@contextlib.contextmanager
def stream_from(send_body, size):
    """Yield a stream of `size` bytes, and the future of `send_body(socket)`, which writes them."""

    def serve():
        with listener.accept()[0] as connection:
            connection.settimeout(30)
            connection.recv(4096)
            connection.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n" % size)
            return send_body(connection)

    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor(1) as pool:
        store = open_store(f"http://127.0.0.1:{listener.getsockname()[1]}", retry=False)
        with contextlib.closing(store.stream("a")) as pieces:
            yield pieces, pool.submit(serve)


def test_pieces_follow_the_speed_of_the_link():
    def sizes(bytes_per_second):
        pace = ranges.Pace()
        size = pace.first()
        for _ in range(6):
            size = pace.after(size, size / bytes_per_second)
        return size, pace.first()

    assert sizes(90e6) == (1 << 20, 64 << 10)
    assert sizes(2e6) == (pytest.approx(200_000, abs=2), 64 << 10)
    assert sizes(30e3) == (8 << 10, 8 << 10)


def test_a_slow_body_is_handed_on_as_it_arrives():
    taken = threading.Semaphore(0)

    def send(connection):
        for size in (64 << 10, 8 << 10):
            connection.sendall(bytes(size - 1))
            time.sleep(1 if size > 8 << 10 else 0)
            connection.sendall(b"\0")
            assert taken.acquire(timeout=10)

    with stream_from(send, 1 << 30) as (pieces, sender):
        for size in (64 << 10, 8 << 10):
            assert len(next(pieces)) == size
            taken.release()
        sender.result()


def test_little_is_read_ahead_and_closing_drops_the_connection():
    sent = 0

    def send(connection):
        nonlocal sent
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 16)
        with pytest.raises(ConnectionError):
            while True:
                sent += connection.send(bytes(1 << 16))

    with stream_from(send, 1 << 30) as (pieces, sender):
        next(pieces)
        time.sleep(0.3)
        pieces.close()
        sender.result(10)
    assert sent < 8 << 20


def test_a_login_does_not_follow_a_redirect_to_another_server(mock_server):
    other = mock_server(lambda request: (200, str(request.headers["Authorization"]).encode(), {}))

    def respond(request):
        if request.path == "/here":
            return 200, request.headers["Authorization"].encode(), {}
        return 302, b"", {"Location": "/here" if request.path == "/near" else f"http://127.0.0.1:{other}/a"}

    store = open_store(f"http://a:b@127.0.0.1:{mock_server(respond)}", retry=False)
    assert (store.get("near"), store.get("far")) == (b"Basic YTpi", b"None")


def test_a_signed_redirect_is_not_respelled(mock_server):
    signed = "/a%7Eb?signature=%7E%2f~"

    def respond(request):
        return (302, b"", {"Location": signed}) if request.path == "/a" else (200, request.path.encode(), {})

    assert open_store(f"http://127.0.0.1:{mock_server(respond)}", retry=False).get("a") == signed.encode()


def test_the_thread_that_first_used_the_transport_may_end():
    script = """if True:
        import threading, time

        def use():
            import certifi
            from cache_tiers.stores.transport.reqwest_client import ReqwestClient
            ReqwestClient(certifi.where(), None)

        for _ in range(5):
            (thread := threading.Thread(target=use)).start()
            thread.join()
            time.sleep(0.05)  # Its stack is free for the next thread only a moment later.
    """
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stderr) == (0, "")
