"""A read-only store behind a web server, a caching proxy or a CDN."""

import email.utils
import os
from collections.abc import Generator, Iterator
from typing import Any
from urllib.parse import quote, unquote, urlsplit

import requests
import urllib3
from requests.adapters import HTTPAdapter

from cache_tiers.errors import Error, Unsupported
from cache_tiers.stores import ranges
from cache_tiers.stores.base import ObjectInfo, Store, check_key
from cache_tiers.stores.proxies import Proxies


class ProxyAdapter(HTTPAdapter):
    """Chooses the proxy for each request, since a redirect may lead to a host for which the choice differs."""

    def __init__(self) -> None:
        super().__init__(pool_maxsize=ranges.CONNECTIONS)
        self._proxies = Proxies()

    def send(self, request: requests.PreparedRequest, *args: Any, **options: Any) -> requests.Response:
        options["proxies"] = {"all": proxy} if (proxy := self._proxies.for_url(str(request.url))) else {}
        return super().send(request, *args, **options)


class HttpStore(Store):
    def __init__(self, url: str) -> None:
        try:
            parts = urlsplit(url)
            # A password that begins with a slash leaves the user's name as the host, and itself in the path.
            valid = parts.hostname and parts.port != 0 and not (parts.netloc.endswith(":") and "@" in parts.path)
        except ValueError:
            valid = False
        if not valid:
            raise Error("the store's URL has no valid host and port: expected http(s)://HOST[:PORT]/PATH")
        self._server = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}"
        self.url = self._server + parts.path.rstrip("/")
        self._query = parts.query and f"?{parts.query}"
        self._session = session = requests.Session()
        for scheme in ("http://", "https://"):
            session.mount(scheme, ProxyAdapter())
        session.headers["Accept-Encoding"] = "identity"
        if parts.username:
            session.auth = (unquote(parts.username), unquote(parts.password or ""))
        # Read the environment once: doing so for each request would double its cost.
        session.verify = os.environ.get("REQUESTS_CA_BUNDLE") or os.environ.get("SSL_CERT_FILE") or True
        session.trust_env = False

    def _request(self, method: str, key: str, headers: dict[str, str]) -> requests.Response:
        url = f"{self.url}/{quote(check_key(key))}{self._query}"
        timeout = (ranges.CONNECT_TIMEOUT, ranges.READ_TIMEOUT)
        try:
            response = self._session.request(method, url, headers=headers, stream=method == "GET", timeout=timeout)
        except (requests.RequestException, urllib3.exceptions.HTTPError) as error:
            raise ranges.connection_failure(error, "read", self.describe(key), self._server) from None
        if response.status_code not in (200, 206):
            # Reading a short answer to its end keeps the connection, and many starts ask for an absent profile.
            if response.raw.length_remaining and response.raw.length_remaining < 1 << 16:
                response.raw.drain_conn()
            response.close()
            raise ranges.status_failure(response.status_code, response.reason, "read", self.describe(key))
        return response

    def stream(self, key: str, start: int = 0, length: int | None = None) -> Generator[bytes, None, None]:
        response = self._request("GET", key, ranges.range_header(start, length))
        yield from ranges.read_range(response.raw, start, length, self.describe(key))

    def stat(self, key: str) -> ObjectInfo:
        headers = self._request("HEAD", key, {}).headers
        size = headers.get("Content-Length", "")
        modified = email.utils.parsedate_tz(headers.get("Last-Modified", ""))
        return ObjectInfo(
            key,
            int(size) if size.isdecimal() else len(self.get(key)),
            email.utils.mktime_tz(modified) if modified else 0,
        )

    def _refusal(self, action: str) -> Unsupported:
        return Unsupported(f"cannot {action} the read-only store {self.url}: give --store the bucket behind it")

    def put(self, key: str, data: bytes) -> None:
        raise self._refusal("write to")

    def delete(self, key: str) -> None:
        raise self._refusal("delete from")

    def list(self, prefix: str) -> Iterator[ObjectInfo]:
        raise self._refusal("list")
