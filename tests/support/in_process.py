"""A node inside the test's own process, on a directory store. Nothing is mounted, so it needs no root."""

import contextlib

from cache_tiers.stores.directory import DirectoryStore
from casfs.cache_layout import CacheLayout
from casfs.node.node import Limits, Node
from tests.support.indexing import MIB, index_into, noise
from tests.support.layers import directory, file, layer, oci_image, symlink

FILES = {"small": noise(20_000, 1), "large": noise(3 * MIB, 2)}


class InProcessNode:
    def __init__(self, path, nursery):
        self.path = path
        self.store = DirectoryStore(path / "store")
        self.layout = CacheLayout(path / "cache")
        self.layout.claim()
        self.node = Node(nursery, self.layout, Limits(100 * MIB, 16 * MIB, 60), None)

    def index(self, name="app", files=FILES):
        entries = [file(f"d/{path}", data, uid=7, xattrs={"user.note": b"x"}) for path, data in files.items()]
        source = oci_image(self.path / "source", layer(directory("d"), *entries, symlink("link", "d/small")))
        return index_into(self.store, source, name)[0]

    async def find(self, name="app"):
        return await self.node.resolver.by_name(self.store.url, name)

    @contextlib.contextmanager
    def store_away(self):
        (self.path / "store").rename(self.path / "away")
        self.node.tiers.read_timeout = 0.2
        yield
        self.node.tiers.read_timeout = 60
        (self.path / "away").rename(self.path / "store")


async def loaded_node(path, nursery):
    rig = InProcessNode(path, nursery)
    rig.index()
    await rig.node.load_cache()
    return rig
