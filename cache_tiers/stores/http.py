"""A read-only store behind a web server, a caching proxy or a CDN."""

import base64
import email.utils
import http.client
from collections.abc import Iterator
from urllib.parse import quote, unquote_to_bytes, urljoin, urlsplit

from cache_tiers.errors import Error, Unavailable, Unsupported
from cache_tiers.stores import ranges
from cache_tiers.stores.base import ObjectInfo, Pieces, Store, check_key
from cache_tiers.stores.transport import Transport
from cache_tiers.stores.transport.base import ConnectionFailed, Response, origin

_REDIRECTS = (301, 302, 303, 307, 308)
_MOST_REDIRECTS = 10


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
        self.url = origin(url) + parts.path.rstrip("/")
        self._query = parts.query and f"?{parts.query}"
        self._login = {}
        if parts.username:
            login = unquote_to_bytes(f"{parts.username}:{parts.password or ''}")
            self._login["Authorization"] = f"Basic {base64.b64encode(login).decode()}"
        # A login stays with its host, and may follow a redirect to HTTPS there.
        self._login_origins = {origin(url).lower(), f"https://{parts.hostname}", f"https://{parts.hostname}:443"}
        self._transport = Transport()
        self._pace = ranges.Pace()

    def _request(self, method: str, key: str, headers: dict[str, str]) -> Response:
        url, what = f"{self.url}/{quote(check_key(key))}{self._query}", self.describe(key)
        for _ in range(_MOST_REDIRECTS):
            login = self._login if origin(url).lower() in self._login_origins else {}
            try:
                response = self._transport.send(method, url, headers | login)
                if response.status in (200, 206):
                    return response
                # Reading a short answer to its end keeps the connection, and many starts ask for an absent profile.
                response.content(ranges.LONGEST_ERROR_BODY)
            except ConnectionFailed as error:
                raise ranges.connection_failure(error, "read", what, origin(url)) from None
            if response.status not in _REDIRECTS or not (target := _redirect_target(url, response)):
                reason = http.client.responses.get(response.status, "")
                pause = response.headers.get("Retry-After", "")
                raise ranges.status_failure(response.status, reason, "read", what, pause)
            url = target
        raise Unavailable(f"cannot read {what}: the server redirected {_MOST_REDIRECTS} times")

    def stream(self, key: str, start: int = 0, length: int | None = None) -> Pieces:
        response = self._request("GET", key, ranges.range_header(start, length))
        yield from ranges.read_range(response, start, length, self.describe(key), self._pace)

    def stat(self, key: str) -> ObjectInfo:
        response = self._request("HEAD", key, {})
        response.content(1)
        size = response.headers.get("Content-Length", "")
        modified = email.utils.parsedate_tz(response.headers.get("Last-Modified", ""))
        return ObjectInfo(
            key,
            # Only the body tells a maintenance page from an object that is labelled as HTML.
            int(size) if size.isdecimal() and not ranges.is_html(response.headers) else len(self.get(key)),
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


def _redirect_target(url: str, response: Response) -> str | None:
    try:
        target = urlsplit(urljoin(url, response.headers["Location"]))
        return target.geturl() if target.scheme in ("http", "https") and target.hostname and target.port != 0 else None
    except (KeyError, ValueError):
        return None
