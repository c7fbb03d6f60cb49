"""What a layer holds, whichever source it came from."""

import enum
import stat
import struct
from collections.abc import Iterator

import msgspec

from cache_tiers.digest import Digest

CHUNK_REF = struct.Struct("<32sI")

ACL_ACCESS = b"system.posix_acl_access"
ACL_DEFAULT = b"system.posix_acl_default"
ACL_HEADER = struct.pack("<I", 2)
ACL_RULE = struct.Struct("<HHI")
NO_ID = 0xFFFFFFFF


class Kind(enum.IntEnum):
    FILE = 0
    DIRECTORY = 1
    SYMLINK = 2
    HARDLINK = 3
    CHAR = 4
    BLOCK = 5
    FIFO = 6
    WHITEOUT = 7
    """Deletes `path` from lower layers."""
    OPAQUE = 8
    """Hides what lower layers have in the directory `path`."""


FILE_TYPES = {
    Kind.FILE: stat.S_IFREG,
    Kind.DIRECTORY: stat.S_IFDIR,
    Kind.SYMLINK: stat.S_IFLNK,
    Kind.CHAR: stat.S_IFCHR,
    Kind.BLOCK: stat.S_IFBLK,
    Kind.FIFO: stat.S_IFIFO,
}


class Content(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """A file's bytes: `head`, then its chunks. How a file is cut depends on its bytes alone, never on its name."""

    digest: Digest
    size: int
    head: bytes
    """Empty, or the 16 bytes that begin a `.pyc` file, which change with every install."""
    refs: bytes
    """One `CHUNK_REF` for each chunk."""

    def chunks(self) -> Iterator[tuple[Digest, int]]:
        return CHUNK_REF.iter_unpack(self.refs)


class Entry(msgspec.Struct, array_like=True, gc=False):
    path: bytes
    """Relative to the root, which is empty; without `.`, `..` or empty components."""
    kind: Kind
    mode: int = 0
    """The twelve permission bits."""
    uid: int = 0
    gid: int = 0
    mtime: int = 0
    mtime_nsec: int = 0
    size: int = 0
    target: bytes = b""
    """A symlink's text as written, or a hard link's other name, spelled like `path`."""
    major: int = 0
    minor: int = 0
    xattrs: tuple[tuple[bytes, bytes], ...] = ()
    """Sorted by name. ACLs are here, in the kernel's binary form."""
    content: Content | None = None
    """Set on a file that is not empty, once it has been cut into chunks."""
