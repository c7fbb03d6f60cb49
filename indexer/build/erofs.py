"""Writes the metadata-only EROFS image that kernel mode mounts under overlayfs.

The image is the superblock, the inodes in index order, then the blocks of directories and symlinks too large to lie
beside their inode. A file is one hole of the right size, with xattrs that send overlayfs to `/<content digest>`.
"""

import struct
from collections.abc import Sequence

from indexer.build.inodes import Numbered
from indexer.format.entries import ACL_ACCESS, ACL_DEFAULT, Kind

_BLOCK_BITS = 12
_BLOCK = 1 << _BLOCK_BITS
_SLOT = 32
"""Inodes start at multiples of this; a *nid* is an inode's offset in slots."""

_SUPER_OFFSET = 1024
_SUPER = struct.Struct("<IIIBBHQQIIII16s16sI44x")
_MAGIC = 0xE0F5E1E2
_COMPAT_MTIME = 2
_INCOMPAT_CHUNKED_FILE = 4

_INODE = struct.Struct("<HHH2xQIIIIQII16x")
_EXTENDED = 1
_PLAIN, _INLINE, _CHUNKED = 0 << 1, 2 << 1, 4 << 1
_HOLE = b"\xff" * 4

_DIRENT = struct.Struct("<QHBx")
_DIRENT_TYPES = {Kind.FILE: 1, Kind.DIRECTORY: 2, Kind.CHAR: 3, Kind.BLOCK: 4, Kind.FIFO: 5, Kind.SYMLINK: 7}

_XATTR_HEADER = bytes(12)
_XATTR = struct.Struct("<BBH")
_XATTR_PREFIXES = {b"user.": 1, ACL_ACCESS: 2, ACL_DEFAULT: 3, b"trusted.": 4, b"security.": 6}

Listing = list[tuple[bytes, int]]


def _xattr(name: bytes, value: bytes) -> bytes:
    prefix = next(prefix for prefix in _XATTR_PREFIXES if name.startswith(prefix))
    data = _XATTR.pack(len(name) - len(prefix), _XATTR_PREFIXES[prefix], len(value)) + name[len(prefix) :] + value
    return data + bytes(-len(data) % 4)


_METACOPY = _xattr(b"trusted.overlay.metacopy", b"")
_BEFORE_DIGEST, _AFTER_DIGEST = _xattr(b"trusted.overlay.redirect", b"/" + b"#" * 64).split(b"#" * 64)


def write_erofs(inodes: Sequence[Numbered]) -> bytes:
    image = bytearray(_SUPER_OFFSET + _SUPER.size)
    offsets = []
    bodies = []
    for number, inode in enumerate(inodes):
        xattrs = _xattrs(inode)
        record = _INODE.size + len(xattrs)
        if inode.entry.kind not in (Kind.DIRECTORY, Kind.SYMLINK):
            offsets.append(len(image))
            image += _leaf(inode, number, xattrs)
        else:
            # A directory names inodes that have no place yet, so room is left here and filled in below.
            size = len(inode.entry.target) if inode.children is None else _listing_size(_blocks(inode, number))
            tail = size % _BLOCK if record + size % _BLOCK <= _BLOCK else 0
            if tail and len(image) % _BLOCK + record + tail > _BLOCK:
                image += bytes(-len(image) % _BLOCK)
            offsets.append(len(image))
            bodies.append((number, tail))
            image += bytes(record + tail)
        image += bytes(-len(image) % _SLOT)
    image += bytes(-len(image) % _BLOCK)

    for number, tail in bodies:
        inode = inodes[number]
        body = inode.entry.target if inode.children is None else _listing(_blocks(inode, number), inodes, offsets)
        split = len(body) - tail
        first_block = len(image) // _BLOCK if split else 0
        data = _record(inode, number, _INLINE if tail else _PLAIN, len(body), first_block, _xattrs(inode))
        image[offsets[number] : offsets[number] + len(data) + tail] = data + body[split:]
        image += body[:split] + bytes(-split % _BLOCK)

    _SUPER.pack_into(
        image, _SUPER_OFFSET, _MAGIC, 0, _COMPAT_MTIME, _BLOCK_BITS, 0, offsets[0] // _SLOT, len(inodes), 0, 0,
        len(image) // _BLOCK, 0, 0, b"", b"casfs", _INCOMPAT_CHUNKED_FILE,
    )  # fmt: skip
    return bytes(image)


def _xattrs(inode: Numbered) -> bytes:
    entry = inode.entry
    data = b"".join([_xattr(name, value) for name, value in entry.xattrs]) if entry.xattrs else b""
    if entry.content:
        data += _METACOPY + _BEFORE_DIGEST + entry.content.digest.hex().encode() + _AFTER_DIGEST
    return data and _XATTR_HEADER + data


def _record(inode: Numbered, number: int, layout: int, size: int, detail: int, xattrs: bytes) -> bytes:
    """`detail` is the first block, the size of an EROFS chunk or the device number, as the layout and type decide."""
    entry = inode.entry
    words = (len(xattrs) - len(_XATTR_HEADER)) // 4 + 1 if xattrs else 0
    fields = (inode.mode, size, detail, number + 1, entry.uid, entry.gid, entry.mtime, entry.mtime_nsec, inode.nlink)
    return _INODE.pack(_EXTENDED | layout, words, *fields) + xattrs


def _leaf(inode: Numbered, number: int, xattrs: bytes) -> bytes:
    entry = inode.entry
    if entry.content:
        size = entry.content.size
        return _record(inode, number, _CHUNKED, size, max(size.bit_length() - _BLOCK_BITS, 0), xattrs) + _HOLE
    device = 0
    if entry.kind in (Kind.CHAR, Kind.BLOCK):
        device = entry.minor & 0xFF | entry.major << 8 | (entry.minor & ~0xFF) << 12
    return _record(inode, number, _PLAIN, 0, device, xattrs)


def _blocks(directory: Numbered, number: int) -> list[Listing]:
    """Share a directory's names out among blocks. `.` and `..` are sorted in with the rest."""
    blocks: list[Listing] = [[]]
    room = _BLOCK
    for child in sorted([(b".", number), (b"..", directory.parent), *(directory.children or ())]):
        need = _DIRENT.size + len(child[0])
        if need > room:
            blocks.append([])
            room = _BLOCK
        blocks[-1].append(child)
        room -= need
    return blocks


def _listing_size(blocks: list[Listing]) -> int:
    return (len(blocks) - 1) * _BLOCK + sum(_DIRENT.size + len(name) for name, _ in blocks[-1])


def _listing(blocks: list[Listing], inodes: Sequence[Numbered], offsets: Sequence[int]) -> bytes:
    data = bytearray()
    for block in blocks:
        data += bytes(-len(data) % _BLOCK)
        name_offset = len(block) * _DIRENT.size
        for name, child in block:
            data += _DIRENT.pack(offsets[child] // _SLOT, name_offset, _DIRENT_TYPES[inodes[child].entry.kind])
            name_offset += len(name)
        data += b"".join([name for name, _ in block])
    return bytes(data)
