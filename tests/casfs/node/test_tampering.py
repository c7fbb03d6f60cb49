"""Whatever a writer does to a signed store, a node that trusts the signer gives the signer's bytes or an error."""

import collections
import contextlib
import os
import random
import shutil
import tempfile
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import trio
from msgspec.structs import replace

from cache_tiers import tiers
from cache_tiers.digest import digest_of
from cache_tiers.errors import Error, NotFound
from cache_tiers.stores.directory import DirectoryStore
from cache_tiers.tasks import blocking
from casfs.checkpoints.catalog import usable_checkpoints
from casfs.checkpoints.publish import Publisher
from casfs.node import resolve
from casfs.node.keyring import Unlocked
from indexer.format import chains, checkpoints, learned, names
from indexer.format.checkpoint_keys import CheckpointKeys, read_keys
from indexer.format.layers import LAYER, WITNESS
from indexer.format.metadata import load_index
from indexer.format.profile_reads import Read
from indexer.format.signatures import Untrusted
from indexer.gc import marks
from indexer.gc.collect import collect
from indexer.promote.tag import tag_image
from tests.support.in_process import InProcessNode
from tests.support.indexing import files_of, index_into, noise
from tests.support.layers import file, layer, oci_image
from tests.support.maintenance import DAY, add_profile, problems
from tests.support.node import CHECKPOINT_KEY
from tests.support.signing import Key, forge, holding, objects, plant

SIGNER, INTRUDER = Key.new(), Key.new()
APP = names.ImageRef("app")
SIGNED = {"names": names.HEAD, "history": names.EVENT, "layers": LAYER, "chains": chains.CHAIN, "blobs": WITNESS}
KINDS = [
    *SIGNED,
    "index",
    "erofs",
    "locations",
    "profile",
    "packs",
    "hooks",
    "lineage",
    "learned",
    "settings",
    "signed",
    "gc",
    "checkpoints",
]
MEMORY = {"pages": noise(300_000, "pages"), "mapped": noise(300_000, "new")}


def files(top, base="base"):
    return {"base": base.encode() * 50, "large": noise(300_000, top), "top": top.encode() * 50}


def source(directory, top, base="base"):
    lower, *upper = (file(name, data) for name, data in files(top, base).items())
    return oci_image(directory / "sources", layer(lower), layer(*upper), tag=top)


def kind_of(key):
    return key.split("/")[2 if key.startswith("images/") else 0]


def add_checkpoint(store, image, keys, memory):
    launch = checkpoints.Launch("runc", ["app"], {}, "/", "", [], "")
    draft = checkpoints.Checkpoint(image, "app", launch, checkpoints.Machine("1", "x86_64", [], [], ""), b"", 0, 1.0)
    with tempfile.TemporaryDirectory() as folder, marks.writing(store) as writer:
        for name, data in memory.items():
            Path(folder, name).write_bytes(data)
        publisher = Publisher(store, writer, keys)
        publisher.publish(publisher.store_folder(draft, Path(folder), print), {image: [Read(b"/top", 0, 9)]})


