"""The connections that an idle daemon keeps to its store."""

import os

import pytest
import trio

from cache_tiers.errors import Denied, NotFound
from casfs.daemon.connections import keep_connected
from tests.support.in_process import InProcessNode


async def test_a_first_mount_uses_the_idle_daemons_store_but_not_its_refused_credentials(
    s3_store, tmp_path, monkeypatch, nursery
):
    secret = os.environ["AWS_SECRET_ACCESS_KEY"]
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "mistyped")
    open_images = InProcessNode(tmp_path, nursery).node.open_images
    refused = await open_images.store(f"{s3_store}/")
    assert await open_images.store(s3_store) is refused
    with pytest.raises(Denied):
        refused.get("absent")
    nursery.start_soon(keep_connected, open_images, f"{s3_store}/", 2)
    with trio.fail_after(30):
        while await open_images.store(s3_store) is refused:
            await trio.sleep(0.01)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", secret)
    with pytest.raises(NotFound):
        (await open_images.store(s3_store)).get("absent")
