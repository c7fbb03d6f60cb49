"""The FUSE handlers, called as the kernel would call them, with no mount."""

import errno
import os
import stat
from collections import Counter
from types import SimpleNamespace

import pytest
import trio
import trio.testing
from pyfuse3 import ROOT_INODE, FUSEError

from cache_tiers.digest import digest_of
from casfs.fuse.handlers import Handlers
from casfs.fuse.slots import Slots, root_inode
from casfs.fuse.views import FilesView, TreeView
from tests.support.in_process import FILES, loaded_node

SLOT = 3
CALLER = SimpleNamespace(pid=os.getpid())


class Kernel:
    def __init__(self, rig, image):
        self.rig, self.image, self.errors = rig, image, Counter()
        self.slots = Slots(rig.layout.slot, (rig.layout.fuse, -1), None)
        self.handlers = Handlers(self.slots.main.view_of, self.errors, patience=5)
        self.fill()

    def fill(self):
        files = FilesView(root_inode(SLOT, "files"), self.image.index, self.image.files.read)
        self.slots.fill(SLOT, TreeView(root_inode(SLOT, "tree"), self.image.index, self.image.files.read), files, files)

    async def walk(self, path):
        inode = ROOT_INODE
        for name in f"{SLOT}.{path}".encode().split(b"/"):
            inode = (entry := await self.handlers.lookup(inode, name, CALLER)).st_ino
        return entry

    async def open(self, path, flags=os.O_RDONLY):
        return (await self.handlers.open((await self.walk(path)).st_ino, flags, CALLER)).fh


@pytest.fixture
async def kernel(tmp_path, nursery):
    rig = await loaded_node(tmp_path, nursery)
    with (await rig.find()).hold as image:
        yield Kernel(rig, image)


async def fails_with(number, request):
    with pytest.raises(FUSEError) as raised:
        await request
    assert raised.value.errno == number


async def test_the_tree_has_the_images_attributes_links_and_xattrs(kernel):
    small, handlers = await kernel.walk("tree/d/small"), kernel.handlers
    assert (stat.S_ISREG(small.st_mode), small.st_size, small.st_uid) == (True, 20_000, 7)
    assert await handlers.readlink((await kernel.walk("tree/link")).st_ino, CALLER) == b"d/small"
    assert await handlers.getxattr(small.st_ino, b"user.note", CALLER) == b"x"
    await fails_with(errno.ENODATA, handlers.getxattr(small.st_ino, b"user.other", CALLER))


@pytest.mark.parametrize("path", ["tree/d/absent", "files/00", "files/not hex", "other"])
async def test_a_missing_name_is_an_entry_that_the_kernel_may_remember(kernel, path):
    entry = await kernel.walk(path)
    assert entry.st_ino == 0 and entry.entry_timeout > 0


@pytest.mark.parametrize("path", ["tree/d/large", f"files/{digest_of(FILES['large']).hex()}"])
async def test_a_file_reads_the_same_by_path_and_by_digest(kernel, path):
    assert await kernel.handlers.read(await kernel.open(path), 100_000, 1 << 17) == FILES["large"][100_000:][: 1 << 17]


async def test_writing_and_overlong_names_are_refused(kernel):
    await fails_with(errno.EROFS, kernel.open("tree/d/small", os.O_RDWR))
    await fails_with(errno.ENAMETOOLONG, kernel.walk("tree/" + "n" * 256))


async def test_a_read_that_the_store_cannot_answer_fails_alone(kernel):
    handle = await kernel.open("tree/d/large")
    with kernel.rig.store_away():
        await fails_with(errno.EIO, kernel.handlers.read(handle, 2 << 20, 4096))
    assert await kernel.handlers.read(handle, 2 << 20, 4096) == FILES["large"][2 << 20 :][:4096]
    assert kernel.errors == {"read": 1}


async def test_a_handle_of_an_image_that_has_gone_gives_eio(kernel):
    handle = await kernel.open("tree/d/small")
    kernel.slots.empty(SLOT)
    await fails_with(errno.EIO, kernel.handlers.read(handle, 0, 10))


async def test_after_a_restart_an_old_handle_waits_for_its_image(kernel, nursery):
    handle = await kernel.open("tree/d/small")
    kernel.slots.empty(SLOT)
    kernel.slots.awaited[SLOT] = trio.Event()

    async def load_later():
        await trio.testing.wait_all_tasks_blocked()
        kernel.fill()

    nursery.start_soon(load_later)
    assert await kernel.handlers.read(handle, 0, 10) == FILES["small"][:10]


async def test_slot_numbers_are_not_handed_out_again_after_a_restart(kernel):
    layout = kernel.rig.layout
    before = [await kernel.slots.next_number() for _ in range(3)]
    assert SLOT not in before
    assert await Slots(layout.slot, (layout.fuse, -1), None).next_number() > max(before)
