"""What the root daemon's two FUSE connections show: a numbered slot for each image.

The first has `<slot>.tree` and `<slot>.files`. The second has `<slot>.files` too, with only the large data files.
A slot's number is in all of its inode numbers. Numbers are handed out in turn and remembered across restarts, so that
an inode that the kernel still holds can never come to mean another image's file.
"""

import contextlib
import os
import random
import re
from collections.abc import Mapping
from pathlib import Path

import trio

from cache_tiers.errors import NotFound
from cache_tiers.tasks import blocking
from casfs.fuse import device
from casfs.fuse.handlers import INODE_BITS, NotYet
from casfs.fuse.views import View
from casfs.fuse.wire import ROOT_INODE, Attributes

_VIEW_BITS = 22
_SLOTS = 1 << INODE_BITS - _VIEW_BITS - 1
_KINDS = ("tree", "files")


def root_inode(slot: int, kind: str) -> int:
    return 2 * slot + _KINDS.index(kind) << _VIEW_BITS


class Top(View):
    """The top directory of one connection."""

    def __init__(self, mountpoint: Path, descriptor: int, awaited: Mapping[int, trio.Event]) -> None:
        super().__init__(ROOT_INODE)
        self.mountpoint = mountpoint
        self.descriptor = descriptor
        self.views: dict[int, View] = {0: self}
        self._awaited = awaited

    def add(self, view: View) -> None:
        self.views[view.root >> _VIEW_BITS] = view

    def path(self, slot: int, kind: str) -> Path:
        return self.mountpoint / f"{slot}.{kind}"

    def view_of(self, inode: int) -> View:
        try:
            return self.views[inode >> _VIEW_BITS]
        except KeyError:
            if (ready := self._awaited.get(inode >> _VIEW_BITS + 1)) is not None:
                raise NotYet(ready) from None
            raise NotFound("the file belongs to an image that is no longer mounted") from None

    def lookup(self, parent: int, name: bytes) -> Attributes | None:
        match = re.fullmatch(rb"([1-9]\d*)\.(tree|files)", name)
        view = self.views.get(2 * int(match[1]) + (match[2] == b"files")) if match else None
        return view.attributes(view.root) if view else None


class Slots:
    def __init__(
        self, counter: Path, main: tuple[Path, int], large: tuple[Path, int] | None, used: bool = False
    ) -> None:
        """Each connection is a mount point and a descriptor. A supervisor of an earlier release has no `large`.

        `used` says that the connections have been served before.
        """
        self.awaited: dict[int, trio.Event] = {}
        """Slots that were taken over, and whose index has yet to be loaded."""
        self.main = Top(*main, self.awaited)
        self.large = Top(*large, self.awaited) if large else None
        self._tops = [self.main, self.large] if self.large else [self.main]
        self.counter = counter
        try:
            self._last = int.from_bytes(counter.read_bytes()[:8], "little")
        except FileNotFoundError:
            # The kernel may still hold inodes of the first slots, so continue from a much higher number.
            self._last = random.randrange(_SLOTS // 2, _SLOTS - 1) if used else 0
            with contextlib.suppress(OSError):
                self.save_counter()

    def save_counter(self) -> None:
        """Write the counter in place, which needs no free space. This blocks."""
        with open(os.open(self.counter, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
            file.write(self._last.to_bytes(8, "little"))

    async def next_number(self) -> int:
        number = self._last = self._last % (_SLOTS - 1) + 1
        await blocking(self.save_counter)
        return await self.next_number() if 2 * number in self.main.views else number

    def fill(self, slot: int, tree: View, files: View, large_files: View) -> None:
        self.awaited.pop(slot, trio.Event()).set()
        self.main.add(tree)
        self.main.add(files)
        if self.large:
            self.large.add(large_files)

    def empty(self, slot: int) -> None:
        self.awaited.pop(slot, trio.Event()).set()
        for top in self._tops:
            top.views.pop(2 * slot, None)
            top.views.pop(2 * slot + 1, None)

    def free_pages(self, slot: int) -> None:
        """Have the kernel drop a slot's unused inodes, and their pages with them. This blocks."""
        for top in self._tops:
            for kind in _KINDS:
                with contextlib.suppress(OSError):
                    device.invalidate_entry(top.descriptor, ROOT_INODE, f"{slot}.{kind}".encode())

    def is_in_use(self, slot: int) -> bool:
        """Whether a mount in any namespace, or an open file, still holds one of the slot's directories. Blocks.

        The kernel is told to forget them, which it can do only if nothing does. That also undoes mounts below them.
        """
        paths = [self.main.path(slot, kind) for kind in _KINDS]
        for path in paths:
            os.path.exists(path)
        for path in paths:
            with contextlib.suppress(OSError):
                device.invalidate_entry(self.main.descriptor, ROOT_INODE, path.name.encode())
        for kind in _KINDS:
            with contextlib.suppress(OSError):
                device.invalidate_attributes(self.main.descriptor, root_inode(slot, kind))
                # This gives the directories their names back.
                return any([os.path.exists(path) for path in paths])  # noqa: C419
        return False
