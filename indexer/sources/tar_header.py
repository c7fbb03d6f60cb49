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

_FIELDS = struct.Struct("100s8s8s8s12s12s8sc100s8s64x8s8s155s8x4s")
_GNU_MAGIC = b"ustar  \0"
_OCTAL = b"01234567"
_INTEGER = re.compile(rb"([+-]?)0*(\d{1,19})")
_INT64 = range(-(1 << 63), 1 << 63)
_TEXT_KEYS = (b"path", b"linkpath", b"uname", b"gname")


class Header(NamedTuple):
    type: bytes
    name: bytes
    link: bytes
    mode: int
    uid: int
    gid: int
    size: int
    mtime: int
    major: int
    minor: int
    is_gnu: bool


def parse_header(block: bytes) -> Header:
    name, mode, uid, gid, size, mtime, checksum, kind, link, magic, major, minor, prefix, trailer = _FIELDS.unpack(
        block
    )
    _check_sum(block, checksum)
    if magic == _GNU_MAGIC:
        prefix = _gnu_prefix(prefix)
    elif not magic.startswith(b"ustar\0"):  # A v7 header ends before the magic.
        prefix, major, minor = b"", b"0", b"0"
    elif trailer == b"tar\0":  # star shortens the prefix to make room for two times.
        number(prefix[131:143]), number(prefix[143:])
        prefix = prefix[:131]
    name = text(prefix) + b"/" + text(name) if prefix[:1] > b"\0" else text(name)
    numbers = number(mode), number(uid), number(gid), number(size), number(mtime), number(major), number(minor)
    return Header(kind, name, text(link), *numbers, magic == _GNU_MAGIC)


def _check_sum(block: bytes, field: bytes) -> None:
    # The low half of Adler-32 is a sum of bytes, far quicker than `sum`, and exact for up to 256 of them.
    total = (adler32(block[:256], 0) & 0xFFFF) + (adler32(block[256:], 0) & 0xFFFF)
    stated = text(field.strip(b" \0"))
    if stated and not stated.strip(_OCTAL):
        excess = total - sum(field) + 8 * ord(" ") - int(stated, 8)
        # Some old writers sum signed bytes.
        if not excess or excess == 256 * sum(byte > 127 for byte in block):
            return
    raise ValueError("a header has a bad checksum")


def _gnu_prefix(field: bytes) -> bytes:
    """GNU keeps two times where ustar has the prefix, but Go before 1.8, and so early Docker, put a prefix there.

    The field is taken for a prefix if it does not parse as times, and is ASCII.
    """
    try:
        for start in 0, 12:
            if field[start]:
                number(field[start : start + 12])
    except ValueError:
        return field if text(field).isascii() else b""
    return b""


def text(field: bytes) -> bytes:
    return field.partition(b"\0")[0]


@functools.lru_cache(1024)  # Modes, owners and times repeat from header to header.
def number(field: bytes) -> int:
    """Read octal, or the big-endian two's complement that a set top bit announces."""
    if field[0] & 0x80:
        value = int.from_bytes(field, "big", signed=True)
        value = value if field[0] & 0x40 else value + (1 << 8 * len(field) - 1)
        if value not in _INT64:
            raise ValueError("a number is out of range")
        return value
    digits = text(field.strip(b" \0"))
    if digits.strip(_OCTAL):
        raise ValueError(f"{quoted(field)} is not an octal number")
    return int(digits or b"0", 8)


def decimal(value: bytes) -> int:
    if (match := _INTEGER.fullmatch(value)) and (found := int(match[1] + match[2])) in _INT64:
        return found
    raise ValueError(f"{quoted(value)} is not a number")


def pax_time(value: bytes) -> tuple[int, int]:
    """Return seconds, and nanoseconds that are never negative."""
    seconds, _, fraction = value.partition(b".")
    if not _INTEGER.fullmatch(seconds) or fraction.strip(b"0123456789"):
        raise ValueError(f"{quoted(value)} is not a time")
    nanoseconds = int(fraction[:9].ljust(9, b"0"))
    return divmod(decimal(seconds) * 10**9 + (-nanoseconds if seconds.startswith(b"-") else nanoseconds), 10**9)


def parse_records(data: bytes) -> Records:
    """Read `<length> <key>=<value>\\n` records. Values are binary, so only the length says where one ends."""
    records = []
    start = 0
    while start < len(data):
        length = data[start : data.find(b" ", start)]
        end = start + (max(decimal(length), 0) if _INTEGER.fullmatch(length) else 0)
        key, equals, value = data[start + len(length) + 1 : end].partition(b"=")
        if end > len(data) or not (key and equals and value.endswith(b"\n")):
            raise ValueError("a PAX record is malformed")
        if 0 in (value if key in _TEXT_KEYS else key):
            raise ValueError(f"the PAX record {quoted(key)} has a zero byte")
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
