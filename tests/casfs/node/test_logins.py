"""A web store's password, which its server changes, under a node that restarts."""

import base64
import functools
import http.server
import threading

import pytest
import trio

from cache_tiers.errors import Denied, NotFound
from casfs.daemon.caching import Caching
from casfs.node.pins import Pin
from tests.support.in_process import FILES, InProcessNode, loaded_node


class Guarded(http.server.SimpleHTTPRequestHandler):
    def do_GET(self):
        given = base64.b64decode(self.headers.get("Authorization", "").removeprefix("Basic ")).decode()
        self.path, _, query = self.path.partition("?")
        if given != f"reader:{self.server.secret}" and query != f"token={self.server.secret}":
            return self.send_error(401)
        super().do_GET()


@pytest.fixture
def server(tmp_path):
    handler = functools.partial(Guarded, directory=tmp_path / "store")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as running:
        threading.Thread(target=running.serve_forever, args=(0.01,), daemon=True).start()
        yield running
        running.shutdown()


@pytest.mark.parametrize("form", ["http://reader:{secret}@127.0.0.1:{port}/", "http://127.0.0.1:{port}?token={secret}"])
async def test_a_pin_follows_a_new_password_across_a_restart_and_ignores_a_wrong_one(tmp_path, nursery, server, form):
    def url(secret):
        return form.format(secret=secret, port=server.server_port)

    async def read_the_pinned(node, name):
        node.tiers.read_timeout = 2
        [image] = node.retention.pinned
        file_id = next(n for n in range(2) if image.index.content(n).size == len(FILES[name]))
        assert await image.files.read(file_id, len(FILES[name]) - 100, 100) == FILES[name][-100:]

    server.secret = "hunter2"
    node = (await loaded_node(tmp_path, nursery)).node
    with (await node.resolver.by_name(url("hunter2"), "app")).handle as image:
        await node.pins.add(Pin(image.store_url, "app:latest", [image.index.digest], 0))

    server.secret = "hunter3"
    (await node.resolver.by_name(url("hunter3"), "app")).handle.release()
    with pytest.raises(Denied):
        await node.resolver.by_name(url("hunter4"), "other")
    await read_the_pinned(node, "small")

    while node.tiers.network.busy:
        await trio.sleep(0.01)
    for segment in (node.disk.root / "segments").iterdir():
        segment.unlink()
    node = InProcessNode(tmp_path, nursery).node
    await node.open_images.store(url("hunter2"))  # As the record of an old mount has it.
    await node.load_cache()
    await read_the_pinned(node, "large")
    assert node.counters.store.bytes

    with pytest.raises(NotFound, match="not pinned") as caught:
        await Caching(node, None, None, None).unpin(url("hunter3"), "other")
    assert "hunter" not in str(caught.value)
