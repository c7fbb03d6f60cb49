"""Reads and edits the few parts of criu's images for which criu has no option that does what casfs needs.

An image is 8 bytes of magic, and then Protocol Buffers messages that each follow their length. The fields' numbers are
those of criu's `images/*.proto`.
"""

import ipaddress
import struct
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from socket import IPPROTO_TCP
from typing import Any

from casfs.checkpoints import varints

_Message = defaultdict[int, list[Any]]

_MAGIC = 8
_FILE_TYPE, _FILE_ID, _FILE_REGULAR, _FILE_SOCKET = 1, 2, 3, 4
_REGULAR_NAME = 6
_INODE, _PROTOCOL, _STATE, _SOURCE_PORT, _PEER_PORT, _SOURCE, _PEER, _SHUTDOWN = 2, 5, 6, 7, 8, 11, 12, 19
_REMAP_ORIGINAL, _REMAP_NEW, _REMAP_KIND = 1, 2, 3
_LINKED = 0
_TCP_CLOSE, _BOTH_WAYS = 7, 3


def close_outside_connections(images: Path) -> None:
    """Have a restore keep each TCP connection whose two ends were both saved, and close the others.

    criu's own options keep all or close all. The program sees a closed one end, as if its peer had gone away.
    """
    path = images / "files.img"
    entries = [(entry, _socket(entry)) for entry in _entries(path)]
    ends = {_ends(socket) for _, socket in entries if socket}
    edited = bytearray(path.read_bytes()[:_MAGIC])
    for entry, socket in entries:
        if socket and _ends(socket)[::-1] not in ends:
            entry = _closed(_decode(entry))
            (images / f"tcp-stream-{socket[_INODE][0]:x}.img").unlink(missing_ok=True)
        edited += struct.pack("=I", len(entry)) + entry
    path.write_bytes(edited)


def remapped_links(images: Path) -> list[tuple[str, str]]:
    """For each file that is in use under a removed name, return that name and the link that a restore needs."""
    if not (remaps := images / "remap-fpath.img").exists():
        return []
    files = [file for file in map(_decode, _entries(images / "files.img")) if file[_FILE_REGULAR]]
    names = {file[_FILE_ID][0]: _decode(file[_FILE_REGULAR][0])[_REGULAR_NAME][0] for file in files}
    paths = {
        number: "/" + name.decode(errors="surrogateescape").removeprefix(".").lstrip("/")
        for number, name in names.items()
    }
    linked = (remap for remap in map(_decode, _entries(remaps)) if remap[_REMAP_KIND] in ([], [_LINKED]))
    return [(paths[remap[_REMAP_ORIGINAL][0]], paths[remap[_REMAP_NEW][0]]) for remap in linked]


def _socket(entry: bytes) -> _Message | None:
    """Return the socket that an entry of files.img describes, if that is a TCP socket with a peer."""
    sockets = map(_decode, _decode(entry)[_FILE_SOCKET])
    return next((each for each in sockets if each[_PROTOCOL] == [IPPROTO_TCP] and each[_PEER_PORT] != [0]), None)


def _ends(socket: _Message) -> tuple[tuple[object, int], ...]:
    ends = []
    for words, port in [(socket[_SOURCE], socket[_SOURCE_PORT]), (socket[_PEER], socket[_PEER_PORT])]:
        address = ipaddress.ip_address(struct.pack(f"={len(words)}I", *words))
        ends.append((getattr(address, "ipv4_mapped", None) or address, port[0]))
    return tuple(ends)


def _closed(file: _Message) -> bytes:
    # Of two values for one field, the later counts.
    socket = file[_FILE_SOCKET][0] + _encode(
        {_STATE: _TCP_CLOSE, _SOURCE_PORT: 0, _PEER_PORT: 0, _SHUTDOWN: _BOTH_WAYS}
    )
    return _encode({_FILE_TYPE: file[_FILE_TYPE][0], _FILE_ID: file[_FILE_ID][0], _FILE_SOCKET: socket})


def _entries(path: Path) -> Iterator[bytes]:
    data, place = path.read_bytes(), _MAGIC
    while place < len(data):
        (size,) = struct.unpack_from("=I", data, place)
        yield data[place + 4 : (place := place + 4 + size)]


def _decode(data: bytes) -> _Message:
    """criu's files have only integers, and fields with a length."""
    message: _Message = defaultdict(list)
    place = 0
    while place < len(data):
        key, place = varints.decode(data, place)
        number, place = varints.decode(data, place)
        message[key >> 3].append(data[place : (place := place + number)] if key & 7 else number)
    return message


def _encode(fields: dict[int, int | bytes]) -> bytes:
    return b"".join(
        varints.encode(field << 3) + varints.encode(value)
        if isinstance(value, int)
        else varints.encode(field << 3 | 2) + varints.encode(len(value)) + value
        for field, value in fields.items()
    )
