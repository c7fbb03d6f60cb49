"""Reads the socket tables of /proc/net, from Linux or gVisor."""

import contextlib
import ipaddress
import re
import socket
import struct
from pathlib import Path
from typing import NamedTuple

from cache_tiers.errors import Error

_ROW = re.compile(r"^\s*\d+: (\w+):(\w{4}) (\w+):(\w{4}) (\w\w)(?:\s+\S+){5}\s+(\d+)", re.MULTILINE)
_LISTENING = 0x0A
_UNCONNECTED = 0x07


class Socket(NamedTuple):
    local: tuple[str, int]
    remote: tuple[str, int]
    state: int
    inode: int

    @property
    def listening(self) -> bool:
        return self.state == _LISTENING

    @property
    def connected(self) -> bool:
        return self.state not in (_LISTENING, _UNCONNECTED)


def plain(address: tuple[str | bytes, int]) -> tuple[ipaddress.IPv4Address | ipaddress.IPv6Address, int]:
    """An IPv6 socket shows an IPv4 address in a form of its own."""
    host = ipaddress.ip_address(address[0])
    return getattr(host, "ipv4_mapped", None) or host, address[1]


def parse_sockets(table: str) -> list[Socket]:
    return [
        Socket((_address(near), int(port, 16)), (_address(far), int(far_port, 16)), int(state, 16), int(inode))
        for near, port, far, far_port, state, inode in _ROW.findall(table)
    ]


def sockets_of(pid: int) -> list[Socket]:
    """Return the TCP sockets on the network of a process, unless that has ended."""
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        return parse_sockets("".join(path.read_text() for path in Path(f"/proc/{pid}/net").glob("tcp*")))
    return []


def check_free(address: tuple[str, int]) -> None:
    """criu binds with SO_REUSEPORT, so a second restore would silently take the first one's clients."""
    with socket.socket(socket.AF_INET6 if ":" in address[0] else socket.AF_INET) as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind(address)
        except OSError as error:
            raise Error(f"cannot listen on {format_address(address)} for the container: {error}") from error


def format_address(address: tuple[str, int]) -> str:
    host, port = address
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _address(text: str) -> str:
    words = [int(text[start : start + 8], 16) for start in range(0, len(text), 8)]
    return str(ipaddress.ip_address(struct.pack(f"={len(words)}I", *words)))
