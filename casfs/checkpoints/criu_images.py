"""Reads and edits the few parts of criu's images for which criu has no option that does what casfs needs.

An image is 8 bytes of magic, and then Protocol Buffers messages that each follow their length. The fields' numbers are
those of criu's `images/*.proto`.
"""

import mmap
import struct
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from socket import IPPROTO_TCP
from typing import Any, NamedTuple

from casfs.checkpoints import varints
from casfs.checkpoints.sockets import plain

_Message = defaultdict[int, list[Any]]

_MAGIC = 8
_FILE_TYPE, _FILE_ID, _FILE_REGULAR, _FILE_SOCKET = 1, 2, 3, 4
_REGULAR_NAME = 6
_INODE, _PROTOCOL, _STATE, _SOURCE_PORT, _PEER_PORT, _SOURCE, _PEER, _SHUTDOWN = 2, 5, 6, 7, 8, 11, 12, 19
_REMAP_ORIGINAL, _REMAP_NEW, _REMAP_KIND = 1, 2, 3
_LINKED = 0
_TCP_CLOSE, _BOTH_WAYS = 7, 3
_PAGES_ID = 1
_ADDRESS, _SHORT_COUNT, _FLAGS, _COUNT = 1, 2, 4, 5
_LAZY, _PRESENT = 2, 4


class Pages(NamedTuple):
    """A run of pages in a process's memory."""

    address: int
    size: int
    flags: int

    @property
    def saved(self) -> bool:
        return bool(self.flags & _PRESENT)

    @property
    def anonymous(self) -> bool:
        """criu marks as fit for a lazy restore only private anonymous memory, which is not locked or in huge pages."""
        return bool(self.flags & _LAZY)


class PageMap:
    """A process's pagemap-PID.img, which says where the contents of its pages-N.img belong."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._head, *entries = _entries(path)
        self.pages_file = path.with_name(f"pages-{_decode(self._head)[_PAGES_ID][0]}.img")
        self.runs = [
            Pages(run[_ADDRESS][0], (run[_COUNT] or run[_SHORT_COUNT])[0] * mmap.PAGESIZE, run[_FLAGS][0])
            for run in map(_decode, entries)
        ]

    def write(self, runs: Iterable[Pages]) -> None:
        entries = [self._head]
        for address, size, flags in runs:
            count = size // mmap.PAGESIZE  # criu reads the short field before 4.2, and the other from then on.
            entries.append(_encode({_ADDRESS: address, _SHORT_COUNT: count % 2**32, _FLAGS: flags, _COUNT: count}))
        _write_entries(self._path, entries)


def close_outside_connections(images: Path) -> None:
    """Have a restore keep each TCP connection whose two ends were both saved, and close the others.

    criu's own options keep all or close all. The program sees a closed one end, as if its peer had gone away.
    """
    path = images / "files.img"
    entries = [(entry, _socket(entry)) for entry in _entries(path)]
    ends = {_ends(socket) for _, socket in entries if socket}
    edited = []
    for entry, socket in entries:
        if socket and _ends(socket)[::-1] not in ends:
            entry = _closed(_decode(entry))
            (images / f"tcp-stream-{socket[_INODE][0]:x}.img").unlink(missing_ok=True)
        edited.append(entry)
    _write_entries(path, edited)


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
    ends = (socket[_SOURCE], socket[_SOURCE_PORT]), (socket[_PEER], socket[_PEER_PORT])
    return tuple(plain((struct.pack(f"={len(words)}I", *words), port[0])) for words, port in ends)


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


def _write_entries(path: Path, entries: Iterable[bytes]) -> None:
    magic = path.read_bytes()[:_MAGIC]
    path.write_bytes(magic + b"".join(struct.pack("=I", len(entry)) + entry for entry in entries))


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
