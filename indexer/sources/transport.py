"""HTTP to a registry or a hub and the hosts that it names: TLS, proxies, redirects, and which failures are tried again.

URLs can hold signatures, and proxies' URLs passwords. So errors here name only a host, and chain to no other error.
"""

import contextlib
import glob
import os
import re
import ssl
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import urljoin, urlsplit

import requests
import urllib3

from cache_tiers.errors import Error, Unavailable
from cache_tiers.retry import RetryPolicy
from indexer.sources.base import SourceOptions
from indexer.sources.blocks import Blocks, read_blocks
from indexer.sources.exact_urls import ExactAdapter, set_url
from indexer.sources.proxy_adapter import ProxyAdapter
from indexer.sources.reference import is_loopback
from indexer.sources.throttling import BUSY_STATUSES, Busy, wait_out

T = TypeVar("T")

RETRIES = RetryPolicy(failing=125, first_wait=0.5, longest_wait=8, attempts=6)
"""The policy for connections that fail. `wait_out` deals separately with answers that say "busy"."""
_TIMEOUTS = (10, 30)
_MOST_REDIRECTS = 10
_CERTS_FOLDERS = ("/etc/docker/certs.d", "/etc/containers/certs.d", "~/.config/containers/certs.d")


class NotTLS(Error):
    """The other side answered our handshake with something else."""


def with_retries(action: Callable[[], T]) -> T:
    return wait_out(lambda: RETRIES.retrying()(action))


def _tls_context(host: str, ca_file: Path | None) -> ssl.SSLContext:
    """As in Docker and Podman, `certs.d/HOST` holds CAs as `*.crt`, and a client's pair as `*.cert` and `*.key`."""
    context = ssl.create_default_context()
    folders = [os.path.join(os.path.expanduser(folder), host) for folder in _CERTS_FOLDERS]
    found = [Path(folder, name) for folder in folders for name in sorted(glob.glob("*", root_dir=folder))]
    for path in [*found, *filter(None, [ca_file])]:
        try:
            if path == ca_file or path.suffix == ".crt":
                context.load_verify_locations(path)
            elif path.suffix == ".cert":
                context.load_cert_chain(path, path.with_suffix(".key"), password="")
        except OSError as error:
            raise Error(f"cannot load the certificate {path}: {error.strerror}: give a readable PEM file") from error
    return context


class _Adapter(ProxyAdapter, ExactAdapter):
    def __init__(self, context: ssl.SSLContext) -> None:
        super().__init__()
        self._context = context

    def build_connection_pool_key_attributes(self, *args: Any, **kwargs: Any) -> Any:
        host, pool = super().build_connection_pool_key_attributes(*args, **kwargs)
        return host, {**pool, "ssl_context": self._context}


class Transport:
    """Speaks to an adapter, which threads can share: a session would add cookies and `.netrc` logins."""

    def __init__(self, host: str, options: SourceOptions) -> None:
        self._plain_http = options.plain_http
        self._warn = options.warn
        self._adapter = _Adapter(_tls_context(host, options.ca_file))

    def close(self) -> None:
        self._adapter.close()

    def send(
        self, request: requests.Request, authorization: Callable[[str], str | None] = lambda url: None
    ) -> requests.Response:
        """Make one attempt, and follow its redirects. Call it through `with_retries`, and close the response.

        `Authorization` never follows a redirect to another origin: `authorization` gives that origin's own, if any.
        """
        with _translated(request.url):
            prepared = request.prepare()
            if not request.params:
                set_url(prepared, request.url)
            for _ in range(_MOST_REDIRECTS):
                url = str(prepared.url)
                response = self._send_one(prepared, url)
                if not response.is_redirect:
                    return response
                response.close()
                # Headers are decoded as Latin-1, whatever their bytes are.
                target = urljoin(url, response.headers["Location"].encode("latin-1").decode(errors="surrogateescape"))
                set_url(prepared, target)
                if not same_origin(url, target):
                    prepared.headers.pop("Authorization", None)
                    if header := authorization(str(prepared.url)):
                        prepared.headers["Authorization"] = header
                    prepared.prepare_method("GET")
                    prepared.body = None
                    prepared.headers.pop("Content-Length", None)
        raise Error(f"{host_of(request.url)} redirects without end: check the server's configuration")

    def _send_one(self, request: requests.PreparedRequest, url: str) -> requests.Response:
        local = is_loopback(host_of(url))
        if not (url.startswith("https://") or (url.startswith("http://") and (local or self._plain_http))):
            raise Error(f"the server sends us to {host_of(url)} without TLS: add --plain-http to allow that")
        request.headers.update({"User-Agent": "casfs", "Accept-Encoding": "identity"})
        with _translated(url):
            response = self._adapter.send(request, stream=True, timeout=_TIMEOUTS)
        if response.status_code in BUSY_STATUSES:
            response.close()
            raise Busy(host_of(url), response.status_code, response.headers, self._warn)
        return response


def body_blocks(response: requests.Response) -> Blocks:
    """Yield the body as it was sent, whatever its `Content-Encoding` says."""
    with response, _translated(response.url):
        yield from read_blocks(response.raw)


def same_origin(one: str, other: str) -> bool:
    return origin_of(one) == origin_of(other)


def origin_of(url: str) -> str:
    scheme, netloc = urlsplit(url.lower())[:2]
    return f"{scheme}://{netloc.removesuffix(':443' if scheme == 'https' else ':80')}"


def host_of(url: str) -> str:
    return re.split(r"[/?#]", url.partition("://")[2])[0].rpartition("@")[2][:260]


@contextlib.contextmanager
def _translated(url: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, urllib3.exceptions.HTTPError) as error:
        raise _classify(error, host_of(url)) from None


def _classify(error: BaseException, host: str) -> Error:
    root = error
    while (cause := root.__cause__ or root.__context__) and not isinstance(cause, Error):
        root = cause
    if isinstance(root, ssl.SSLCertVerificationError):
        return Error(f"the certificate of {host} is not trusted ({root.verify_message}): give its CA with --ca-file")
    if isinstance(error, ValueError):
        return Error(
            f"cannot make a request to {host}, as an address or a token is malformed: check it, and HTTPS_PROXY"
        )
    reason = getattr(root, "strerror", None) or ("timed out" if isinstance(root, TimeoutError) else "it broke off")
    if isinstance(error, requests.exceptions.ProxyError):
        return Unavailable(f"the proxy does not connect us to {host} ({reason}): check HTTPS_PROXY and NO_PROXY")
    if isinstance(root, ssl.SSLError) and root.reason in ("WRONG_VERSION_NUMBER", "RECORD_LAYER_FAILURE"):
        kind = NotTLS if isinstance(error, requests.exceptions.SSLError) else Unavailable
        return kind(f"{host} does not answer in TLS: if it serves plain HTTP, add --plain-http")
    return Unavailable(f"the connection to {host} failed ({reason}): check the address and the network")
