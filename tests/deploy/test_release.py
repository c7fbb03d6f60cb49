"""A real release, installed and upgraded on a scratch root that has no Python and no C library."""

import contextlib
import http.server
import json
import os
import ssl
import subprocess
import threading
from pathlib import Path

import pytest

from cache_tiers.errors import Error
from deploy.installer.host import Host
from tests.deploy.conftest import self_signed, write_script
from tests.support.layers import file, layer, oci_image
from tests.support.node import casfs
from tools.local_release import build_release
from tools.servers import free_port

# As much of systemd as the installer needs: it runs the unit's own commands.
SYSTEMCTL = """#!/bin/sh
unit() { sed -n "s/^$1=//p" /etc/systemd/system/casfs.service; }
case "$1" in
  show) test -e /var/lib/casfs-state/daemon.pid && echo active || echo inactive ;;
  restart) /opt/casfs/current/bin/casfs shutdown --force
    mkdir -p /run/casfs; setsid $(unit ExecStart) > /journal 2>&1 < /dev/null & ;;
  reload) $(unit ExecReload) ;;
esac
"""


@pytest.fixture
def release(host):
    return build_release(host.directory)


@pytest.fixture
def live_host(host):
    write_script(host / "bin/systemctl", SYSTEMCTL)
    (host / "tmp").mkdir()
    for name in ("dev", "proc", "sys"):
        (host / name).mkdir()
    subprocess.run(["cp", "-a", "/dev/null", "/dev/urandom", "/dev/fuse", *Path("/dev").glob("loop*"), host / "dev"])
    (host / "dev/fd").symlink_to("/proc/self/fd")
    subprocess.run(["mount", "-t", "proc", "proc", host / "proc"], check=True)
    yield host
    print((Host(host.root).read("/journal") or b"").decode())
    Host(host.root).run("/opt/casfs/current/bin/casfs", "shutdown", "--force")


def test_an_open_file_outlives_an_upgrade_and_the_daemon_takes_a_proxy_and_a_ca(live_host, release, tmp_path):
    host, content = live_host, os.urandom(12 << 20)
    for name, data in (("app", content), ("warm", b"kept")):
        casfs("index", oci_image(tmp_path / name, layer(file("data", data))), name, "--store", host / "store")
    plan = {"store": "/store", "containerd": {"configure": False}, "metrics": {"port": free_port()}}
    plan["warm"] = [{"image": "warm", "all": True}]

    def on_host(*args):
        return Host(host.root).run("/opt/casfs/current/bin/casfs", *args)

    def install():
        command = [release / "bin/casfs-host", "install", "--root", host.root, "--plan", json.dumps(plan)]
        log = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
        assert "will try again" not in log
        return json.loads(on_host("stats", "--json"))["daemon"]

    first = install()
    assert "Version: 4." in Host(host.root).run("/opt/casfs/current/criu/criu", "--version")
    (host / "mnt").mkdir()
    on_host("mount", "app", "/mnt")
    with (host / "mnt/data").open("rb", buffering=0) as opened:
        assert opened.read(10) == content[:10]
        (release / "NAME").write_text("next")
        (release / "packages/casfs/__init__.py").write_text('__version__ = "99"\n')
        second = install()
        assert opened.read() == content[10:]
    assert (host.current, second["version"], second["holder_pid"]) == ("next", "99", first["holder_pid"])
    assert "releases/next/" in Path(f"/proc/{second['holder_pid']}/maps").read_text()
    check_proxy_and_ca(host, release, plan)


@contextlib.contextmanager
def empty_store_behind_a_proxy(certificate, key):
    """Yield the proxy's URL. It ends each tunnel itself, as an HTTPS server that has no object."""
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_CONNECT(self):
            self.send_response(200)
            self.end_headers()
            with contextlib.suppress(OSError), tls.wrap_socket(self.connection.dup(), server_side=True) as tunnel:
                Handler(tunnel, self.client_address, self.server)

        def do_GET(self):
            self.send_error(404)

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,)).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def check_proxy_and_ca(host, release, plan):
    def check_store():
        Host(host.root).run("/opt/casfs/current/bin/casfs", "daemon", "--check-store")

    check_store()
    (host / "store").rename(host / "away")
    with pytest.raises(Error, match="/store"):
        check_store()
    certificate, key = self_signed(host.directory)
    with empty_store_behind_a_proxy(certificate, key) as proxy:
        plan |= {"store": "https://store.test/casfs", "proxy": {"url": proxy}, "warm": []}
        host.install(release, **plan)
        with pytest.raises(Error, match="certificate"):
            check_store()
        host.install(release, **plan, ca=certificate.read_text())
        check_store()
