"""Against docker-registry, and through a front that misbehaves as real registries and networks do."""

import base64
import contextlib
import gzip
import http.client
import http.server
import json
import random
import shutil
import socket
import ssl
import threading
import time
import traceback
from urllib.parse import parse_qs, urlsplit

import pytest
import zstandard

from cache_tiers.errors import Damaged, Denied, Error, NotFound, Unavailable
from indexer.sources.throttling import stated_wait
from tests.indexer.sources.reading import describe, read_source, read_tar, run, skopeo_copy
from tests.indexer.sources.test_saved import write_list
from tests.support.layers import file, layer, oci_image, push
from tools import servers

TAR = layer(file("noise", random.Random(0).randbytes(300_000)))
EXPECTED = [read_tar(TAR)]
HTPASSWD = "me:$2y$04$Cmkv5bIWRPVg0htfu7pQRe6GxAEtXV.P9cn.mZMfL8D6gutkRszem"  # me:hunter2
BASIC = "Basic " + base64.b64encode(b"me:hunter2").decode()


@pytest.fixture(scope="module")
def image(make_directory):
    return oci_image(make_directory() / "img", TAR)


@pytest.fixture(scope="module")
def pushed(image, registry):
    return push(image, registry, "sources/app:1")


@pytest.fixture(scope="module")
def keys(make_directory):
    folder = make_directory()
    subject = ["-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1"]
    run(
        "openssl",
        "req",
        "-x509",
        "-nodes",
        "-newkey",
        "rsa:2048",
        *subject,
        "-keyout",
        "key",
        "-out",
        "ca.crt",
        cwd=folder,
    )
    return folder


def login(tmp_path, address, **fields):
    path = tmp_path / "auth.json"
    path.write_text(json.dumps({"auths": {address: fields or {"username": "me", "password": "hunter2"}}}))
    return path


class Handler(http.server.BaseHTTPRequestHandler):
    def handle(self):
        if self.rfile.peek(1)[:1] == b"\x16":  # A TLS handshake, which has no line end to wait for.
            self.wfile.write(b"HTTP/1.0 400 Bad Request\r\n\r\n")
        else:
            super().handle()

    def do_GET(self):
        self.server.respond(self)

    do_POST = do_CONNECT = do_GET

    def log_message(self, *args):
        pass

    def reply(self, status, body=b"", headers=None, cut=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            if value is not None:
                self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body[:cut])


@pytest.fixture
def serve():
    with contextlib.ExitStack() as stack:

        def start(respond):
            server = stack.enter_context(http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler))
            server.respond = respond
            threading.Thread(target=server.serve_forever, args=[0.01]).start()
            stack.callback(server.shutdown)
            return f"127.0.0.1:{server.server_port}"

        yield start


@pytest.fixture
def upstream(registry, pushed):
    """Return the real registry's status, body and Content-Range for a request."""

    def fetch(request, honour=("Accept", "Range")):
        with contextlib.closing(http.client.HTTPConnection(registry.address)) as connection:
            headers = {name: request.headers[name] for name in honour if name in request.headers}
            connection.request("GET", urlsplit(request.path).path, headers=headers)
            response = connection.getresponse()
            return response.status, response.read(), {"Content-Range": response.getheader("Content-Range")}

    return fetch


def test_plain_http_on_loopback(pushed):
    assert read_source(pushed) == read_source(f"docker://{pushed}", plain_http=True) == EXPECTED
    assert describe(pushed)[0] == pushed


def test_by_digest(pushed):
    digest = run("skopeo", "inspect", "--tls-verify=false", "--format={{.Digest}}", f"docker://{pushed}").decode()
    assert read_source(f"{pushed.removesuffix(':1')}@{digest.strip()}") == EXPECTED


def test_docker_media_types_and_lists(registry, tmp_path):
    reference = f"{registry.address}/sources/multi:1"
    source, _ = write_list(tmp_path, "s390x", "riscv64")
    skopeo_copy("--all", "--format=v2s2", "--dest-tls-verify=false", source, f"docker://{reference}")
    assert describe(reference, all_platforms=True)[1] == ["linux/s390x", "linux/riscv64"]
    assert read_source(reference, platform="riscv64") == read_source(source, platform="riscv64")


def test_a_missing_image(pushed):
    with pytest.raises(NotFound, match=f"no image {pushed}x"):
        describe(pushed + "x")


