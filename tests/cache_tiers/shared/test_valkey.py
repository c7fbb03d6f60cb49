"""Reaching the shared cache: URLs, passwords, TLS and deadlines."""

import contextlib
import socket
import subprocess
import sys
import threading
from urllib.parse import quote

import pytest
from structlog.testing import capture_logs

from cache_tiers.errors import Error
from cache_tiers.shared.valkey import Valkey, parse_url
from tools import servers

PASSWORD = "s3cret/@#?%"


def echo(url):
    """Return the replies to a write and a read, and what was logged."""
    with capture_logs() as logs, contextlib.closing(Valkey(parse_url(url))) as server:
        return server.run([("SET", "casfs:k", "v"), ("GETRANGE", "casfs:k", 0, 9)]), str(logs)


@pytest.fixture(scope="module")
def guarded(make_directory):
    """A server with TLS beside its plain port, and the user that docs/shared-cache.md recommends."""
    directory, tls_port = make_directory(), servers.free_port()
    request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key.pem -out cert.pem"
    names = ["-subj", "/CN=cache", "-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run([*request.split(), *names], cwd=directory, check=True, capture_output=True)
    options = f"--tls-port {tls_port} --tls-cert-file cert.pem --tls-key-file key.pem --tls-ca-cert-file cert.pem"
    options += f" --requirepass other --user casfs on >{PASSWORD} ~casfs:* +set +getrange +exists +pexpire +del"
    options += " --user reader on >reads ~casfs:* +getrange"
    with servers.valkey(directory, *options.split()) as server:
        yield server, tls_port, directory


def test_a_user_and_password(guarded):
    assert echo(f"redis://casfs:{quote(PASSWORD, safe='')}@{guarded[0].address}") == ([True, b"v"], "[]")


@pytest.mark.parametrize("credentials", ["", ":s3cret@", "casfs:s3cret@"])
def test_a_wrong_password_is_logged_without_it(guarded, credentials):
    replies, logs = echo(f"redis://{credentials}{guarded[0].address}")
    assert replies is None
    assert f"redis://{guarded[0].address}" in logs and "s3cret" not in logs
    assert "auth" in logs.lower() or "password" in logs


def test_a_refused_command_is_logged_and_the_others_work(guarded):
    replies, logs = echo(f"redis://reader:reads@{guarded[0].address}")
    assert isinstance(replies[0], Exception) and isinstance(replies[1], bytes)
    assert "no permissions" in logs


def test_a_server_that_quotes_the_password_does_not_get_it_logged(short_path):
    with servers.valkey(short_path, "--rename-command", "AUTH", "") as server:
        replies, logs = echo(f"redis://:s3cret@{server.address}")
    assert replies is None and "***" in logs and "s3cret" not in logs


def test_tls_checks_the_certificate_and_the_name(guarded):
    _, port, directory = guarded
    own = f"timeout=5&ssl_certfile={directory}/cert.pem&ssl_keyfile={directory}/key.pem"
    trusted = f"{own}&ssl_ca_certs={directory}/cert.pem"
    assert echo(f"rediss://:other@127.0.0.1:{port}?{trusted}") == ([True, b"v"], "[]")
    for url in (f"rediss://:other@127.0.0.1:{port}?{own}", f"valkeys://:other@localhost:{port}?{trusted}"):
        replies, logs = echo(url)
        assert replies is None and "CERTIFICATE_VERIFY_FAILED" in logs


def test_a_server_that_trickles_cannot_hold_a_reader():
    done = threading.Event()

    def trickle():
        with listener.accept()[0] as connection, contextlib.suppress(OSError):
            connection.sendall(b"$1000000\r\n")
            while not done.wait(0.005):
                connection.sendall(b"x")

    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=trickle)
        thread.start()
        replies, logs = echo(f"redis://127.0.0.1:{listener.getsockname()[1]}?timeout=0.2")
        done.set()
        thread.join()
    assert replies is None and "passing over" in logs


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("", "not of the form"),
        ("cache:6379", "not of the form"),
        ("http://:s3cret@cache", "not of the form"),
        ("redis://:s3cret@", "not of the form"),
        ("redis://user:s3cret/x@cache", "percent-encode"),
        ("redis://user:1/s3cret@cache", "percent-encode"),
        ("redis://user:1#s3cret@cache", "percent-encode"),
        ("redis://user:1?s3cret@cache", "percent-encode"),
        ("redis://cache?password=s3cret", "unknown option"),
        ("redis://cache?ssl_ca_certs=/s3cret", "with rediss://"),
        ("rediss://cache?ssl_ca_certs=/s3cret", "ssl_ca_certs does not name a file"),
        ("redis://cache?ttl=s3cret", "ttl must be a number"),
        ("redis://cache?timeout=nan", "timeout must be a number"),
    ],
)
def test_a_bad_url_is_refused_without_being_repeated(url, cause):
    with pytest.raises(Error, match=cause) as refusal:
        parse_url(url)
    assert "s3cret" not in str(refusal.value)


def test_a_missing_client_library_is_named():
    program = "import sys; sys.modules['redis'] = None; import cache_tiers.shared.valkey"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stderr.splitlines()[-1].endswith(
        "Unsupported: a shared cache needs redis-py: run `pip install 'casfs[shared-cache]'`"
    )
