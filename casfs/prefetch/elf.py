"""What the dynamic loader will read of a 64-bit ELF file, and which libraries it will open next.

The file is the image's, so any field may be nonsense. That costs a wrong guess, and nothing else.
"""

import struct
from collections.abc import Awaitable, Callable
from typing import NamedTuple

Reader = Callable[[int, int], Awaitable[bytes]]
"""Takes an offset and a length."""

HEAD = 4096
_MAGIC = b"\x7fELF\x02\x01"
_SEGMENT = struct.Struct("<IIQQ8xQ16x")
_ENTRY = struct.Struct("<qQ")
_PT_LOAD, _PT_DYNAMIC = 1, 2
_PF_W = 2
_DT_NEEDED, _DT_STRTAB = 1, 5
_MOST_NEEDED = 64
_LONGEST_NAME = 256


class Segment(NamedTuple):
    kind: int
    flags: int
    offset: int
    address: int
    size: int


def segments(head: bytes) -> list[Segment]:
    """`head` is the file's beginning. Any other kind of file has no segments."""
    if not head.startswith(_MAGIC) or len(head) < 64:
        return []
    start, count = struct.unpack_from("<Q16xH", head, 32)
    table = head[start : start + count * _SEGMENT.size]
    return list(map(Segment._make, _SEGMENT.iter_unpack(table[: len(table) - len(table) % _SEGMENT.size])))


def read_by_loader(found: list[Segment]) -> list[Segment]:
    """Return the segment with the symbols and relocations, and those that relocation writes to."""
    loads = [each for each in found if each.kind == _PT_LOAD]
    return [each for each in loads if each.flags & _PF_W or each is loads[0]]


async def needed(found: list[Segment], read: Reader) -> list[bytes]:
    dynamic = next((each for each in found if each.kind == _PT_DYNAMIC), None)
    data = await read(dynamic.offset, min(dynamic.size, HEAD)) if dynamic else b""
    entries = list(_ENTRY.iter_unpack(data[: len(data) - len(data) % _ENTRY.size]))
    address = dict(entries).get(_DT_STRTAB, -1)
    for each in found:
        if each.kind == _PT_LOAD and each.address <= address < each.address + each.size:
            strings = each.offset + address - each.address
            places = [value for tag, value in entries if tag == _DT_NEEDED][:_MOST_NEEDED]
            return [(await read(strings + place, _LONGEST_NAME)).partition(b"\0")[0] for place in places]
    return []