def test_nobody_listens():
    with pytest.raises(Unavailable, match="Connection refused"):
        describe(f"127.0.0.1:{servers.free_port()}/app")


def test_tls_and_basic_auth(image, keys, tmp_path):
    (tmp_path / "htpasswd").write_text(HTPASSWD)
    config = {
        "auth": {"htpasswd": {"realm": "test", "path": str(tmp_path / "htpasswd")}},
        "http": {"tls": {"certificate": str(keys / "ca.crt"), "key": str(keys / "key")}},
    }
    with servers.registry(tmp_path / "registry", config) as server:
        reference = f"{server.address}/app:1"
        auth_file = tmp_path / "saved.json"
        run(
            "skopeo",
            "login",
            "--tls-verify=false",
            "--authfile",
            auth_file,
            "-u",
            "me",
            "-p",
            "hunter2",
            server.address,
        )
        skopeo_copy("--dest-tls-verify=false", "--authfile", auth_file, image, f"docker://{reference}")
        with pytest.raises(Error, match=r"not trusted.*--ca-file"):
            describe(reference, auth_file=auth_file)
        with pytest.raises(Error, match="cannot load the certificate"):
            describe(reference, ca_file=auth_file)
        assert read_source(reference, auth_file=auth_file, ca_file=keys / "ca.crt") == EXPECTED
        shutil.copytree(keys, tmp_path / ".config/containers/certs.d" / server.address)
        with pytest.raises(Denied, match=r"without a login.*docker login"):
            describe(reference)
        with pytest.raises(Denied, match=r"the login from .*auth\.json"):
            describe(reference, auth_file=login(tmp_path, server.address, username="me", password="wrong"))


def test_a_client_certificate(image, keys, tmp_path):
    tls = {"certificate": str(keys / "ca.crt"), "key": str(keys / "key"), "clientcas": [str(keys / "ca.crt")]}
    with servers.registry(tmp_path / "registry", {"http": {"tls": tls}}) as server:
        reference = f"{server.address}/app:1"
        with pytest.raises(Unavailable, match="connection"):
            describe(reference, ca_file=keys / "ca.crt")
        folder = shutil.copytree(keys, tmp_path / ".config/containers/certs.d" / server.address)
        shutil.copy(keys / "ca.crt", folder / "client.cert")
        shutil.copy(keys / "key", folder / "client.key")
        skopeo_copy("--dest-cert-dir", folder, image, f"docker://{reference}")
        assert read_source(reference) == EXPECTED


def signed_token(keys, scope):
    def encode(data):
        return base64.urlsafe_b64encode(data if isinstance(data, bytes) else json.dumps(data).encode()).rstrip(b"=")

    kind, name, actions = scope.split(":")
    chain = [base64.b64encode(ssl.PEM_cert_to_DER_cert((keys / "ca.crt").read_text())).decode()]
    access = [{"type": kind, "name": name, "actions": actions.split(",")}]
    claims = {"iss": "test", "aud": "test", "exp": int(time.time()) + 300, "access": access}
    signed = encode({"typ": "JWT", "alg": "RS256", "x5c": chain}) + b"." + encode(claims)
    return (signed + b"." + encode(run("openssl", "dgst", "-sha256", "-sign", keys / "key", input=signed))).decode()


def test_token_auth(image, keys, serve, tmp_path):
    def grant(request):
        form = request.rfile.read(int(request.headers.get("Content-Length", 0))).decode()
        query = parse_qs(form or urlsplit(request.path).query)
        if request.headers["Authorization"] != BASIC and query.get("refresh_token") != ["identity"]:
            return request.reply(401)
        token = signed_token(keys, query["scope"][0])
        request.reply(200, json.dumps({"access_token" if form else "token": token}).encode())

    realm = f"http://{serve(grant)}/token"
    token = {"realm": realm, "service": "test", "issuer": "test", "rootcertbundle": str(keys / "ca.crt")}
    with servers.registry(tmp_path / "registry", {"auth": {"token": token}}) as server:
        reference = f"{server.address}/app:1"
        skopeo_copy("--dest-tls-verify=false", "--dest-creds=me:hunter2", image, f"docker://{reference}")
        for fields in ({}, {"identitytoken": "identity"}, {"registrytoken": signed_token(keys, "repository:app:pull")}):
            assert read_source(reference, auth_file=login(tmp_path, server.address, **fields)) == EXPECTED
        with pytest.raises(Denied):
            describe(reference)


