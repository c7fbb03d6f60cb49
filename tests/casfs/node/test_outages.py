"""When a tag may mean what it last meant: in an outage of any kind, and at no other time."""

import http.server
import ssl
import threading
import time
from collections import Counter

import pytest

from cache_tiers.errors import Damaged, Denied, NotFound
from cache_tiers.retry import RetryPolicy
from casfs.daemon.lazy_images import SnapshotImages
from casfs.node import outages, resolve
from casfs.snapshotter.node import Layer
from indexer.format import chains, names
from indexer.gc.collect import collect
from tests.support.in_process import loaded_node
from tests.support.maintenance import add_profile
from tools.bench.links import make_certificates

APP = names.ImageRef("app")
OUTAGES = {
    "a maintenance page": (200, "text/html", b"<html>Back soon</html>"),
    "a maintenance text": (200, "application/json", b'{"status": "maintenance"}'),
    "empty answers": (200, "text/plain", b""),
    "a proxy without its backend": (404, "text/plain", b"default backend - 404"),
    "a bad gateway": (502, "text/plain", b""),
}


class Handler(http.server.BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def do_GET(self):
        path = self.server.root / self.path[1:]
        answer = (200, "application/octet-stream", path.read_bytes()) if path.is_file() else (404, "text/plain", b"")
        status, kind, body = self.server.instead(self.path) or answer
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", len(body))
        if status == 429:
            self.send_header("Retry-After", 0)
        self.end_headers()
        self.wfile.write(body)


class Server(http.server.ThreadingHTTPServer):
    """Serves a directory store, unless `instead` gives an answer for the path."""

    context = None

    def instead(self, path):
        return None

    def get_request(self):
        connection, address = super().get_request()
        return (self.context.wrap_socket(connection, server_side=True) if self.context else connection), address


@pytest.fixture
async def rig(tmp_path, nursery, monkeypatch):
    monkeypatch.setattr(outages, "_UNTIL_OUTAGE", RetryPolicy(failing=0.3, unreachable=0.1, first_wait=0.01))
    monkeypatch.setattr(resolve, "HASTY", RetryPolicy(attempts=1))
    return await loaded_node(tmp_path, nursery)


@pytest.fixture
def server(tmp_path):
    with Server(("127.0.0.1", 0), Handler) as server:
        server.root, server.url = tmp_path / "store", f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server
        server.shutdown()


async def find(rig, url):
    """Return the image that `app` gives, and whether the node fell back on the cached name."""
    found = await rig.node.resolver.by_name(url, "app")
    with found.handle as image:
        return image.index.digest, any("could not be checked" in each for each in found.warnings)


@pytest.mark.parametrize("outage", OUTAGES)
async def test_a_cached_image_opens_in_an_outage_and_its_name_is_not_forgotten(rig, server, outage):
    digest, _ = await find(rig, server.url)
    server.instead = lambda path: OUTAGES[outage]
    assert [await find(rig, server.url) for _ in range(2)] == [(digest, True)] * 2


async def test_a_maintenance_text_does_not_replace_the_cached_profile(rig, server):
    add_profile(rig.store, names.resolve(rig.store, APP), "app", b"/d/small")
    await find(rig, server.url)
    server.instead = lambda path: OUTAGES["a maintenance text"]
    with (await rig.node.resolver.by_name(server.url, "app")).handle as image:
        assert image.metadata.profile


async def test_a_certificate_that_is_no_longer_trusted_is_an_outage(rig, server, tmp_path, monkeypatch):
    def serve_with(certificates):
        server.context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        server.context.load_cert_chain(certificates.server)

    serve_with(trusted := make_certificates(tmp_path / "trusted"))
    for variable in ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE"):
        monkeypatch.setenv(variable, str(trusted.bundle))
    digest, _ = await find(rig, url := server.url.replace("http:", "https:"))
    serve_with(make_certificates(tmp_path / "other"))
    assert await find(rig, url) == (digest, True)


@pytest.mark.parametrize("left", [[], ["NOT_MOUNTED"]])
async def test_a_share_that_is_not_mounted_is_an_outage(rig, left):
    digest, _ = await find(rig, rig.store.url)
    (mount_point := rig.path / "store").rename(rig.path / "away")
    mount_point.mkdir()
    for name in left:
        (mount_point / name).touch()
    assert [await find(rig, rig.store.url) for _ in range(2)] == [(digest, True)] * 2


@pytest.mark.parametrize("status", [401, 403])
async def test_a_denial_fails_and_makes_a_pull_an_ordinary_one(rig, server, nursery, status):
    with (await rig.node.resolver.by_name(server.url, "app")).handle as image:
        chain_id = chains.chain_ids(image.index.tables.diff_ids)[-1]
    (await rig.node.resolver.by_chain(image.origin.store, chain_id)).release()
    pulls = SnapshotImages(rig.node, None, None, nursery, server.url, Counter())
    server.instead = lambda path: OUTAGES["a maintenance text"]
    assert await pulls._find(Layer(chain_id, None, None), None)
    server.instead = lambda path: (status, "text/plain", b"")
    with pytest.raises(Denied):
        await find(rig, server.url)
    with pytest.raises(Denied):
        await pulls._find(Layer(chain_id, None, None), None)


@pytest.mark.parametrize("how", ["slow", "throttled"])
async def test_a_slow_answer_is_waited_for(rig, server, monkeypatch, how):
    await find(rig, server.url)
    moved_to = rig.index(files={"other": b"other"})
    monkeypatch.setattr(resolve, "_BRIEF", 0.1)
    until = time.monotonic() + 0.6

    def instead(path):
        if path.startswith("/names/") and (left := until - time.monotonic()) > 0:
            return (429, "text/plain", b"") if how == "throttled" else time.sleep(left)

    server.instead = instead
    assert await find(rig, server.url) == (moved_to, False)


@pytest.mark.parametrize("then", ["nothing", "gc"])
async def test_a_removed_tag_fails_and_is_forgotten(rig, then):
    await find(rig, rig.store.url)
    names.remove_name(rig.store, APP)
    rig.store.delete("settings")  # A store of the first release has none.
    for _ in range(2 * (then == "gc")):
        collect(rig.store, grace=0)
    with pytest.raises(NotFound, match="no image app"):
        await find(rig, rig.store.url)
    assert rig.node.aliases.find(rig.store.url, "app:latest") is None


async def test_a_damaged_name_in_a_store_that_is_there_fails(rig):
    await find(rig, rig.store.url)
    rig.store.put(names.name_key(APP), b"x")
    with pytest.raises(Damaged):
        await find(rig, rig.store.url)
