"""Sends a URL's path and query as they were spelled, because a signature covers that spelling.

requests turns `%7E` into `~`, and urllib3 turns `%2f` into `%2F`. Neither has a setting for it.
"""

import functools
import string
from typing import Any
from urllib.parse import quote, urlsplit

import requests
from requests.adapters import HTTPAdapter

# Carries the request target past urllib3's pool to the connection, and is never sent.
_TARGET = "Casfs-Request-Target"


def set_url(request: requests.PreparedRequest, url: str) -> None:
    request.prepare_url(url, None)  # This checks the host, and encodes it if it is not ASCII.
    wanted = urlsplit(quote(url, safe=string.punctuation, errors="surrogateescape"))
    request.url = urlsplit(str(request.url))._replace(path=wanted.path or "/", query=wanted.query).geturl()


class ExactAdapter(HTTPAdapter):
    def request_url(self, request: requests.PreparedRequest, proxies: Any) -> str:
        target: str = super().request_url(request, proxies)
        request.headers[_TARGET] = target
        return target

    def get_connection_with_tls_context(self, *args: Any, **kwargs: Any) -> Any:
        pool: Any = super().get_connection_with_tls_context(*args, **kwargs)
        pool.ConnectionCls = _exact(type(pool).ConnectionCls)
        return pool


@functools.cache
def _exact(connection: Any) -> type:
    class ExactConnection(connection):  # type: ignore[misc]  # The base depends on the scheme and the proxy.
        def request(self, method: str, url: str, *, headers: dict[str, str], **options: Any) -> None:
            headers = dict(headers)
            super().request(method, headers.pop(_TARGET), headers=headers, **options)

    return ExactConnection