def test_a_token_expires_during_a_download(serve, upstream):
    tokens = []

    def respond(request):
        if request.path.startswith("/token"):
            tokens.append(f"t{len(tokens)}")
            request.reply(200, json.dumps({"token": tokens[-1]}).encode())
        elif tokens and request.headers["Authorization"] == f"Bearer {tokens[-1]}":
            tokens.append("expired")
            request.reply(*upstream(request), cut=200_000)
        else:
            request.reply(401, headers={"WWW-Authenticate": f'Bearer realm="http://{address}/token",scope="a:b,c"'})

    address = serve(respond)
    assert read_source(f"{address}/sources/app:1") == EXPECTED
    assert tokens.count("expired") == 4


@pytest.mark.parametrize("status", [None, 401, 500])
def test_a_redirect_carries_no_login_and_leaks_no_signature(serve, upstream, tmp_path, status):
    seen = []

    def storage(request):
        seen.append(request.headers["Authorization"])
        challenge = {"WWW-Authenticate": f'Bearer realm="http://{other}/token"'}
        request.reply(*((status, b"", challenge) if status else upstream(request)))

    def front(request):
        if request.headers["Authorization"] != BASIC:
            request.reply(401, headers={"WWW-Authenticate": 'Basic realm="test"'})
        elif "/blobs/" in request.path:
            request.reply(307, headers={"Location": f"http://{other}{request.path}?signature=hunter2"})
        else:
            request.reply(*upstream(request))

    other, address = serve(storage), serve(front)
    (tmp_path / ".netrc").write_text("default login someone password else")
    reference, auth_file = f"{address}/sources/app:1", login(tmp_path, address)
    if status:
        with pytest.raises(Unavailable, match=f"{other}.* answers {status}") as refusal:
            read_source(reference, auth_file=auth_file)
        assert "hunter2" not in "".join(traceback.format_exception(refusal.value))
    else:
        assert read_source(reference, auth_file=auth_file) == EXPECTED
    assert set(seen) == {None}


@pytest.fixture
def guarded(serve):
    """Serve behind a token service that takes `password`. Return the address, and the requests that it has had."""

    def start(respond, challenge, password=BASIC):
        seen = []

        def guard(request):
            form = request.rfile.read(int(request.headers.get("Content-Length", 0))).decode()
            query, header = parse_qs(form or urlsplit(request.path).query), request.headers["Authorization"]
            seen.append((header, query.get("scope")))
            if request.path.startswith("/token"):
                request.reply(200 if form or header == password else 401, json.dumps({"Token": address}).encode())
            elif header == f"Bearer {address}":
                respond(request)
            else:
                request.reply(401, headers={"WWW-Authenticate": challenge.format(f"http://{address}/token")})

        address = serve(guard)
        return address, seen

    return start


@pytest.mark.parametrize(
    ("challenge", "scopes"),
    [
        ('Bearer realm="{}",scope="repository:mirror/app:pull"', ["repository:mirror/app:pull"]),
        ('Bearer scope="a:b:pull,push c:d:*",realm="{}"', ["a:b:pull,push", "c:d:*"]),
        ('Bearer realm="{}",scope="repository:sources/app:pull"', []),
        ('Bearer realm="{}", Basic realm="other"', []),
        ('Basic realm="a bearer of news", Bearer error="none", bearer realm={}', []),
    ],
)
def test_a_token_request_carries_the_challenges_scopes(guarded, upstream, tmp_path, challenge, scopes):
    address, seen = guarded(lambda request: request.reply(*upstream(request)), challenge)
    for fields in {}, {"identitytoken": "identity"}:
        assert read_source(f"{address}/sources/app:1", auth_file=login(tmp_path, address, **fields)) == EXPECTED
    scopes = [*scopes, "repository:sources/app:pull"]
    assert [asked for _, asked in seen if asked] == [scopes, [" ".join(scopes)]]


def test_basic_auth_serves_when_the_token_service_refuses(serve, upstream, tmp_path):
    def respond(request):
        if request.headers["Authorization"] == BASIC and request.path.startswith("/v2/"):
            return request.reply(*upstream(request))
        request.reply(401, headers={"WWW-Authenticate": f'Bearer realm="http://{address}/token", Basic realm="a"'})

    address = serve(respond)
    assert read_source(f"{address}/sources/app:1", auth_file=login(tmp_path, address)) == EXPECTED


