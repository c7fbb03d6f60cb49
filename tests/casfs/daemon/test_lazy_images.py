"""What a pull asks the store and which profile it prefetches, on a virtual clock."""

from collections import Counter
from types import SimpleNamespace

import pytest
import trio

from casfs.daemon import lazy_images
from casfs.snapshotter.node import Layer, NotAllowed
from casfs.snapshotter.origins import Served
from indexer.format.chains import Chain, chain_ids
from indexer.format.origins import Origin

LAYERS = [f"sha256:{digit * 64}" for digit in "123"]
BASE, MIDDLE, APP = chain_ids(LAYERS)
APPS, BASES = (Origin(repository, allowed=True) for repository in ("apps", "bases"))
CHAINS = {
    BASE: Chain(LAYERS[:1], "linux/amd64", b"base", origins=(APPS, BASES)),
    MIDDLE: Chain(LAYERS[:2], "linux/amd64", origins=(APPS, BASES)),
    APP: Chain(LAYERS, "linux/amd64", b"app", origins=(APPS,)),
}


class Images(lazy_images.SnapshotImages):
    """Its store answers after one second, so the clock counts round trips."""

    def __init__(self, nursery):
        async def store(url):
            return url

        async def find_chain(store, chain_id):
            await trio.sleep(1)
            return CHAINS.get(chain_id)

        open_images = SimpleNamespace(store=store)
        node = SimpleNamespace(open_images=open_images, resolver=SimpleNamespace(find_chain=find_chain))
        super().__init__(node, None, None, nursery, "store", Counter())
        self.prefetched = []

    async def _open(self, store, chain_id, name, chain=None):
        self.prefetched.append((chain_id, trio.current_time()))
        await trio.sleep_forever()


def layers(repository, *pull):
    return [Layer(chain_id, Served(repository, "manifest", "blob"), None) for chain_id in pull]


@pytest.mark.parametrize(
    ("pull", "at_once", "prefetched", "round_trips"),
    [
        ([BASE], 32, [(BASE, 1)], 1),
        ([BASE, MIDDLE, APP], 32, [(APP, 1)], 1),
        ([BASE, MIDDLE, APP], 2, [(APP, 2)], 2),
        ([BASE, "sha256:unindexed"], 32, [(BASE, 1)], 2),
        (["sha256:unindexed"], 32, [], 1),
    ],
)
async def test_a_pull_prefetches_only_its_highest_indexed_image(
    nursery, autojump_clock, monkeypatch, pull, at_once, prefetched, round_trips
):
    monkeypatch.setattr(lazy_images, "_AT_ONCE", at_once)
    images, pull = Images(nursery), layers("apps", *pull)
    for at, layer in enumerate(pull):
        assert await images._find(layer, pull[at + 1 :]) == (layer.chain_id in CHAINS)
    assert trio.current_time() == round_trips
    await trio.sleep(1)
    assert images.prefetched == prefetched


async def test_what_was_looked_up_for_one_repository_gives_another_nothing(nursery, autojump_clock):
    images = Images(nursery)
    allowed, refused = (layers(repository, BASE, MIDDLE, APP) for repository in ("apps", "bases"))
    for base, *above in allowed, refused:
        assert await images._find(base, above)
    assert await images._find(refused[1], refused[2:])
    with pytest.raises(NotAllowed):
        await images._find(refused[2], [])
    assert [chain_id for chain_id, _ in images.prefetched] == [APP, BASE]
