"""gc removes images that a node has mounted or pinned."""

import shutil
from types import SimpleNamespace

import pytest

from cache_tiers.errors import Denied, Unavailable
from cache_tiers.fetch.requests import Priority
from cache_tiers.stores.directory import DirectoryStore
from cache_tiers.stores.opener import open_store
from casfs.cache_layout import CacheLayout
from casfs.daemon.rescue import Rescue
from casfs.node.node import Limits, Node
from casfs.prefetch import warming
from casfs.prefetch.prefetcher import Prefetcher
from indexer.format import chains, names
from indexer.format.metadata import load_index
from indexer.gc.collect import collect
from tests.casfs.daemon.nodes import MIB, kill
from tests.support.in_process import loaded_node
from tests.support.layers import file, layer, oci_image
from tests.support.maintenance import add_image, age, keys, noise, problems
from tools.servers import wait_until


def add(store, tmp_path, name, *contents):
    return add_image(store, oci_image(tmp_path / "img", *(layer(file("a", each)) for each in contents)), name)


def mark(store, *removed):
    for name in removed:
        names.remove_name(store, names.parse_image(name))
    age(store, 31)
    collect(store)


def sweep(store):
    age(store, 1)
    return collect(store).deleted


def test_mounted_and_pinned_images_outlive_gc(make_node, tmp_path):
    node = make_node()
    store = open_store(node.store)
    contents = {name: noise(name, 3 * MIB) for name in ("mounted", "pinned", "live")}
    digests = {name: add(store, tmp_path, name, data).hex() for name, data in contents.items()}
    root = node.mount("mounted")
    node.mount("live")
    node("warm", "pinned", "--pin")
    mark(store, "mounted", "pinned")
    kill(node.server)  # The next one looks at once.

    def fetched():
        return {each["digest"][7:] for each in node.call("cache_list")["images"] if each["resident"] == each["size"]}

    wait_until(lambda: node.log.count("no longer needs its store") == 2, "the marked images to be fetched", 30)
    assert fetched() == {digests["mounted"], digests["pinned"]}
    assert sweep(store).images == 2
    assert (root / "a").read_bytes() == contents["mounted"]
    assert (node.mount(f"pinned@{digests['pinned']}") / "a").read_bytes() == contents["pinned"]


class Rig:
    """A node with a cache of 20 MB, on which every image that is opened counts as mounted."""

    def __init__(self, path, nursery):
        self.store = DirectoryStore(path / "store")
        (layout := CacheLayout(path / "cache")).claim()
        self.node = Node(nursery, layout, Limits(20 * MIB, MIB, 1), None)
        self.mounts = SimpleNamespace(live={}, prefetcher=Prefetcher(self.node))
        self.rescue = Rescue(self.node, self.mounts)

    async def mount(self, name):
        if name.startswith("sha256:"):
            handle = await self.node.resolver.by_chain(await self.node.open_images.store(self.store.url), name)
        else:
            handle = (await self.node.resolver.by_name(self.store.url, name)).handle
        self.mounts.live[name] = handle
        return handle.image

    async def look(self):
        await self.rescue.look()
        await self.mounts.prefetcher.finished(lambda image: True)


@pytest.fixture
async def rig(tmp_path, nursery):
    rig = Rig(tmp_path, nursery)
    await rig.node.load_cache()
    return rig


def is_whole(image):
    return image.resident() == image.index.tables.size


async def test_a_snapshot_built_from_layers_is_fetched_only_once_its_chain_is_marked(rig, tmp_path):
    digest = add(rig.store, tmp_path, "app", noise(1, MIB), noise(2, MIB))
    image = await rig.mount(chains.chain_ids(load_index(rig.store, digest).tables.diff_ids)[0])
    mark(rig.store)
    await rig.look()
    assert image.resident() == 0
    mark(rig.store, "app")
    await rig.look()
    assert is_whole(image)


async def test_an_image_that_is_kept_compressed_is_not_evicted_once_gc_has_deleted_it(rig, tmp_path):
    blocks = b"".join(noise(seed, 4096) * 8 for seed in range(800))
    add(rig.store, tmp_path, "app", blocks)
    image = await rig.mount("app")
    mark(rig.store, "app")
    await rig.look()
    assert sweep(rig.store).images == 1
    # As after a restart, when no mark tells of the image any more.
    rig.node.retention.irreplaceable, rig.rescue = frozenset(), Rescue(rig.node, rig.mounts)
    await rig.look()
    for seed in range(4):
        add(rig.store, tmp_path, f"other{seed}", noise(f"other{seed}", 7 * MIB))
        other = await rig.mount(f"other{seed}")
        for request in other.tiers.fetch(other.origin, range(len(other.index.chunks)), Priority.WARM):
            await request.done.wait()
    assert rig.node.counters.evictions
    assert is_whole(image)
    assert rig.node.counters.errors["gc"] == 0


@pytest.mark.parametrize("may_write", [True, False])
async def test_an_image_that_does_not_fit_is_spared_or_else_reported(rig, tmp_path, monkeypatch, may_write):
    def deny(*arguments):
        raise Denied("read-only")

    digest = add(rig.store, tmp_path, "app", noise(1, 21 * MIB))
    image = await rig.mount("app")
    mark(rig.store, "app")
    age(rig.store, 1)
    with monkeypatch.context() as patch:
        if not may_write:
            patch.setattr(DirectoryStore, "put", deny)
        await rig.look()
    assert image.resident() == 0
    assert rig.node.counters.errors["gc"] == (not may_write)
    assert collect(rig.store).deleted.images == (not may_write)
    assert bool(problems(rig.store, digest)) == (not may_write)
    if may_write:
        rig.mounts.live.clear()
        mark(rig.store)
        await rig.look()
        assert sweep(rig.store).images == 1
        assert keys(rig.store, "gc/") == {"gc/marks"}


async def test_a_look_at_unchanged_marks_costs_one_request(rig, tmp_path):
    add(rig.store, tmp_path, "app", noise(1))
    await rig.mount("app")
    mark(rig.store)
    await rig.look()
    before = rig.node.counters.store_requests
    await rig.look()
    assert rig.node.counters.store_requests == before + 1


async def test_a_wipe_during_a_fetch_is_not_taken_for_a_cache_that_is_too_small(tmp_path, nursery):
    """That would be a lasting reason, and a rescue would not be tried again for an hour."""
    rig = await loaded_node(tmp_path, nursery)

    async def wipe(done, total):
        shutil.rmtree(rig.node.disk.root, ignore_errors=True)

    with (await rig.find()).handle as image, pytest.raises(Unavailable, match="the cache lost files"):
        await warming.warm_all(image, Priority.WARM, wipe)