@pytest.mark.parametrize("password", [None, "Basic " + base64.b64encode(b"you:other").decode()])
def test_a_redirect_to_a_registry_with_its_own_challenge(guarded, upstream, tmp_path, password):
    def second(request):
        request.path = request.path.replace("/origin/", "/sources/")
        request.reply(*upstream(request), cut=200_000)

    def first(request):
        if "/blobs/" not in request.path:
            return request.reply(*upstream(request))
        request.reply(307, headers={"Location": f"http://{other}{request.path.replace('/sources/', '/origin/')}"})

    other, seen = guarded(second, 'Bearer realm="{}"', password)
    address, _ = guarded(first, 'Bearer realm="{}"')
    reference, auth_file = f"{address}/sources/app:1", login(tmp_path, address)
    if password:
        with pytest.raises(Denied, match=f"docker login {other}"):
            read_source(reference, auth_file=auth_file)
        logins = json.loads(auth_file.read_text())["auths"] | {other: {"username": "you", "password": "other"}}
        auth_file.write_text(json.dumps({"auths": logins}))
        assert {header for header, _ in seen} == {None}
        seen.clear()
    assert read_source(reference, auth_file=auth_file) == EXPECTED
    assert {header for header, _ in seen} == {None, password, f"Bearer {other}"}
    assert [asked for _, asked in seen if asked] == [["repository:origin/app:pull"]]


@pytest.mark.parametrize("stated_length", [True, False])
def test_a_download_outlasts_more_breaks_than_attempts(serve, upstream, stated_length):
    ranges = []

    def respond(request):
        ranges.append(request.headers["Range"])
        status, body, headers = upstream(request)
        request.reply(status, body, headers if stated_length else {**headers, "Content-Length": None}, cut=30_000)

    assert read_source(f"{serve(respond)}/sources/app:1") == EXPECTED
    assert list(filter(None, ranges)) == [f"bytes={start}-" for start in range(30_000, 300_001, 30_000)]


def test_a_range_answered_with_200(serve, upstream):
    def respond(request):
        request.reply(*upstream(request, honour=["Accept"]), cut=None if request.headers["Range"] else 100_000)

    assert read_source(f"{serve(respond)}/sources/app:1") == EXPECTED


def test_a_download_that_never_gets_further_fails(serve, upstream):
    address = serve(lambda request: request.reply(*upstream(request, honour=["Accept"]), cut=100_000))
    with pytest.raises(Unavailable, match="broke off"):
        read_source(f"{address}/sources/app:1")


@pytest.mark.parametrize("part", ["/manifests/", "/blobs/"])
@pytest.mark.parametrize(
    ("status", "headers", "seconds"),
    [
        (429, {"Retry-After": "300"}, 300),
        (503, {"Retry-After": "21.5"}, 22),
        (429, {"RateLimit": '"day";r=9;t=80000, "api";r=0;t=22'}, 22),
        (429, {"RateLimit": "limit=5, remaining=0, reset=22"}, 22),
        (429, {"RateLimit-Reset": "22"}, 22),
    ],
)
def test_a_stated_wait_is_honoured(serve, upstream, waits, part, status, headers, seconds):
    def respond(request):
        request.reply(*((status, b"", headers) if part in request.path and len(waits) < 8 else upstream(request)))

    warnings = []
    assert read_source(f"{serve(respond)}/sources/app:1", warn=warnings.append) == EXPECTED
    assert waits == [seconds] * 8
    assert f"answers {status} and asks for a wait of" in warnings[0]


@pytest.mark.parametrize(
    "header", [{"Retry-After": "Sun, 09 Sep 2001 01:47:10 GMT"}, {"X-RateLimit-Reset": "1000000030"}]
)
def test_a_stated_time_is_read_by_the_servers_clock(header):
    assert stated_wait(429, header | {"Date": "Sun, 09 Sep 2001 01:46:40 GMT"}) == 30


