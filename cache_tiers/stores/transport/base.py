"""What the two HTTP clients have in common."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from urllib.parse import urlsplit

from cache_tiers.stores.base import Piece

IDLE_CONNECTIONS = 160
CONNECT_TIMEOUT = 5.0
READ_TIMEOUT = 15.0


class ConnectionFailed(Exception):
    """No answer came, or its body broke off. The message is the reason, and never holds a URL."""

    def __init__(self, reason: str, *, connected: bool = True, untrusted: bool = False) -> None:
        super().__init__(reason)
        self.connected = connected
        self.untrusted = untrusted


@dataclass(frozen=True)
class Response:
    status: int
    headers: Mapping[str, str]
    """Names are looked up in any letter case."""
    read: Callable[[int], Piece]
    """Wait for so many bytes of the body. Fewer come only at its end."""
    close: Callable[[], None]
    """Keep the connection for another request if the body was read to its end, and otherwise drop it."""

    def content(self, limit: int) -> bytes:
        """Return at most `limit` bytes of the body, and close the response."""
        content = bytearray()
        try:
            while len(content) < limit and (piece := self.read(min(limit - len(content), 1 << 20))):
                content += piece
        finally:
            self.close()
        return bytes(content)


class Client(ABC):
    """A pool of connections, which all go through one proxy or none."""

    def __init__(self, ca_bundle: str, proxy: str | None) -> None:
        self._ca_bundle = ca_bundle
        self._bundle_time = _changed_at(ca_bundle)

    def bundle_changed(self) -> bool:
        return _changed_at(self._ca_bundle) != self._bundle_time

    @abstractmethod
    def send(self, method: str, url: str, headers: Mapping[str, str], body: bytes | None) -> Response: ...


def _changed_at(path: str) -> int | None:
    try:
        return os.stat(path).st_ctime_ns
    except OSError:
        return None


def origin(url: str) -> str:
    """Return the scheme, host and port, which are safe to show."""
    parts = urlsplit(url)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}"
