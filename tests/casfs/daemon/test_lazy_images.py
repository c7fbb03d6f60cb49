"""Which profiles a pull prefetches, on a virtual clock."""

from collections import Counter
from types import SimpleNamespace

import pytest
import trio

from casfs.daemon.lazy_images import SnapshotImages
from indexer.format.chains import Chain, chain_ids

LAYERS = [f"sha256:{digit * 64}" for digit in "123"]
BASE, MIDDLE, APP = chain_ids(LAYERS)
CHAINS = {
    BASE: Chain(LAYERS[:1], "linux/amd64", b"base"),
    MIDDLE: Chain(LAYERS[:2], "linux/amd64"),
    APP: Chain(LAYERS, "linux/amd64", b"app"),
}


@pytest.mark.parametrize("round_trip", [0.02, 2])
@pytest.mark.parametrize(
    ("pull", "expected"), [([BASE], [BASE]), ([BASE, MIDDLE, APP], [APP]), ([BASE, "sha256:unindexed"], [BASE])]
)
async def test_a_pull_prefetches_only_its_highest_indexed_image(nursery, autojump_clock, round_trip, pull, expected):
    prefetched = []

    async def store(url):
        return url

    async def find_chain(store, chain_id):
        await trio.sleep(round_trip)
        return CHAINS.get(chain_id)

    class Images(SnapshotImages):
        async def _open(self, store, chain_id, name, chain=None):
            prefetched.append(chain_id)
            await trio.sleep_forever()

    open_images = SimpleNamespace(store=store)
    node = SimpleNamespace(open_images=open_images, resolver=SimpleNamespace(find_chain=find_chain))
    images = Images(node, None, None, nursery, "store", Counter())
    for chain_id in pull:
        assert await images._find(chain_id, None, None) == (chain_id in CHAINS)
        await trio.sleep(0.01)
    await trio.sleep(1)
    assert prefetched == expected
