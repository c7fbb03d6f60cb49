"""The root daemon's one FUSE file system: a numbered slot for each image, with `<slot>.tree` and `<slot>.files` in it.

A slot's number is in all of its inode numbers. Numbers are handed out in turn and remembered across restarts, so that
an inode that the kernel still holds can never come to mean another image's file.
"""

import contextlib
import os
import re
from pathlib import Path

import pyfuse3
from pyfuse3 import ROOT_INODE

from cache_tiers.errors import NotFound
from casfs.fuse.handlers import INODE_BITS, NotYet
from casfs.fuse.views import FilesView, Opener, Reader, TreeView, View
from indexer.index import Index

_VIEW_BITS = 22
_SLOTS = 1 << INODE_BITS - _VIEW_BITS - 1


class Slots(View):
    def __init__(self, mountpoint: Path, counter: Path) -> None:
        super().__init__(ROOT_INODE)
        self._mountpoint = mountpoint
        self._counter = os.open(counter, os.O_RDWR | os.O_CREAT, 0o600)
        self._views: dict[int, View] = {0: self}
        self.awaited: set[int] = set()
        """Slots that were taken over, and whose index has yet to be loaded."""

    def next_number(self) -> int:
        number = int.from_bytes(os.pread(self._counter, 8, 0), "little") % (_SLOTS - 1) + 1
        os.pwrite(self._counter, number.to_bytes(8, "little"), 0)
        return self.next_number() if 2 * number in self._views else number

    def fill(self, slot: int, index: Index, reader: Reader, missed: Reader, on_open: Opener | None) -> TreeView:
        """`reader` serves FUSE mode, and `missed` the files that kernel mode did not find whole."""
        self.awaited.discard(slot)
        tree = self._views[2 * slot] = TreeView(2 * slot << _VIEW_BITS, index, reader)
        files = self._views[2 * slot + 1] = FilesView(2 * slot + 1 << _VIEW_BITS, index, missed)
        tree.on_open = files.on_open = on_open
        return tree

    def empty(self, slot: int) -> None:
        self.awaited.discard(slot)
        self._views.pop(2 * slot, None)
        self._views.pop(2 * slot + 1, None)

    def free_pages(self, slot: int) -> None:
        """Have the kernel drop an empty slot's inodes, and their pages with them. Blocks."""
        for kind in ("tree", "files"):
            with contextlib.suppress(OSError):
                pyfuse3.invalidate_entry(ROOT_INODE, f"{slot}.{kind}".encode())

    def path(self, slot: int, kind: str) -> Path:
        return self._mountpoint / f"{slot}.{kind}"

    def view_of(self, inode: int) -> View:
        try:
            return self._views[inode >> _VIEW_BITS]
        except KeyError:
            if inode >> _VIEW_BITS + 1 in self.awaited:
                raise NotYet("the image's index is neither in the cache nor to be had from the store") from None
            raise NotFound("the file belongs to an image that is no longer mounted") from None

    def lookup(self, parent: int, name: bytes) -> pyfuse3.EntryAttributes | None:
        match = re.fullmatch(rb"([1-9]\d*)\.(tree|files)", name)
        view = self._views.get(2 * int(match[1]) + (match[2] == b"files")) if match else None
        return view.attributes(view.root) if view else None
