"""What the Azure and Google stores share: the URL, one attempt at a request, and a listing that is checked to be whole.

Each cloud's own library finds and renews the credentials. The few requests that a store makes go through casfs's
transport, so these stores read as fast as S3 does, follow the same proxy and CA settings, and work after a fork.
"""

import base64
import hashlib
import os
import re
from abc import abstractmethod
from collections.abc import Iterator, Mapping
from typing import NamedTuple
from urllib.parse import urlsplit

from cache_tiers.errors import Error, NotFound, Unavailable
from cache_tiers.stores import ranges
from cache_tiers.stores.base import NoStore, ObjectInfo, Pieces, Store, check_key, check_prefix
from cache_tiers.stores.proxies import is_loopback
from cache_tiers.stores.transport import Transport
from cache_tiers.stores.transport.base import ConnectionFailed, Response, origin

_LONGEST_ANSWER = 64 << 20


class Request(NamedTuple):
    method: str
    url: str
    headers: Mapping[str, str] = {}
    body: bytes | None = None


class Answer(NamedTuple):
    status: int
    headers: Mapping[str, str]
    content: bytes


class CloudStore(Store):
    def __init__(self, url: str, bucket_pattern: str, usage: str) -> None:
        scheme, _, rest = url.partition("://")
        self._bucket, _, prefix = rest.partition("/")
        # A query would be a signature that was pasted with the URL, so the message does not repeat it.
        if not re.fullmatch(bucket_pattern, self._bucket) or "?" in prefix:
            raise Error(usage)
        self._prefix = check_prefix("/".join(filter(None, prefix.split("/"))))
        self.url = f"{scheme.lower()}://{self._bucket}/{self._prefix}".rstrip("/")
        self._transport = Transport()
        self._pace = ranges.Pace()

    @abstractmethod
    def _authorized(self, request: Request) -> Request: ...

    @abstractmethod
    def _refusal(self, answer: Answer, action: str, key: str) -> Error: ...

    @abstractmethod
    def _download_url(self, key: str) -> str: ...

    @abstractmethod
    def _object_url(self, key: str) -> str: ...

    @abstractmethod
    def _page(self, prefix: str, token: str) -> tuple[list[ObjectInfo], str]:
        """Return one page of a listing with whole names, and the token of the next page, which is empty at the end."""

    def _name(self, key: str) -> str:
        return self._prefix + check_key(key)

    def stream(self, key: str, start: int = 0, length: int | None = None) -> Pieces:
        response = self._send(Request("GET", self._download_url(key), ranges.range_header(start, length)), "read", key)
        yield from ranges.read_range(response, start, length, self.describe(key), self._pace)

    def delete(self, key: str) -> None:
        try:
            answer = self._call(Request("DELETE", self._object_url(key)), "delete", key)
        except NoStore:
            raise
        except NotFound:
            return
        if answer.content and ranges.is_html(answer.headers):
            raise ranges.web_page_failure("delete", self.describe(key))

    def list(self, prefix: str) -> Iterator[ObjectInfo]:
        found: dict[str, ObjectInfo] = {}
        whole_prefix, tokens, token = self._prefix + check_prefix(prefix), set(), ""
        while True:
            page, token = self._page(whole_prefix, token)
            count = len(found) + len(page)
            found |= {info.key: info for info in page if info.key.startswith(whole_prefix)}
            if len(found) < count or token in tokens:
                raise self._incomplete(prefix, "pages that repeat themselves, or objects from outside the prefix")
            if not token:
                break
            tokens.add(token)
        # Consoles make empty objects to stand for folders.
        objects = (info for info in sorted(found.values()) if not info.key.endswith("/"))
        yield from (info._replace(key=info.key.removeprefix(self._prefix)) for info in objects)

    def _incomplete(self, prefix: str, fault: str) -> Unavailable:
        return Unavailable(f"the listing of {self.describe(prefix or '/')} is incomplete: the server sent {fault}")

    def _send(self, request: Request, action: str, key: str) -> Response:
        """Return a successful answer with its body unread."""
        try:
            response = self._transport.send(*self._authorized(request))
            if response.status < 300:
                return response
            content = response.content(ranges.LONGEST_ERROR_BODY)
        except ConnectionFailed as error:
            raise ranges.connection_failure(error, action, self.describe(key), origin(request.url)) from None
        raise self._refusal(Answer(response.status, response.headers, content), action, key)

    def _call(self, request: Request, action: str, key: str) -> Answer:
        response = self._send(request, action, key)
        try:
            return Answer(response.status, response.headers, response.content(_LONGEST_ANSWER))
        except ConnectionFailed as error:
            raise ranges.connection_failure(error, action, self.describe(key), origin(request.url)) from None


def md5_of(data: bytes) -> str:
    return base64.b64encode(hashlib.md5(data, usedforsecurity=False).digest()).decode()


def setting(*names: str) -> str:
    """Return the first of these variables that is set. A value from a file or a Secret often ends in a line break."""
    return next(filter(None, (os.environ.get(name, "").strip() for name in names)), "")


def check_endpoint(url: str, source: str, *, carries_token: bool) -> str:
    try:
        parts = urlsplit(url)
        valid = parts.scheme in ("http", "https") and parts.port != 0 and not parts.query and "@" not in parts.netloc
    except ValueError:
        valid = False
    if not (valid and parts.hostname):
        raise Error(f"the endpoint in {source} is not http(s)://HOST[:PORT][/PATH]")
    if carries_token and parts.scheme == "http" and not is_loopback(parts.hostname):
        raise Error(f"the endpoint in {source} would be sent a token in the clear: use https://")
    return url.rstrip("/")
