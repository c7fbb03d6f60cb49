"""The index: an image's flattened tree, its files' chunks, and its config, read in place from packed tables.

Inodes are numbered from 0, the root. A *content* is one distinct run of file bytes; files with equal bytes share it.
"""

import bisect
import stat
import struct
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import msgspec

from cache_tiers.digest import DIGEST_SIZE, Digest, digest_of, format_digest
from cache_tiers.errors import Damaged
from cache_tiers.formats import Format
from cache_tiers.locations import ChunkTable, FileContent, view_u32

ROOT = 0
INODE = struct.Struct("<IIIIqIIQIII")
MODE, SIZE_LOW, SIZE_HIGH, FIRST = 0, 8, 9, 10
"""Which 32-bit words of an inode hold these fields, for `Index.inode_column`."""
DIRENT = struct.Struct("<IHI")
"""Offset of the name in `text`, its length, and the inode."""
CONTENT = struct.Struct("<32sQIIB16s")
"""Digest, size, first ref, number of refs, length of the head, and the head padded with zeros."""


class Inode(NamedTuple):
    mode: int
    """Type and permission bits, as in `st_mode`."""
    uid: int
    gid: int
    nlink: int
    mtime: int
    mtime_nsec: int
    xattrs: int
    """A row of `IndexTables.xattrs`."""
    size: int
    """Of a file or a symlink's text; otherwise 0."""
    first: int
    """A directory's first dirent, a non-empty file's content, a symlink's offset in `text`, or a device's major."""
    second: int
    """A directory's number of dirents, or a device's minor."""
    parent: int
    """The directory of the inode's first name."""


class IndexTables(msgspec.Struct, frozen=True):
    platform: str
    config: bytes
    diff_ids: list[str]
    erofs: Digest
    """The digest of the uncompressed EROFS image, so that the index digest also covers what the kernel mounts."""
    size: int
    """The sum of all files' sizes, a hard-linked file counted once."""
    inodes: bytes
    dirents: bytes
    """Each directory's run is sorted by name, and has no `.` or `..`."""
    text: bytes
    xattrs: list[list[tuple[bytes, bytes]]]
    """Distinct sets; row 0 is empty."""
    contents: bytes
    """Sorted by digest."""
    ref_chunks: bytes = msgspec.field(name="ref_rows")
    """u32: the chunk ID of each ref."""
    ref_ends: bytes
    """u64: the offset in its file just past each ref."""
    chunk_digests: bytes
    """Each distinct chunk once, in path order."""
    chunk_sizes: bytes


INDEX = Format("index", 1, IndexTables)


class Index:
    def __init__(self, tables: IndexTables, digest: Digest) -> None:
        self.tables = tables
        self.digest = digest
        self.chunks = ChunkTable(tables.chunk_digests, tables.chunk_sizes)
        self.content_count = len(tables.contents) // CONTENT.size
        self._chunk_ids = view_u32(tables.ref_chunks)
        self._ends = memoryview(tables.ref_ends).cast("Q")
        self._leading_bytes = [tables.contents[place :: CONTENT.size] for place in range(3)]

    @classmethod
    def decode(cls, data: bytes, digest: Digest) -> "Index":
        """The digest is of the uncompressed body, so that it does not depend on the version of zstd."""
        return cls.of_body(INDEX.unseal(data, f"index {format_digest(digest)}"), digest)

    @classmethod
    def of_body(cls, body: bytes, digest: Digest) -> "Index":
        what = f"index {format_digest(digest)}"
        if digest_of(body) != digest:
            raise Damaged(f"{what} does not match its digest: run `casfs index --repair` on its source")
        return cls(INDEX.parse(body, what), digest)

    def inode(self, number: int) -> Inode:
        return Inode._make(INODE.unpack_from(self.tables.inodes, number * INODE.size))

    def inode_column(self, word: int) -> Sequence[int]:
        """Return one 32-bit word of every inode, which is many times faster than unpacking them."""
        return view_u32(self.tables.inodes)[word :: INODE.size // 4]

    def dirent(self, row: int) -> tuple[bytes, int]:
        offset, length, number = DIRENT.unpack_from(self.tables.dirents, row * DIRENT.size)
        return self.tables.text[offset : offset + length], number

    def children(self, directory: Inode, skip: int = 0) -> Iterator[tuple[bytes, int]]:
        return map(self.dirent, range(directory.first + skip, directory.first + directory.second))

    def lookup(self, directory: Inode, name: bytes) -> int | None:
        rows = range(directory.first, directory.first + directory.second)
        place = bisect.bisect_left(rows, name, key=lambda row: self.dirent(row)[0])
        if place == len(rows):
            return None
        found, number = self.dirent(rows[place])
        return number if found == name else None

    def find(self, path: bytes) -> int | None:
        """Return the inode at a path, following no symlink."""
        number: int | None = ROOT
        for name in filter(None, path.split(b"/")):
            if number is None or not stat.S_ISDIR((inode := self.inode(number)).mode):
                return None
            number = self.lookup(inode, name)
        return number

    def walk(self) -> Iterator[tuple[bytes, int]]:
        """Yield every absolute path and its inode, parents first, in name order."""
        pending = [(b"/", ROOT)]
        while pending:
            path, number = pending.pop()
            yield path, number
            if stat.S_ISDIR((inode := self.inode(number)).mode):
                base = path.rstrip(b"/") + b"/"
                pending += reversed([(base + name, child) for name, child in self.children(inode)])

    def target(self, link: Inode) -> bytes:
        return self.tables.text[link.first : link.first + link.size]

    def xattrs(self, inode: Inode) -> list[tuple[bytes, bytes]]:
        return self.tables.xattrs[inode.xattrs]

    def content_of(self, inode: Inode) -> int | None:
        return inode.first if stat.S_ISREG(inode.mode) and inode.size else None

    def content(self, file_id: int) -> FileContent:
        digest, size, first, count, head_length, head = CONTENT.unpack_from(
            self.tables.contents, file_id * CONTENT.size
        )
        refs = slice(first, first + count)
        return FileContent(digest, size, head[:head_length], self._chunk_ids[refs], self._ends[refs])

    def find_content(self, digest: Digest) -> int | None:
        # The node calls this for each file that a container opens. Three bytes leave few digests to compare in Python.
        low, high = 0, self.content_count
        for byte, column in zip(digest, self._leading_bytes, strict=False):
            low, high = bisect.bisect_left(column, byte, low, high), bisect.bisect_right(column, byte, low, high)
        for file_id in range(low, high):
            if self.content_digest(file_id) == digest:
                return file_id
        return None

    def content_digest(self, file_id: int) -> Digest:
        return self.tables.contents[file_id * CONTENT.size : file_id * CONTENT.size + DIGEST_SIZE]
