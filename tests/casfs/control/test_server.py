"""The client and the server over a real socket, with no daemon behind them."""

import functools
import os
from collections import Counter
from types import SimpleNamespace

import pytest
import trio

from cache_tiers.errors import Error, Unsupported
from casfs.cache_layout import CacheLayout
from casfs.control.client import Client
from casfs.control.operations import Operations
from casfs.control.server import serve_control
from casfs.daemon.descriptors import open_control


@pytest.fixture
async def ask(tmp_path, nursery):
    """Each operation replies with the arguments that reached it."""

    async def echo(progress=None, **args):
        if progress:
            await progress(1, 2)
        return args

    operations, errors = (
        SimpleNamespace(mount=echo, umount=echo, prefetch=echo, cache_verify=echo, secret=echo),
        Counter(),
    )
    (layout := CacheLayout(tmp_path / "cache")).claim()
    nursery.start_soon(serve_control, open_control(layout, SimpleNamespace()), operations, errors)
    client = Client(layout.root, start=False, timeout=20)

    async def ask(op, **args):
        return await trio.to_thread.run_sync(
            functools.partial(client.call if isinstance(op, str) else client.ask, op, **args)
        )

    yield ask
    assert not errors


async def test_arguments_arrive_as_sent_and_defaults_are_left_to_the_handler(ask):
    path = os.fsdecode(b"/not \xff UTF-8")
    assert await ask(Operations.umount, target=path, force=True) == {"target": path, "force": True}
    reply = await ask(Operations.prefetch, store="s", image="i", reads=[(path, 0, 1 << 40)])
    assert reply["reads"] == [[path, 0, 1 << 40]]


async def test_progress_reaches_the_client(ask):
    seen = []
    await ask(Operations.cache_verify, progress=lambda *state: seen.append(state))
    assert seen == [(1, 2)]


@pytest.mark.parametrize(
    ("op", "args", "kind", "message"),
    [
        ("umount", {}, Error, "missing required field `target`"),
        ("umount", {"target": 1}, Error, r"Expected `str`, got `int` - at `\$.target`"),
        ("prefetch", {"store": "s", "image": "i", "reads": [["/a", 0]]}, Error, r"\$.reads\[0\]"),
        ("umount", {"target": "/a", "newer": True}, Unsupported, "older than this command"),
        ("mount", {"id": "0", "store": "s", "image": "i", "rw": "no"}, Error, r"\$.rw"),
        ("secret", {}, Unsupported, "older than this command"),
    ],
)
async def test_a_bad_request_is_refused_with_its_cause(ask, op, args, kind, message):
    with pytest.raises(kind, match=message):
        await ask(op, **args)
