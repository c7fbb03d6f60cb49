"""The FUSE handlers, called as the kernel would call them, with no mount."""

import errno
import inspect
import os
import stat
import struct

import pytest
import trio
import trio.testing

from cache_tiers.counters import Counters
from cache_tiers.digest import digest_of
from casfs.fuse.handlers import Handlers
from casfs.fuse.slots import Slots, root_inode
from casfs.fuse.views import FilesView, TreeView
from casfs.fuse.wire import ROOT_INODE, Opcode, Request
from tests.support.in_process import FILES, loaded_node

SLOT = 3


class Entry:
    def __init__(self, reply):
        self.inode, self.valid, self.size, self.mode, self.uid = struct.unpack_from("<Q8xQ24xQ44xI4xI", reply)


class Kernel:
    def __init__(self, rig, image):
        self.rig, self.image, self.counters = rig, image, Counters()
        self.slots = Slots(rig.layout.slot, (rig.layout.fuse, -1), (rig.layout.fuse.with_name("large"), -1))
        self.handlers = Handlers(-1, self.slots.main.view_of, self.counters, timeout=5)
        self.fill()

    def fill(self):
        async def read_large(file_id, offset, length):
            return b"L" * length

        index, read, files = self.image.index, self.image.files.read, root_inode(SLOT, "files")
        tree = TreeView(root_inode(SLOT, "tree"), index, read)
        self.slots.fill(SLOT, tree, FilesView(files, index, read), FilesView(files, index, read_large))

    async def ask(self, opcode, inode, body=b""):
        reply = self.handlers.answer(Request(opcode, 1, inode, os.getpid(), body))
        return await reply if inspect.iscoroutine(reply) else reply

    async def walk(self, path):
        inode = ROOT_INODE
        for name in f"{SLOT}.{path}".encode().split(b"/"):
            inode = (entry := Entry(await self.ask(Opcode.LOOKUP, inode, name + b"\0"))).inode
        return entry

    async def open(self, path):
        inode = (await self.walk(path)).inode
        return inode, struct.unpack_from("<Q", await self.ask(Opcode.OPEN, inode, struct.pack("<I4x", os.O_RDONLY)))[0]

    async def read(self, opened, offset, length):
        return await self.ask(Opcode.READ, opened[0], struct.pack("<QQI", opened[1], offset, length))

    async def xattr(self, inode, name, room):
        return await self.ask(Opcode.GETXATTR, inode, struct.pack("<I4x", room) + name + b"\0")


@pytest.fixture
async def kernel(tmp_path, nursery):
    rig = await loaded_node(tmp_path, nursery)
    with (await rig.find()).handle as image:
        yield Kernel(rig, image)


async def test_the_tree_has_the_images_attributes_links_and_xattrs(kernel):
    small = await kernel.walk("tree/d/small")
    assert (stat.S_ISREG(small.mode), small.size, small.uid) == (True, 20_000, 7)
    assert await kernel.ask(Opcode.READLINK, (await kernel.walk("tree/link")).inode) == b"d/small"
    assert await kernel.xattr(small.inode, b"user.note", room=10) == b"x"
    assert await kernel.xattr(small.inode, b"user.note", room=0) == struct.pack("<I4x", 1)
    assert await kernel.xattr(small.inode, b"user.other", room=10) == errno.ENODATA


@pytest.mark.parametrize("path", ["tree/d/absent", "files/00", "files/not hex", "other"])
async def test_a_missing_name_is_an_entry_that_the_kernel_may_remember(kernel, path):
    entry = await kernel.walk(path)
    assert entry.inode == 0 and entry.valid > 0


@pytest.mark.parametrize("path", ["tree/d/large", f"files/{digest_of(FILES['large']).hex()}"])
async def test_a_file_reads_the_same_by_path_and_by_digest(kernel, path):
    assert await kernel.read(await kernel.open(path), 100_000, 1 << 17) == FILES["large"][100_000:][: 1 << 17]


async def test_the_second_connection_has_its_own_view_of_the_files_and_no_tree(kernel):
    kernel.handlers = Handlers(-1, kernel.slots.large.view_of, kernel.counters)
    assert await kernel.read(await kernel.open(f"files/{digest_of(FILES['large']).hex()}"), 0, 4) == b"LLLL"
    assert (await kernel.walk("tree")).inode == 0


async def test_writing_overlong_names_and_unknown_requests_are_refused(kernel):
    tree, small = await kernel.walk("tree"), await kernel.walk("tree/d/small")
    assert await kernel.ask(Opcode.OPEN, small.inode, struct.pack("<I4x", os.O_RDWR)) == errno.EROFS
    assert await kernel.ask(Opcode.LOOKUP, tree.inode, b"n" * 256) == errno.ENAMETOOLONG
    assert await kernel.ask(999, tree.inode) == errno.ENOSYS


async def test_a_read_that_the_store_cannot_answer_fails_alone(kernel):
    opened = await kernel.open("tree/d/large")
    with kernel.rig.store_away():
        assert await kernel.read(opened, 2 << 20, 4096) == errno.EIO
    assert await kernel.read(opened, 2 << 20, 4096) == FILES["large"][2 << 20 :][:4096]
    assert (kernel.counters.errors["read"], kernel.counters.errors["internal"]) == (1, 0)


async def test_a_reply_that_is_shorter_than_the_index_says_is_never_sent(kernel, monkeypatch):
    async def short(*_):
        return b"short"

    opened = await kernel.open("tree/d/small")
    monkeypatch.setattr(kernel.image.tiers, "read", short)
    assert await kernel.read(opened, 0, 4096) == errno.EIO


async def test_a_handle_of_an_image_that_has_gone_gives_eio(kernel):
    opened = await kernel.open("tree/d/small")
    kernel.slots.empty(SLOT)
    assert await kernel.read(opened, 0, 10) == errno.EIO


async def test_after_a_restart_an_old_handle_waits_for_its_image(kernel, nursery):
    opened = await kernel.open("tree/d/small")
    kernel.slots.empty(SLOT)
    kernel.slots.awaited[SLOT] = trio.Event()

    async def load_later():
        await trio.testing.wait_all_tasks_blocked()
        kernel.fill()

    nursery.start_soon(load_later)
    assert await kernel.read(opened, 0, 10) == FILES["small"][:10]


async def test_slot_numbers_are_not_handed_out_again_after_a_restart(kernel):
    layout = kernel.rig.layout
    before = [await kernel.slots.next_number() for _ in range(3)]
    assert SLOT not in before
    assert await Slots(layout.slot, (layout.fuse, -1), None).next_number() > max(before)
