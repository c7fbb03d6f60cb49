"""What FUSE shows of an image: its tree, or its files by digest. Inode numbers follow from the index alone."""

import itertools
import os
import stat
from collections.abc import Awaitable, Callable, Iterator

from cache_tiers.download_reader import Found
from casfs.fuse.wire import Attributes
from casfs.id_maps import IdMap
from indexer.format.index import ROOT, Index

Reader = Callable[[int, int, int], Awaitable[Found]]
"""Takes a file id, an offset and a length."""

Push = Callable[[int, memoryview], None]
"""Puts bytes at an offset into an opened file's page cache."""

Opener = Callable[[int, Push], bool]
"""Takes a file id. Returns whether the kernel should use a long read-ahead for that file."""


class View:
    """An empty directory that only root can enter, and the base of the others. Methods take whole inode numbers."""

    def __init__(self, root: int, reader: Reader | None = None) -> None:
        self.root = root
        self._reader = reader
        self.on_open: Opener | None = None
        self.before_read: Callable[[int, int, int, int], Awaitable[None]] | None = None
        """Is called with the index's inode, the file id, the offset and the length of each read."""
        self.is_in_next_layer: Callable[[int], Awaitable[bool]] | None = None
        """Is called with a file id at each lookup. If it returns True, the file is reported as missing."""

    def attributes(self, inode: int) -> Attributes:
        return Attributes(inode, stat.S_IFDIR | 0o700)

    def lookup(self, parent: int, name: bytes) -> Attributes | None:
        return None

    def entries(self, directory: int, skip: int) -> Iterator[tuple[bytes, int]]:
        return iter(())

    def content(self, inode: int) -> int | None:
        return None

    def opened(self, inode: int, push: Push) -> bool:
        if self.on_open is None or (file_id := self.content(inode)) is None:
            return False
        return self.on_open(file_id, push)

    def target(self, inode: int) -> bytes:
        return b""

    def xattrs(self, inode: int) -> list[tuple[bytes, bytes]]:
        return []

    async def read(self, inode: int, offset: int, length: int) -> Found:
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

    def attributes(self, inode: int) -> Attributes:
        if inode == self.root:
            return super().attributes(inode)
        return Attributes(inode, stat.S_IFREG | 0o400, self._index.content(inode - self.root - 1).size)

    def lookup(self, parent: int, name: bytes) -> Attributes | None:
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

    def attributes(self, inode: int) -> Attributes:
        node = self._index.inode(inode - self.root)
        size = 4096 if stat.S_ISDIR(node.mode) else node.size
        uid, gid = self._ids.owner(node.uid, node.gid) if self._ids else (node.uid, node.gid)
        device = os.makedev(node.first, node.second) if stat.S_ISCHR(node.mode) or stat.S_ISBLK(node.mode) else 0
        return Attributes(inode, node.mode, size, node.nlink, uid, gid, device, node.mtime, node.mtime_nsec)

    def lookup(self, parent: int, name: bytes) -> Attributes | None:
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
