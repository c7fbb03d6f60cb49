"""Images in a registry, by the OCI distribution protocol. A download that breaks off goes on where it stopped."""

import contextlib
import functools
import hashlib
import re
from collections.abc import Iterator
from urllib.parse import urlsplit

import requests

from cache_tiers.errors import Denied, Error, NotFound, Unavailable
from indexer.format import limits
from indexer.sources.auth import Authorizer
from indexer.sources.base import Source, SourceOptions
from indexer.sources.blob_layer import check_digest
from indexer.sources.blocks import Blocks
from indexer.sources.download import download, read_document
from indexer.sources.images import Blobs, ManifestWalk
from indexer.sources.manifests import MANIFEST_TYPES, Manifest, parse
from indexer.sources.reference import DOCKER_HUB, Reference, canonical_host, is_loopback
from indexer.sources.transport import NotTLS, Transport, host_of, origin_of, same_origin, with_retries

_MOST_CHALLENGERS = 4


class _RedirectDenied(Denied, Unavailable):
    """This is worth another attempt: a signed URL can expire, and the next redirect gives a new one."""


@contextlib.contextmanager
def open_registry(reference: Reference, options: SourceOptions) -> Iterator[Source]:
    with contextlib.closing(Transport(reference.host, options)) as transport:
        repository = Repository(reference, transport, options)
        yield Source(reference.familiar(), ManifestWalk(repository, options).images(*repository.top_manifest()))


class Repository(Blobs):
    def __init__(self, reference: Reference, transport: Transport, options: SourceOptions) -> None:
        self._wanted = reference.digest or reference.tag or "latest"
        self.label = f"{reference.host}/{reference.repository}{'@' if reference.digest else ':'}{self._wanted}"
        self.repository = f"{reference.host}/{reference.repository}"
        self._reference = reference
        self._transport = transport
        self._options = options
        self._authorizer = Authorizer(reference, transport, options)
        self._others: dict[str, Authorizer] = {}
        """By origin: the registries that this one has redirected to."""
        self._scheme = "http" if options.plain_http else "https"

    def top_manifest(self) -> tuple[Manifest, str]:
        """Return the manifest or list that the reference names, and its digest."""
        try:
            data = self._manifest(self._wanted)
        except NotTLS:
            if not is_loopback(self._reference.host):
                raise
            self._scheme = "http"
            data = self._manifest(self._wanted)
        what = f"the manifest of {self.label}"
        check_digest(found := hashlib.sha256(data).hexdigest(), self._reference.digest, what)
        return parse(data, Manifest, what, "check that the address is a registry's"), f"sha256:{found}"

    def read_manifest(self, digest: str, size: int) -> Blocks:
        yield self._manifest(digest)

    def read_blob(self, digest: str, size: int, compressed: bool = False) -> Blocks:
        return download(functools.partial(self._get, f"blobs/{digest}"), size, digest, compressed=compressed)

    def holds(self, digest: str) -> bool:
        try:
            with_retries(lambda: self._get(f"blobs/{digest}", {"Range": "bytes=0-0"})).close()
        except NotFound:
            return False
        return True

    def _manifest(self, name: str) -> bytes:
        def fetch() -> bytes:
            response = self._get(f"manifests/{name}", {"Accept": ", ".join(MANIFEST_TYPES)})
            return read_document(response, limits.MANIFEST_BYTES, f"a manifest of {self.label}")

        return with_retries(fetch)

    @property
    def _base(self) -> str:
        host = "registry-1.docker.io" if self._reference.host == DOCKER_HUB else self._reference.host
        return f"{self._scheme}://{host}/v2/{self._reference.repository}"

    def _get(self, path: str, headers: dict[str, str]) -> requests.Response:
        url = f"{self._base}/{path}"
        header = self._authorizer.header
        challengers: set[str] = set()
        while True:
            request = requests.Request("GET", url, headers | ({"Authorization": header} if header else {}))
            response = self._transport.send(request, lambda target: self._authorizer_of(target).header)
            if response.status_code in ((200, 206, 416) if "Range" in headers else (200,)):
                return response
            response.close()
            url = response.url
            if response.status_code != 401 or origin_of(url) in challengers or len(challengers) == _MOST_CHALLENGERS:
                raise self._failure(response, path)
            challengers.add(origin_of(url))
            challenges, sent = response.headers.get("WWW-Authenticate", ""), response.request.headers
            try:
                header = self._authorizer_of(url).renew(challenges, sent.get("Authorization"))
            except Denied:
                if same_origin(self._base, url):
                    raise
                raise self._failure(response, path) from None

    def _authorizer_of(self, url: str) -> Authorizer:
        if same_origin(self._base, url):
            return self._authorizer
        origin = origin_of(url)
        named = re.fullmatch(r"/v2/([\w./-]+)/(?:blobs|manifests)/[^/]+", urlsplit(url).path)
        reference = Reference(canonical_host(host_of(origin)), named[1] if named else "", None, None)
        return self._others.setdefault(origin, Authorizer(reference, self._transport, self._options))

    def _failure(self, response: requests.Response, path: str) -> Error:
        status, host = response.status_code, host_of(response.url)
        if status == 404 and path == f"manifests/{self._wanted}":
            return NotFound(f"there is no image {self.label}: check the name and the tag")
        if status == 404:
            return NotFound(f"{self.label} lacks {path.partition('/')[2]}: push the image again")
        if status in (401, 403) and same_origin(self._base, response.url):
            return self._authorizer.refusal()
        if status in (401, 403):
            advice = f"check access to that host, and if it is a registry too, run `docker login {host}`"
            return _RedirectDenied(f"{host}, to which the registry redirects, answers {status}: {advice}")
        advice = "if it serves HTTPS, leave out --plain-http" if self._scheme == "http" else "check the address"
        return Error(f"{host} answers {status} for {self.label}: {advice}")
