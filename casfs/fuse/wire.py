"""FUSE's messages as bytes, as the kernel's `include/uapi/linux/fuse.h` lays them out. No I/O happens here."""

import enum
import stat
import struct
from typing import NamedTuple

ROOT_INODE = 1
IN_HEADER = struct.Struct("<IIQQIIII")
OUT_HEADER = struct.Struct("<IiQ")
READ_IN = struct.Struct("<QQI")
"""A read request: a handle, an offset and a length. A request to list a directory has the same layout."""
U32 = struct.Struct("<I")
STATFS = struct.pack("<40xIII28x", 4096, 255, 4096)

_ATTRIBUTES = struct.Struct("<3Q3q9I4x")
_FOREVER = 365 * 86400
_KEEP_CACHE = 2


class Opcode(enum.IntEnum):
    LOOKUP = 1
    FORGET = 2
    GETATTR = 3
    READLINK = 5
    OPEN = 14
    READ = 15
    STATFS = 17
    RELEASE = 18
    GETXATTR = 22
    LISTXATTR = 23
    INTERRUPT = 36
    BATCH_FORGET = 42
    READDIRPLUS = 44


UNANSWERED = frozenset({Opcode.FORGET, Opcode.INTERRUPT, Opcode.BATCH_FORGET})


class Request(NamedTuple):
    opcode: int
    unique: int
    inode: int
    thread: int
    body: bytes

    @classmethod
    def decode(cls, message: memoryview) -> "Request":
        length, opcode, unique, inode, _, _, thread, _ = IN_HEADER.unpack_from(message)
        return cls(opcode, unique, inode, thread, bytes(message[IN_HEADER.size : length]))


class Attributes(NamedTuple):
    """An image never changes, so the kernel is told to remember them."""

    inode: int
    mode: int = 0
    size: int = 0
    links: int = 1
    uid: int = 0
    gid: int = 0
    device: int = 0
    seconds: int = 0
    nanoseconds: int = 0
    """With `seconds`, the time of the last change, which stands for all three times."""

    def _encode(self) -> bytes:
        inode, mode, size, links, uid, gid, device, seconds, nanoseconds = self
        times = seconds, seconds, seconds, nanoseconds, nanoseconds, nanoseconds
        block = 128 << 10 if stat.S_ISREG(mode) else 4096
        return _ATTRIBUTES.pack(inode, size, -(-size // 512), *times, mode, links, uid, gid, device & 0xFFFFFFFF, block)

    def for_getattr(self) -> bytes:
        return struct.pack("<Q8x", _FOREVER) + self._encode()

    def for_lookup(self) -> bytes:
        return struct.pack("<Q8xQQ8x", self.inode, _FOREVER, _FOREVER) + self._encode()

    def for_listing(self, name: bytes, following: int) -> bytes:
        """`following` is the offset at which the listing goes on after this entry."""
        entry = struct.pack("<QQII", self.inode, following, len(name), self.mode >> 12)
        return self.for_lookup() + entry + name + bytes(-len(name) % 8)


NO_SUCH_NAME = Attributes(0).for_lookup()
"""Unlike the error ENOENT, the kernel remembers this answer."""


def opened(handle: int) -> bytes:
    return struct.pack("<QI4x", handle, _KEEP_CACHE)


def reply_header(unique: int, length: int, error: int = 0) -> bytes:
    return OUT_HEADER.pack(OUT_HEADER.size + length, -error, unique)
