"""The fields of tar headers, in the v7, ustar, star, GNU and PAX dialects. Bad ones raise `ValueError`.

Where dialects or readers disagree, this follows Go's archive/tar, which is what containerd unpacks layers with.
"""

import functools
import posixpath
import re
import struct
from typing import NamedTuple
from zlib import adler32

from indexer.format.limits import quoted

BLOCK = 512
Records = list[tuple[bytes, bytes]]

_FIELDS = struct.Struct("100s8s8s8s12s12s8sc100s6s2x64x8s8s155s8x4s")
_OCTAL = b"01234567"
_TIME = re.compile(rb"(-?)(\d{1,19})(?:\.(\d*))?")


class Header(NamedTuple):
    """Numbers stay text, because a PAX record may override one that would not parse."""

    name: bytes
    mode: bytes
    uid: bytes
    gid: bytes
    size: bytes
    mtime: bytes
    checksum: bytes
    type: bytes
    link: bytes
    magic: bytes
    major: bytes
    minor: bytes
    prefix: bytes
    trailer: bytes

    def full_name(self) -> bytes:
        if self.magic != b"ustar\0" or not self.prefix[0]:  # GNU keeps other fields where ustar has the prefix.
            return text(self.name)
        prefix = self.prefix[:131] if self.trailer == b"tar\0" else self.prefix
        return text(prefix) + b"/" + text(self.name)


def parse_header(block: bytes) -> Header:
    header = Header._make(_FIELDS.unpack(block))
    # The low half of Adler-32 is a sum of bytes, far quicker than `sum`, and exact for up to 256 of them.
    total = (adler32(block[:256], 0) & 0xFFFF) + (adler32(block[256:], 0) & 0xFFFF)
    stated = header.checksum.strip(b" \0")
    if stated and not stated.strip(_OCTAL):
        excess = total - sum(header.checksum) + 8 * ord(" ") - int(stated, 8)
        # Some old writers sum signed bytes.
        if not excess or excess == 256 * sum(byte > 127 for byte in block):
            return header
    raise ValueError("a header has a bad checksum")


def text(field: bytes) -> bytes:
    return field.partition(b"\0")[0]


@functools.lru_cache(1024)  # Modes, owners and times repeat from header to header.
def number(field: bytes) -> int:
    """Read octal, or the big-endian two's complement that a set top bit announces."""
    if field[0] & 0x80:
        value = int.from_bytes(field, "big", signed=True)
        return value if field[0] & 0x40 else value + (1 << 8 * len(field) - 1)
    digits = field.strip(b" \0")
    if digits.strip(_OCTAL):
        raise ValueError(f"{quoted(field)} is not an octal number")
    return int(digits or b"0", 8)


def decimal(value: bytes) -> int:
    if not value.isdigit() or len(value) > 20:
        raise ValueError(f"{quoted(value)} is not a number")
    return int(value)


def pax_time(value: bytes) -> tuple[int, int]:
    """Return seconds, and nanoseconds that are never negative."""
    if not (match := _TIME.fullmatch(value)):
        raise ValueError(f"{quoted(value)} is not a time")
    sign, seconds, fraction = match.groups(b"")
    return divmod(int(sign + seconds + fraction[:9].ljust(9, b"0")), 10**9)


def parse_records(data: bytes) -> Records:
    """Read `<length> <key>=<value>\\n` records. Values are binary, so only the length says where one ends."""
    records = []
    start = 0
    while start < len(data):
        length, space, _ = data[start : start + 21].partition(b" ")
        end = start + (int(length) if space and length.isdigit() else 0)
        key, equals, value = data[start + len(length) + 1 : end].partition(b"=")
        if end > len(data) or not (key and equals and value.endswith(b"\n")) or b"\0" in key:
            raise ValueError("a PAX record is malformed")
        records.append((key, value[:-1]))
        start = end
    return records


def clean_path(name: bytes) -> bytes:
    """Spell a name as `Entry.path` does. `..` at the root stays at the root."""
    if 0 in name:
        raise ValueError(f"the name {quoted(name)} has a zero byte")
    path = name.removeprefix(b"./").strip(b"/")
    if path.startswith(b".") or path.find(b"/.") >= 0 or path.find(b"//") >= 0:
        return posixpath.normpath(b"/" + path).lstrip(b"/")
    return path