@pytest.fixture(autouse=True)
def _quick_and_trusting(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    monkeypatch.setattr(tiers, "_MOST_BAD_ANSWERS", 2)
    monkeypatch.setattr(resolve, "_PULL_TO_MOUNT", 0)
    with holding(trust=[SIGNER]):
        yield


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    """A signed store in which `app` has moved once, what it held before that, and two forgeries of it."""
    directory = tmp_path_factory.mktemp("world")
    store, real = DirectoryStore(directory / "store"), source(directory, "new")

    def add_hints(store):
        digest = names.resolve(store, APP)
        add_profile(store, digest, "app", b"/top", b"/large")
        learned.save_records(store, digest, [learned.Record(store.stat("settings").modified, 1, [Read(b"/top", 0, 9)])])

    with holding(SIGNER):
        old, _ = index_into(store, source(directory, "old"))
        add_hints(store)
        add_checkpoint(store, old, read_keys(CHECKPOINT_KEY), {"pages": b"of the old build"})
        earlier = objects(store)
        index_into(store, source(directory, "other"), "other")
        digest, _ = index_into(store, real)
        add_hints(store)
        add_checkpoint(store, digest, read_keys(CHECKPOINT_KEY), MEMORY)
        collect(store, grace=DAY)
    forgeries = [DirectoryStore(directory / name) for name in ("unsigned", "intruders")]
    for forged, key in zip(forgeries, (None, INTRUDER), strict=True):
        forge(forged, real, source(directory, "evil", "evil"), "app", key)
        with holding(key):
            add_hints(forged)
        plant(forged, store)
        add_checkpoint(forged, digest, CheckpointKeys([bytes(32)]), {"pages": b"evil"})
    chain_ids = chains.chain_ids(load_index(store, digest).tables.diff_ids)
    return SimpleNamespace(
        store=store, digest=digest, real=real, earlier=earlier, forgeries=forgeries, chain_ids=chain_ids
    )


@contextlib.asynccontextmanager
async def node_on_copy(store, path):
    shutil.copytree(store.url, path / "store")
    async with trio.open_nursery() as nursery:
        rig = InProcessNode(path, nursery)
        await rig.node.load_cache()
        yield rig
        nursery.cancel_scope.cancel()


async def read_all(handle):
    """Return what a container would see. The kernel mounts the EROFS image, and asks the node for the files."""
    with handle as image:
        index = image.index
        with open(await blocking(image.metadata.erofs_path, index), "rb") as erofs:
            assert digest_of(erofs.read()) == index.tables.erofs
        ids = {path.decode()[1:]: index.content_of(index.inode(number)) for path, number in index.walk()}
        return {path: bytes(await image.files.read(each, 0, 1 << 20)) for path, each in ids.items() if each is not None}


async def by_name(rig):
    return await read_all((await rig.find()).handle)


async def by_chain(rig, chain_id):
    return await read_all(await rig.node.resolver.by_chain(await rig.node.open_images.store(rig.store.url), chain_id))


async def by_checkpoint(rig, digest):
    """Take the steps of `casfs run app@DIGEST`, up to the files that the runtime would restore."""
    found = await rig.node.resolver.by_name(rig.store.url, f"app@{digest.hex()}", checkpoints=True)
    found.handle.release()
    catalog = checkpoints.decode_catalog(found.checkpoints, digest) if found.checkpoints else []
    [saved] = usable_checkpoints(catalog, digest, "", CHECKPOINT_KEY)
    rig.node.open_images.keyring.add(Unlocked(rig.store.url, digest, saved.files, saved.key))
    return await read_all((await rig.find(f"checkpoint@{saved.files.hex()}")).handle)


def attack(store, world, kind, how, draw):
    """Do one thing to every object of a kind."""
    ours = {key: data for key, data in objects(store).items() if kind_of(key) == kind}
    assert ours, kind
    forged = draw.choice(world.forgeries)
    plant(store, forged)
    theirs = {key: data for key, data in objects(forged).items() if kind_of(key) == kind and data != ours.get(key)}
    for key, data in sorted(ours.items()):
        planted = theirs.get(key) or draw.choice(sorted(theirs.values()) or [b""])
        match how:
            case "flip":
                place = draw.randrange(len(data))
                store.put(key, data[:place] + bytes([data[place] ^ 1 << draw.randrange(8)]) + data[place + 1 :])
            case "forge":
                store.put(key, planted)
            case "edit" if kind in SIGNED:  # The forger's fields, under the signer's signature.
                signature = SIGNED[kind].decode(data, key).signature
                store.put(key, SIGNED[kind].encode(replace(SIGNED[kind].decode(planted, key), signature=signature)))
            case "edit":
                store.put(key, data[: draw.randrange(len(data))])
            case "swap":
                store.put(key, draw.choice([ours[other] for other in sorted(ours) if other != key] or [data]))
            case "replay" if key in world.earlier:
                store.put(key, world.earlier[key])
            case "replay" | "delete":
                store.delete(key)
    if how == "forge":
        for key in theirs.keys() - ours.keys():
            store.put(key, theirs[key])


@pytest.mark.parametrize("kind", KINDS)
async def test_no_change_to_a_signed_store_gives_other_bytes(world, tmp_path, kind):
    seen = collections.Counter()
    for how in "flip", "forge", "edit", "swap", "replay", "delete":
        async with node_on_copy(world.store, tmp_path / how) as rig:
            attack(rig.store, world, kind, how, random.Random(f"{kind} {how}"))
            # An empty node cannot know that a name once had a later value.
            named = [files("new"), files("old")] if (kind, how) == ("names", "replay") else [files("new")]
            for read, right in (
                (lambda: by_chain(rig, world.chain_ids[0]), [{"base": files("new")["base"]}]),
                (lambda: by_chain(rig, world.chain_ids[1]), [files("new")]),
                (lambda: by_name(rig), named),
                (lambda: by_checkpoint(rig, world.digest), [MEMORY]),
            ):
                try:
                    assert await read() in right, how
                    seen["right"] += 1
                except Error:
                    seen["refused"] += 1

            if how not in ("forge", "swap"):
                continue
            # Nor can the writer get the signer to sign something for it, and a repair puts the image right.
            for each in list(checkpoints.record_keys(rig.store)):
                checkpoints.remove_checkpoint(rig.store, *each)
            rig.store.delete(marks.MARKS_KEY)  # As the message about damaged marks tells the user.
            with holding(SIGNER):
                with contextlib.suppress(Error):
                    index_into(rig.store, world.real, "again")
                    assert files_of(rig.store, "again") == files("new"), how
                digest, _ = index_into(rig.store, world.real, repair=True)
            assert not problems(rig.store, digest), how
            assert files_of(rig.store) == files("new"), how
    needed = kind in ("names", "layers", "chains", "index", "erofs", "locations", "packs", "checkpoints")
    assert bool(seen["refused"]) == needed


async def test_checking_signatures_takes_no_request(world, tmp_path, monkeypatch):
    asked = [[], []]
    for keys, trust in zip(asked, ([], [SIGNER]), strict=True):
        async with node_on_copy(world.store, tmp_path / str(len(trust))) as rig:
            store = await rig.node.open_images.store(rig.store.url)
            monkeypatch.setattr(store, "get", get := mock.Mock(wraps=store.get))
            with holding(trust=trust):
                assert await by_chain(rig, world.chain_ids[1]) == await by_name(rig) == files("new")
                assert await by_checkpoint(rig, world.digest) == MEMORY
            keys += sorted(call.args[0] for call in get.call_args_list)
    assert asked[0] == asked[1]
    assert "names/app/latest" in asked[0]


async def test_without_trust_the_forgery_works_and_a_repair_ends_it_on_a_node_that_has_it(world, tmp_path):
    with holding():
        async with node_on_copy(world.forgeries[0], tmp_path) as rig:
            base, top = world.chain_ids
            running = await rig.node.resolver.by_chain(await rig.node.open_images.store(rig.store.url), top)
            assert await by_chain(rig, base) == {"base": b"evil" * 50}
            assert await by_chain(rig, top) == await by_name(rig) == files("evil", "evil")
            assert index_into(rig.store, world.real, repair=True)[1].layers_read == 2
            assert await by_chain(rig, base) == {"base": b"base" * 50}
            assert await by_chain(rig, top) == await by_name(rig) == files("new")
            running.release()


async def test_a_node_refuses_a_name_that_is_older_than_one_it_has_seen(world, tmp_path):
    async with node_on_copy(world.store, tmp_path) as rig:
        assert await by_name(rig) == files("new")
        for key in objects(rig.store, "names/app/", "history/app/"):
            rig.store.delete(key)
        with pytest.raises(NotFound):
            await by_name(rig)
        for key, data in world.earlier.items():
            rig.store.put(key, data)
        rig.node.aliases.load()  # As after a restart.
        with pytest.raises(Untrusted, match=r"older than one that this node has seen.*casfs tag app:latest app:latest"):
            await by_name(rig)
        with holding(SIGNER):
            tag_image(rig.store, APP, APP, print)
        assert await by_name(rig) == files("old")


@pytest.mark.parametrize("trusted_then", [[], [INTRUDER]], ids=["nothing", "another key"])
async def test_an_outage_does_not_bring_back_a_name_that_is_not_trusted_now(world, tmp_path, trusted_then):
    async with node_on_copy(world.forgeries[1], tmp_path) as rig:
        with holding(trust=trusted_then):
            assert await by_name(rig) == files("evil", "evil")
        with pytest.raises(Untrusted, match="which CASFS_TRUST does not have"):
            await by_name(rig)
        with rig.store_away(), pytest.raises(Error):
            await by_name(rig)


async def test_layers_that_containerd_has_outlive_the_first_setting_of_trust_but_not_the_loss_of_it(world, tmp_path):
    top = world.chain_ids[1]
    async with node_on_copy(world.forgeries[0], tmp_path) as rig:
        with holding():
            before = await by_chain(rig, top)
        assert await by_chain(rig, top) == before
        assert not rig.node.resolver.known(rig.store, top)
        with holding(SIGNER):
            index_into(rig.store, world.real)
        assert await by_chain(rig, top) == files("new")
        with holding(trust=[INTRUDER]), pytest.raises(Untrusted, match="no longer trusted"):
            await by_chain(rig, top)