@pytest.mark.parametrize(
    "answer", [(429,), (429, b"", {"Retry-After": "soon"}), (503, b"", {"RateLimit": "r=9;t=999"})]
)
def test_a_busy_server_that_states_no_wait_gets_two_minutes(serve, waits, answer):
    with pytest.raises(Unavailable, match=f"answers {answer[0]}.*gave up"):
        describe(f"{serve(lambda request: request.reply(*answer))}/app")
    assert 120 <= sum(waits) < 140


def test_a_wait_of_hours_is_reported_at_once(serve, waits):
    with pytest.raises(Unavailable, match=r"a wait of 6 hours.*log in"):
        describe(f"{serve(lambda request: request.reply(429, headers={'Retry-After': 21600}))}/app")
    assert not waits


@pytest.mark.parametrize("challenge", [False, True])
def test_a_signed_redirect_is_followed_as_it_is_spelled(serve, upstream, tmp_path, challenge):
    signed = "/a%7Eb/%2e/c%2fd?Signature=x%7E%3d~&b=[1]|%41"

    def storage(request):
        assert not [name for name in request.headers if "casfs" in name.lower()]
        if challenge and request.headers["Authorization"] != BASIC:
            return request.reply(401, headers={"WWW-Authenticate": 'Basic realm="test"'})
        spelled, _, request.path = request.path.partition("&path=")
        request.reply(*(upstream(request) if spelled == signed else (403,)))

    other = serve(storage)
    address = serve(lambda each: each.reply(307, headers={"Location": f"http://{other}{signed}&path={each.path}"}))
    assert read_source(f"{address}/sources/app:1", auth_file=login(tmp_path, other)) == EXPECTED


@pytest.mark.parametrize("stated_length", [True, False])
@pytest.mark.parametrize(
    ("encoding", "encode"), [("gzip", gzip.compress), ("zstd", zstandard.compress), ("gzip", bytes)]
)
def test_a_content_encoding_is_undone_unless_it_is_only_a_label(serve, upstream, stated_length, encoding, encode):
    def respond(request):
        status, body, headers = upstream(request)
        headers |= {"Content-Encoding": encoding} | ({} if stated_length else {"Content-Length": None})
        request.reply(status, encode(body), headers)

    assert read_source(f"{serve(respond)}/sources/app:1") == EXPECTED


def test_a_manifest_must_match_the_digest_asked_for(serve):
    with pytest.raises(Damaged, match="does not match its digest"):
        describe(f"{serve(lambda request: request.reply(200, b'{}'))}/app@sha256:{'0' * 64}")


def test_a_proxy(serve, upstream, monkeypatch):
    seen = set()

    def proxy(request):
        seen.add((request.path.split("/v2/")[0], request.headers["Proxy-Authorization"]))
        request.reply(*((407,) if request.command == "CONNECT" else upstream(request)))

    url = f"http://me:hunter2@{serve(proxy)}"
    monkeypatch.setenv("HTTP_PROXY", url)
    monkeypatch.setenv("HTTPS_PROXY", url)
    # Only the proxy above ever sees this name.
    assert read_source("registry.invalid/sources/app:1", plain_http=True) == EXPECTED
    with pytest.raises(Unavailable, match="proxy") as refusal:
        describe("registry.invalid/sources/app:1")
    assert "hunter2" not in "".join(traceback.format_exception(refusal.value, limit=0))
    assert seen == {("http://registry.invalid", BASIC), ("registry.invalid:443", BASIC)}


def test_a_registry_that_no_proxy_covers_is_reached_directly(serve, registry, pushed, monkeypatch):
    proxied, resolve = [], socket.getaddrinfo
    monkeypatch.setattr(socket, "getaddrinfo", lambda host, *args, **options: resolve("127.0.0.1", *args, **options))
    monkeypatch.setenv("HTTP_PROXY", f"http://{serve(proxied.append)}")
    monkeypatch.setenv("NO_PROXY", "*.corp.test")
    assert read_source(f"r.corp.test:{registry.port}/sources/app:1", plain_http=True) == EXPECTED
    assert not proxied


def test_no_login_goes_to_a_token_service_without_tls(serve, monkeypatch):
    proxied = []
    monkeypatch.setenv("HTTP_PROXY", f"http://{serve(proxied.append)}")
    challenge = {"WWW-Authenticate": 'Bearer realm="http://tokens.invalid/"'}
    with pytest.raises(Error, match=r"tokens\.invalid without TLS"):
        describe(f"{serve(lambda request: request.reply(401, headers=challenge))}/app")
    assert not proxied
