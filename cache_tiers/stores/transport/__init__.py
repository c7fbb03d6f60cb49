"""HTTP for the stores: one attempt at a request, over connections that are kept and reused.

Reads go through reqwest, which does TLS on its own threads. Python's `ssl` takes the GIL for every 16 KiB, and reads
at half the speed. urllib3 sends what reqwest cannot:
- Writes, because reqwest counts the whole of an upload against the time-out for the answer.
- Everything in a process that was forked after its first read, because reqwest's threads are not in the child.
- Everything for a server whose TLS rustls refuses and OpenSSL accepts. The usual case is a self-signed certificate
  that is marked as an authority, as `openssl req -x509` makes it.
"""

import contextlib
import os
import threading
import time
from collections.abc import Mapping
from typing import Any, TypeVar

import certifi

from cache_tiers.stores.proxies import Proxies
from cache_tiers.stores.transport.base import Client, ConnectionFailed, Response, origin
from cache_tiers.stores.transport.reqwest_client import ReqwestClient, Unsuitable
from cache_tiers.stores.transport.urllib3_client import Urllib3Client

C = TypeVar("C", bound=Client)

_FALLBACK_SECONDS = 10
"""After this long reqwest is tried again, since a handshake that merely broke off also looks like a refusal."""


class Transport:
    """Safe to call from many threads. It follows no redirect and decodes no body."""

    def __init__(self, ca_bundle: str | None = None) -> None:
        """The authorities in `ca_bundle` are trusted beside the system's."""
        named = ca_bundle or os.environ.get("REQUESTS_CA_BUNDLE") or os.environ.get("SSL_CERT_FILE")
        self._ca_bundle = named or certifi.where()
        self._proxies = Proxies()
        self._lock = threading.Lock()
        self._clients: dict[tuple[object, ...], Any] = {}
        self._urllib3_until: dict[str, float] = {}

    def send(self, method: str, url: str, headers: Mapping[str, str], body: bytes | None = None) -> Response:
        """Return the answer with its body unread, or raise `ConnectionFailed`."""
        proxy, headers = self._proxies.for_url(url), {"Accept-Encoding": "identity", **headers}
        if for_reqwest := method in ("GET", "HEAD") and time.monotonic() >= self._urllib3_until.get(origin(url), 0):
            with contextlib.suppress(Unsuitable):
                return self._client(ReqwestClient, proxy).send(method, url, headers, None)
            self._reload_changed_bundle()
        try:
            response = self._client(Urllib3Client, proxy).send(method, url, headers, body)
        except ConnectionFailed as error:
            if error.untrusted:
                self._reload_changed_bundle()
            raise
        if for_reqwest:
            self._urllib3_until[origin(url)] = time.monotonic() + _FALLBACK_SECONDS
        return response

    def _client(self, kind: type[C], proxy: str | None) -> C:
        # A forked child must not use its parent's connections.
        key = (kind, proxy, os.getpid())
        client: C | None = self._clients.get(key)
        if client is None:
            with self._lock:
                if (client := self._clients.get(key)) is None:
                    client = self._clients[key] = kind(self._ca_bundle, proxy)
        return client

    def _reload_changed_bundle(self) -> None:
        """Clients read the bundle once, and a daemon outlives the rotation of a private CA."""
        with self._lock:
            self._clients = {key: client for key, client in self._clients.items() if not client.bundle_changed()}
