"""Keeping track of mounts. A dictionary stands in for the kernel's mount table."""

import pytest

from cache_tiers.errors import Error
from casfs import syscalls
from casfs.fuse.slots import Slots
from casfs.mounts.mounter import Mounter
from casfs.mounts.mounts import Mounts
from casfs.mounts.table import MountRecord
from casfs.prefetch.prefetcher import Prefetcher
from tests.support.in_process import loaded_node


@pytest.fixture
def points(monkeypatch):
    table = {}

    async def mount(self, record, image, mode):
        if record.id == "refused":
            raise Error("the kernel refuses")
        table[str(record.path)] = record.shows = f"0:1 /{record.id}"
        self.table.save(record)

    monkeypatch.setattr(Mounter, "mount", mount)
    monkeypatch.setattr(Mounter, "unmount", lambda self, point, force: table.pop(point))
    monkeypatch.setattr(Slots, "is_in_use", lambda self, slot: False)
    monkeypatch.setattr(syscalls, "our_mounts", lambda: dict(table))
    monkeypatch.setattr(syscalls, "is_shown_anywhere", lambda shows: shows in table.values())
    monkeypatch.setattr(syscalls, "detach", lambda path: None)
    return table


@pytest.fixture
async def rig(tmp_path, nursery, points):
    return await loaded_node(tmp_path, nursery)


def start(rig, session="first"):
    slots = Slots(rig.layout.slot, (rig.layout.fuse, -1), None)
    return Mounts(rig.node, Prefetcher(rig.node), rig.layout, slots, session)


async def add(rig, mounts, name, **fields):
    with (await rig.find()).handle as image:
        target = f"/mnt/{name}".encode()
        record = MountRecord(name, "mount", target, rig.store.url, "app", image.index.digest, "first", 0, **fields)
        await mounts.add(record, image, "auto")
        return record


async def test_mounts_of_an_image_share_a_slot_and_hold_it_until_the_last_goes(rig):
    mounts = start(rig)
    one, two, recording = [await add(rig, mounts, name, recording=name == "c") for name in "abc"]
    assert one.slot == two.slot != recording.slot
    for name in "abc":
        assert rig.node.open_images.images
        await mounts.remove(name)
    assert not (rig.node.open_images.images or mounts.live or mounts.table.load())


async def test_a_mount_that_fails_leaves_nothing_behind(rig):
    mounts = start(rig)
    with pytest.raises(Error, match="refuses"):
        await add(rig, mounts, "refused")
    assert not (rig.node.open_images.images or mounts.live or mounts.table.load())


async def test_a_mount_that_was_moved_is_followed_and_one_that_was_unmounted_is_let_go(rig, points):
    mounts = start(rig)
    await add(rig, mounts, "moved")
    await add(rig, mounts, "gone")
    points["/elsewhere"] = points.pop("/mnt/moved")
    del points["/mnt/gone"]
    await mounts.notice_unmounted()
    assert {name: mount.point for name, mount in mounts.live.items()} == {"moved": "/elsewhere"}


async def test_an_unmounted_image_is_served_while_a_container_still_has_it(rig, points):
    mounts = start(rig)
    record = await add(rig, mounts, "weights")
    points["/in/a/container"] = record.shows
    await mounts.remove("weights")
    await mounts.forget_unused()
    assert mounts.live["weights"].image and mounts.table.load()[0].detached
    del points["/in/a/container"]
    await mounts.forget_unused()
    assert not mounts.live


@pytest.mark.parametrize(
    ("session", "served", "stale"), [("first", ["kept"], ["lost"]), ("next", [], ["kept", "lost"])]
)
async def test_a_new_process_takes_over_what_stands_on_its_own_connection(rig, points, session, served, stale):
    mounts = start(rig)
    await add(rig, mounts, "kept")
    await add(rig, mounts, "lost")
    del points["/mnt/lost"]
    successor = start(rig, session)
    assert sorted(record.id for record in await successor.take_over()) == stale
    assert [name for name, mount in successor.live.items() if mount.image] == served
