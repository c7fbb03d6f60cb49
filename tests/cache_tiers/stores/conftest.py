import contextlib
import http.server
import os
import subprocess
import threading
import uuid

import pytest

from cache_tiers.stores.opener import open_store
from tools import cloud_emulators, servers
from tools.faults import faulty_proxy

_WRITABLE = ["directory", "minio", "seaweedfs", pytest.param("azurite", marks=pytest.mark.conda), "gcs_emulator"]


@pytest.fixture(scope="session")
def nginx(make_directory):
    """The server, its directory, and its port for TLS. /private/ is the same directory behind a password."""
    home, (port, tls_port) = make_directory(), servers.free_ports(2)
    server = servers.Server(port)
    request = "openssl req -x509 -newkey rsa:2048 -nodes -keyout key -out cert -subj /CN=store -addext"
    subprocess.run([*request.split(), "subjectAltName=IP:127.0.0.1"], cwd=home, check=True, capture_output=True)
    (home / "root").mkdir()
    (home / "users").write_text("reader:{PLAIN}hunter2\n")
    temporary = " ".join(f"{kind}_temp_path {home}/t;" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
    (home / "nginx.conf").write_text(
        f"daemon off; master_process off; pid {home}/pid; events {{}}\n"
        f"http {{ access_log off; {temporary} gzip on; gzip_types *;\n"
        f"server {{ listen {server.address}; root {home}/root;\n"
        f"listen 127.0.0.1:{tls_port} ssl; ssl_certificate {home}/cert; ssl_certificate_key {home}/key;\n"
        f"location /private/ {{ alias {home}/root/; auth_basic casfs; auth_basic_user_file {home}/users; }} }} }}\n"
    )
    command = ["nginx", "-e", "stderr", "-c", home / "nginx.conf"]
    with servers.running(command, home, lambda: servers.accepts(server.port)):
        yield server, home / "root", tls_port


@pytest.fixture(scope="session")
def azurite(make_directory):
    with cloud_emulators.azurite(make_directory()) as server:
        yield server


@pytest.fixture(scope="session")
def gcs_emulator(make_directory):
    with cloud_emulators.gcs(make_directory()) as server:
        yield server


@pytest.fixture
def new_cloud_store(monkeypatch):
    """Point this process and its children at an emulator, and return the URL of an empty store on it."""

    def new(server):
        for name, value in server.env.items():
            monkeypatch.setenv(name, value)
        return f"{server.bucket_url}/{uuid.uuid4().hex}"

    return new


def _open(kind, request):
    """Return a store, and a store through which it can be written."""
    if kind == "http":
        (server, root, _), name = request.getfixturevalue("nginx"), uuid.uuid4().hex
        return open_store(f"{server.url}/{name}/", retry=False), open_store(str(root / name))
    if kind == "directory":
        url = os.fspath(request.getfixturevalue("tmp_path"))
    elif kind in ("azurite", "gcs_emulator"):
        url = request.getfixturevalue("new_cloud_store")(request.getfixturevalue(kind))
    else:
        url = request.getfixturevalue("new_s3_store")(request.getfixturevalue(kind))
    # A new SeaweedFS holds its first large write for about as long as one attempt waits.
    return open_store(url, retry=False), open_store(url)


@pytest.fixture(params=_WRITABLE)
def store(request):
    return _open(request.param, request)[1]


@pytest.fixture(params=[*_WRITABLE, "http"])
def reader_and_writer(request):
    return _open(request.param, request)


@pytest.fixture(params=["minio", "http"])
def behind_proxy(request, monkeypatch):
    """A store that makes one attempt, the faulty proxy before it, and a direct way to write it."""
    direct, writer = _open(request.param, request)
    writer.put("ready", b"ready")
    server = request.getfixturevalue("minio") if request.param == "minio" else request.getfixturevalue("nginx")[0]
    with faulty_proxy(server.port, seed=1) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.url)
        store = open_store(direct.url.replace(server.url, proxy.url), retry=False)
        yield store, proxy, writer


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        status, body, headers = self.server.respond(self)
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    do_PUT = do_DELETE = do_HEAD = do_POST = do_GET

    def log_message(self, *args):
        pass


@pytest.fixture
def mock_server():
    """Start a server on loopback and return its port. `respond(request)` gives a status, a body and headers."""
    with contextlib.ExitStack() as stack:

        def start(respond, tls=None):
            server = stack.enter_context(http.server.ThreadingHTTPServer(("127.0.0.1", 0), _Handler))
            server.respond = respond
            if tls:
                server.socket = tls.wrap_socket(server.socket, server_side=True)
            threading.Thread(target=server.serve_forever, args=[0.01]).start()
            stack.callback(server.shutdown)
            return server.server_port

        yield start


@pytest.fixture
def mocked(mock_server, monkeypatch):
    """Open a store of any kind, which makes one attempt, on a mock. In its URL, `{server}` is the mock's own."""

    def open_on(respond, url):
        server = f"http://127.0.0.1:{mock_server(respond)}"
        monkeypatch.setenv("AWS_ENDPOINT_URL", server)
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", server)
        monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", f"BlobEndpoint={server};AccountName=a;AccountKey=a2V5")
        return open_store(url.format(server=server), retry=False)

    return open_on
