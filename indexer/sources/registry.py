"""Images in a registry, by the OCI distribution protocol. A download that breaks off goes on where it stopped."""

import contextlib
import functools
import hashlib
import itertools
from collections.abc import Iterator

import requests

from cache_tiers.errors import Error, NotFound, Unavailable
from indexer import limits
from indexer.sources.auth import Authorizer
from indexer.sources.base import Source
from indexer.sources.blob_layer import check_digest
from indexer.sources.blocks import Blocks
from indexer.sources.images import Blobs, ManifestWalk
from indexer.sources.manifests import MANIFEST_TYPES, Manifest, parse, read_whole
from indexer.sources.options import SourceOptions
from indexer.sources.reference import DOCKER_HUB, Reference, is_loopback
from indexer.sources.transport import NotTLS, Transport, body_blocks, host_of, same_origin, with_retries


@contextlib.contextmanager
def open_registry(reference: Reference, options: SourceOptions) -> Iterator[Source]:
    with contextlib.closing(Transport(reference.host, options)) as transport:
        repository = Repository(reference, transport, options)
        yield Source(reference.familiar(), ManifestWalk(repository, options).images(repository.top_manifest()))


class Repository(Blobs):
    def __init__(self, reference: Reference, transport: Transport, options: SourceOptions) -> None:
        self._wanted = reference.digest or reference.tag or "latest"
        self.label = f"{reference.host}/{reference.repository}{'@' if reference.digest else ':'}{self._wanted}"
        self._reference = reference
        self._transport = transport
        self._authorizer = Authorizer(reference, transport, options)
        self._scheme = "http" if options.plain_http else "https"

    def top_manifest(self) -> Manifest:
        try:
            data = self._manifest(self._wanted)
        except NotTLS:
            if not is_loopback(self._reference.host):
                raise
            self._scheme = "http"
            data = self._manifest(self._wanted)
        what = f"the manifest of {self.label}"
        check_digest(hashlib.sha256(data).hexdigest(), self._reference.digest, what)
        return parse(data, Manifest, what, "check that the address is a registry's")

    def read_manifest(self, digest: str, size: int) -> Blocks:
        yield self._manifest(digest)

    def read_blob(self, digest: str, size: int) -> Blocks:
        position = 0
        while position < size:
            # Attempts are counted afresh once a byte has arrived, so a long download outlasts any number of breaks.
            first, rest = with_retries(functools.partial(self._resume, digest, position))
            with contextlib.closing(rest), contextlib.suppress(Unavailable):
                for block in itertools.chain([first], rest):
                    position += len(block)
                    yield block
            if not first:
                return

    def _resume(self, digest: str, position: int) -> tuple[bytes, Blocks]:
        """Return the first bytes from `position` on, which are empty if the blob ends there, and the others."""
        response = self._get(f"blobs/{digest}", {"Range": f"bytes={position}-"} if position else {})
        blocks = body_blocks(response)
        if response.status_code == 416:
            response.close()
            return b"", blocks
        unwanted = position  # A server may ignore Range, and answer 200 with the whole blob.
        if response.status_code == 206:
            unwanted = 0
            if not response.headers.get("Content-Range", "").startswith(f"bytes {position}-"):
                response.close()
                raise Unavailable(f"{host_of(response.url)} answers with the wrong range of {digest}: try again later")
        for block in blocks:
            if len(block) > unwanted:
                return block[unwanted:], blocks
            unwanted -= len(block)
        if "Content-Length" not in response.headers:
            raise Unavailable(f"the download of {digest} from {host_of(response.url)} broke off: try again later")
        return b"", blocks

    def _manifest(self, name: str) -> bytes:
        def fetch() -> bytes:
            response = self._get(f"manifests/{name}", {"Accept": ", ".join(MANIFEST_TYPES)})
            return read_whole(body_blocks(response), limits.MANIFEST_BYTES, f"a manifest of {self.label}")

        return with_retries(fetch)

    def _get(self, path: str, headers: dict[str, str]) -> requests.Response:
        host = "registry-1.docker.io" if self._reference.host == DOCKER_HUB else self._reference.host
        url = f"{self._scheme}://{host}/v2/{self._reference.repository}/{path}"
        for renewed in (False, True):
            sent = self._authorizer.header
            request = requests.Request("GET", url, headers | ({"Authorization": sent} if sent else {}))
            response = self._transport.send(request)
            if response.status_code in ((200, 206, 416) if "Range" in headers else (200,)):
                return response
            response.close()
            # Only the registry itself may ask for our login, never a host that it redirects to.
            if renewed or response.status_code != 401 or not same_origin(url, response.url):
                break
            self._authorizer.renew(response.headers.get("WWW-Authenticate", ""), sent)
        raise self._failure(response, url, path)

    def _failure(self, response: requests.Response, url: str, path: str) -> Error:
        status, host = response.status_code, host_of(response.url)
        if status == 404 and path == f"manifests/{self._wanted}":
            return NotFound(f"there is no image {self.label}: check the name and the tag")
        if status == 404:
            return NotFound(f"{self.label} lacks {path.partition('/')[2]}: push the image again")
        if status in (401, 403) and same_origin(url, response.url):
            return self._authorizer.refusal()
        if status in (401, 403):  # A signed URL can expire, and the next attempt gets a new one.
            return Unavailable(f"{host}, to which the registry redirects, answers {status}: check access to that host")
        advice = "if it serves HTTPS, leave out --plain-http" if self._scheme == "http" else "check the address"
        return Error(f"{host} answers {status} for {self.label}: {advice}")
