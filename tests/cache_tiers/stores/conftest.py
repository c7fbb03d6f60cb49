import os
import uuid

import pytest

from cache_tiers.stores.opener import open_store
from tools import servers
from tools.faults import faulty_proxy


@pytest.fixture(scope="session")
def nginx(make_directory):
    """The server, and the directory that it serves. /private/ is the same directory behind a password."""
    home, server = make_directory(), servers.Server(servers.free_port())
    (home / "root").mkdir()
    (home / "users").write_text("reader:{PLAIN}hunter2\n")
    temporary = " ".join(f"{kind}_temp_path {home}/t;" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
    (home / "nginx.conf").write_text(
        f"daemon off; master_process off; pid {home}/pid; events {{}}\n"
        f"http {{ access_log off; {temporary} gzip on; gzip_types *;\n"
        f"server {{ listen {server.address}; root {home}/root;\n"
        f"location /private/ {{ alias {home}/root/; auth_basic casfs; auth_basic_user_file {home}/users; }} }} }}\n"
    )
    command = ["nginx", "-e", "stderr", "-c", home / "nginx.conf"]
    with servers.running(command, home, lambda: servers.accepts(server.port)):
        yield server, home / "root"


def _open(kind, request):
    """Return a store, and a store through which it can be written."""
    if kind == "http":
        (server, root), name = request.getfixturevalue("nginx"), uuid.uuid4().hex
        return open_store(f"{server.url}/{name}/", retry=False), open_store(str(root / name))
    if kind == "directory":
        url = os.fspath(request.getfixturevalue("tmp_path"))
    else:
        url = request.getfixturevalue("new_s3_store")(request.getfixturevalue(kind))
    return (open_store(url, retry=False),) * 2


@pytest.fixture(params=["directory", "minio", "seaweedfs"])
def store(request):
    return _open(request.param, request)[0]


@pytest.fixture(params=["directory", "minio", "seaweedfs", "http"])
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
