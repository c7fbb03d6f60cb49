"""What FUSE shows of an image: its tree, or its files by digest. Inode numbers follow from the index alone."""

import functools
import itertools
import os
import stat
from collections.abc import Awaitable, Callable, Iterator

import pyfuse3

from cache_tiers.disk.partial import Slice
from casfs.id_maps import IdMap
from indexer.format.index import ROOT, Index

Reader = Callable[[int, int, int], Awaitable[bytes | bytearray | Slice]]
"""Takes a file id, an offset and a length."""

Opener = Callable[[int, Callable[[int, memoryview], None]], bool]
"""Takes a file id, and a function that puts bytes at an offset into the opened file's page cache.
Returns whether the kernel should read that file in long strides."""

_FOREVER = 365 * 86400.0


def attributes(inode: int, mode: int = 0, size: int = 0) -> pyfuse3.EntryAttributes:
    """Inode 0 tells the kernel to remember that a name does not exist."""
    entry = pyfuse3.EntryAttributes()
    entry.st_ino = pyfuse3.InodeT(inode)
    entry.st_mode = pyfuse3.ModeT(mode)
    entry.st_size = size
    entry.st_blksize = 128 << 10 if stat.S_ISREG(mode) else 4096
    entry.st_blocks = -(-size // 512)
    entry.entry_timeout = entry.attr_timeout = _FOREVER
    return entry


class View:
    """An empty directory that only root can enter, and the base of the others. Methods take whole inode numbers."""

    def __init__(self, root: int, reader: Reader | None = None) -> None:
        self.root = root
        self._reader = reader
        self.on_open: Opener | None = None
        self.before_read: Callable[[int, int, int, int], Awaitable[None]] | None = None
        """Told the index's inode, the file id, the offset and the length of each read."""
        self.is_in_next_layer: Callable[[int], Awaitable[bool]] | None = None
        """Asked, with its file id, whether a file that is looked up should be reported missing instead."""

    def attributes(self, inode: int) -> pyfuse3.EntryAttributes:
        return attributes(inode, stat.S_IFDIR | 0o700)

    def lookup(self, parent: int, name: bytes) -> pyfuse3.EntryAttributes | None:
        return None

    def entries(self, directory: int, skip: int) -> Iterator[tuple[bytes, int]]:
        return iter(())

    def content(self, inode: int) -> int | None:
        return None

    def opened(self, inode: int) -> bool:
        if self.on_open is None or (file_id := self.content(inode)) is None:
            return False
        return self.on_open(file_id, functools.partial(pyfuse3.notify_store, pyfuse3.InodeT(inode)))

    def target(self, inode: int) -> bytes:
        return b""

    def xattrs(self, inode: int) -> list[tuple[bytes, bytes]]:
        return []

    async def read(self, inode: int, offset: int, length: int) -> bytes | bytearray | Slice:
        if self._reader is None or (file_id := self.content(inode)) is None:
            return b""
        if self.before_read:
            await self.before_read(inode - self.root, file_id, offset, length)
        return await self._reader(file_id, offset, length)


class FilesView(View):
    """The last layer of a kernel-mode mount: one file for each content, named by its digest."""

    def __init__(
        self, root: int, index: Index, reader: Reader, shows: Callable[[int], bool] = lambda file_id: True
    ) -> None:
        super().__init__(root, reader)
        self._shows = shows
        self._index = index

    def attributes(self, inode: int) -> pyfuse3.EntryAttributes:
        if inode == self.root:
            return super().attributes(inode)
        return attributes(inode, stat.S_IFREG | 0o400, self._index.content(inode - self.root - 1).size)

    def lookup(self, parent: int, name: bytes) -> pyfuse3.EntryAttributes | None:
        try:
            file_id = self._index.find_content(bytes.fromhex(name.decode()))
        except ValueError:
            return None
        return self.attributes(self.root + 1 + file_id) if file_id is not None and self._shows(file_id) else None

    def content(self, inode: int) -> int | None:
        return inode - self.root - 1


class TreeView(View):
    def __init__(self, root: int, index: Index, reader: Reader, ids: IdMap | None = None) -> None:
        super().__init__(root, reader)
        self._ids = ids
        self._index = index

    def attributes(self, inode: int) -> pyfuse3.EntryAttributes:
        node = self._index.inode(inode - self.root)
        entry = attributes(inode, node.mode, 4096 if stat.S_ISDIR(node.mode) else node.size)
        entry.st_uid, entry.st_gid = self._ids.owner(node.uid, node.gid) if self._ids else (node.uid, node.gid)
        entry.st_nlink = node.nlink
        entry.st_atime_ns = entry.st_ctime_ns = entry.st_mtime_ns = node.mtime * 10**9 + node.mtime_nsec
        if stat.S_ISCHR(node.mode) or stat.S_ISBLK(node.mode):
            entry.st_rdev = os.makedev(node.first, node.second)
        return entry

    def lookup(self, parent: int, name: bytes) -> pyfuse3.EntryAttributes | None:
        number = self._index.lookup(self._index.inode(parent - self.root), name)
        return None if number is None else self.attributes(self.root + number)

    def entries(self, directory: int, skip: int) -> Iterator[tuple[bytes, int]]:
        node = self._index.inode(number := directory - self.root)
        dots = [(b".", number), (b"..", ROOT if number == ROOT else node.parent)]
        names = itertools.chain(dots[skip:], self._index.children(node, max(skip - len(dots), 0)))
        return ((name, self.root + child) for name, child in names)

    def target(self, inode: int) -> bytes:
        return self._index.target(self._index.inode(inode - self.root))

    def xattrs(self, inode: int) -> list[tuple[bytes, bytes]]:
        stored = self._index.xattrs(self._index.inode(inode - self.root))
        return [(name, self._ids.xattr(name, value)) for name, value in stored] if self._ids else stored

    def content(self, inode: int) -> int | None:
        return self._index.content_of(self._index.inode(inode - self.root))
