"""Requests through urllib3 and OpenSSL."""

import functools
import os
import ssl
from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote

import urllib3
from urllib3.exceptions import ConnectTimeoutError, HTTPError

from cache_tiers.errors import Error, causes
from cache_tiers.stores.transport import base
from cache_tiers.stores.transport.base import Client, ConnectionFailed, Response


class Urllib3Client(Client):
    def __init__(self, ca_bundle: str, proxy: str | None) -> None:
        super().__init__(ca_bundle, proxy)
        self._proxy = proxy

    @functools.cached_property
    def _plain(self) -> urllib3.PoolManager:
        return self._pools(None)

    @functools.cached_property
    def _secure(self) -> urllib3.PoolManager:
        """All connections share one context, since parsing a CA bundle takes 30 ms."""
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.load_default_certs()
        try:
            context.load_verify_locations(**{"capath" if os.path.isdir(self._ca_bundle) else "cafile": self._ca_bundle})
        except OSError as error:
            reason = "it is not in PEM format" if isinstance(error, ssl.SSLError) else error.strerror
            raise Error(f"cannot load the CA bundle {self._ca_bundle}: {reason}") from None
        return self._pools(context)

    def _pools(self, context: ssl.SSLContext | None) -> urllib3.PoolManager:
        timeout = urllib3.Timeout(connect=base.CONNECT_TIMEOUT, read=base.READ_TIMEOUT)
        options: dict[str, Any] = {"maxsize": base.IDLE_CONNECTIONS, "timeout": timeout, "ssl_context": context}
        if not self._proxy:
            return urllib3.PoolManager(**options)
        try:
            login = urllib3.util.parse_url(self._proxy).auth
            headers = urllib3.make_headers(proxy_basic_auth=login and unquote(login))
            return urllib3.ProxyManager(self._proxy, proxy_headers=headers, proxy_ssl_context=context, **options)
        except ValueError:
            raise Error("the proxy is not http(s)://HOST[:PORT]: check HTTPS_PROXY and HTTP_PROXY") from None

    def send(self, method: str, url: str, headers: Mapping[str, str], body: bytes | None) -> Response:
        uses_tls = any(each.lower().startswith("https:") for each in (url, self._proxy or ""))
        try:
            response = (self._secure if uses_tls else self._plain).urlopen(
                method, url, body=body, headers=headers, retries=False, redirect=False, preload_content=False
            )
        except (HTTPError, OSError) as error:
            raise _failure(error) from None

        def read(size: int) -> bytes:
            try:
                return response.read(size, decode_content=False)
            except (HTTPError, OSError) as error:
                raise _failure(error) from None

        def close() -> None:
            # urllib3 has taken the connection back if the body was read to its end. Otherwise this drops it.
            response.close()
            response.release_conn()

        return Response(response.status, response.headers, read, close)


def _failure(error: BaseException) -> ConnectionFailed:
    """Name the innermost cause. urllib3's own messages hold whole URLs, which may carry secrets."""
    chain = causes(error)
    root = chain[-1]
    if verdict := getattr(root, "verify_message", None):
        return ConnectionFailed(verdict, connected=False, untrusted=True)
    reason = "timed out" if isinstance(root, TimeoutError) else getattr(root, "strerror", None) or type(root).__name__
    # A refused connection and an unknown host are both subclasses of this.
    return ConnectionFailed(reason, connected=not any(isinstance(link, ConnectTimeoutError) for link in chain))
