"""The requests that read a model from the Hugging Face Hub or a mirror of it.

huggingface_hub finds the endpoint and the token. Its own client would send the token to any host that a listing
links to, and downloads only into files, so every request goes through the same transport as a registry's.
"""

import dataclasses
import functools
from typing import TypeVar
from urllib.parse import quote, urljoin, urlsplit

import msgspec
import requests
from huggingface_hub import constants
from huggingface_hub.utils import build_hf_headers

from cache_tiers.errors import Damaged, Denied, Error, NotFound, Unavailable
from indexer.format import limits
from indexer.sources.base import SourceOptions
from indexer.sources.blocks import Blocks
from indexer.sources.download import download, read_document
from indexer.sources.file_list import ListedFile
from indexer.sources.transport import Transport, host_of, same_origin, with_retries

T = TypeVar("T")

_LOGIN = "set HF_TOKEN or run `hf auth login`"
_ANSWER_BYTES = limits.Limit(256 << 20, "bytes in an answer of the hub")


class _Sibling(msgspec.Struct):
    rfilename: str


class Commit(msgspec.Struct):
    sha: str
    siblings: list[_Sibling] | None = None
    """The commit's files, without their hashes."""


class _Lfs(msgspec.Struct):
    oid: str


class _Listed(msgspec.Struct):
    type: str
    path: str
    oid: str = ""
    size: int = -1
    lfs: _Lfs | None = None


class HubModel:
    def __init__(self, name: str, revision: str | None, options: SourceOptions) -> None:
        self._name = name
        self._revision = revision or "main"
        self._wanted = f"{name}@{revision}" if revision else name
        self._endpoint = constants.ENDPOINT
        self.host = host_of(self._endpoint)
        if constants.HF_HUB_OFFLINE:
            raise Error(f"HF_HUB_OFFLINE forbids asking {self.host}: unset it, or index a folder")
        if not self._endpoint.startswith(("http://", "https://")):
            raise Error("HF_ENDPOINT is not a URL: begin it with https://")
        plain_http = options.plain_http or self._endpoint.startswith("http://")
        self._transport = Transport(self.host, dataclasses.replace(options, plain_http=plain_http))

    def close(self) -> None:
        self._transport.close()

    def commit(self) -> Commit:
        url = f"{self._endpoint}/api/models/{self._name}/revision/{quote(self._revision, safe='')}"
        return self._ask(url, Commit)[0]

    def files(self, commit: Commit) -> list[ListedFile]:
        files: list[ListedFile] = []
        asked: set[str] = set()
        url: str | None = f"{self._endpoint}/api/models/{self._name}/tree/{commit.sha}?recursive=true&expand=false"
        while url:
            if url in asked:
                raise Damaged(f"{self.host} lists the files of {self._name} in a circle: check HF_ENDPOINT")
            asked.add(url)
            page, url = self._ask(url, list[_Listed])
            files += (
                ListedFile(each.path, each.size, each.lfs.oid if each.lfs else each.oid, bool(each.lfs))
                for each in page
                if each.type == "file"
            )
            limits.ENTRIES.check(max(len(files), len(asked)), self._wanted)
        if missing := {each.rfilename for each in commit.siblings or []}.difference(file.path for file in files):
            lost = limits.quoted(min(missing).encode())
            raise Damaged(f"{self.host} cuts its listing of {self._name} short, and omits {lost}: check HF_ENDPOINT")
        # The hub lists a gated model for anyone, but shows its hashes only to those who may read it.
        if any(set(file.checksum) == {"*"} for file in files):
            raise self._gated()
        return files

    def read(self, commit: str, file: ListedFile) -> Blocks:
        what = f"{limits.quoted(file.path.encode())} in {self._name}"
        get = functools.partial(self._get, f"{self._endpoint}/{self._name}/resolve/{commit}/{quote(file.path)}", what)
        return download(get, file.size, what, in_ranges=True, compressed=file.path.endswith(("gz", ".zst")))

    def _ask(self, url: str, shape: type[T]) -> tuple[T, str | None]:
        """Return an answer of the API, and the URL of its next page."""

        def fetch() -> tuple[bytes, requests.Response]:
            response = self._get(url, self._wanted, {})
            return read_document(response, _ANSWER_BYTES, self._wanted), response

        data, response = with_retries(fetch)
        try:
            link = response.links.get("next", {}).get("url")
            return msgspec.json.decode(data, type=shape), link and self._on_endpoint(urljoin(response.url, link))
        except (ValueError, msgspec.DecodeError):
            raise Damaged(f"{self.host} does not answer as a hub does: check HF_ENDPOINT and HF_TOKEN") from None

    def _on_endpoint(self, url: str) -> str:
        """A mirror passes on the hub's own links, but the hub may be out of reach, and must not get its token."""
        _, api, path = urlsplit(url).path.partition("/api/models/")
        return f"{self._endpoint}{api}{path}?{urlsplit(url).query}" if api else url

    def _get(self, url: str, what: str, headers: dict[str, str]) -> requests.Response:
        login = self._login() if same_origin(url, self._endpoint) else {}
        response = self._transport.send(requests.Request("GET", url, login | headers))
        if response.status_code in (200, 206):
            return response
        response.close()
        if not same_origin(url, response.url):  # A signed URL can expire, and the next attempt gets a new one.
            raise Unavailable(
                f"{host_of(response.url)}, to which the hub redirects, answers {response.status_code} for {what}: "
                "check access to that host"
            )
        raise self._refusal(response.status_code, response.headers.get("X-Error-Code"), what)

    def _login(self) -> dict[str, str]:
        try:
            return build_hf_headers(library_name="casfs")
        except Exception as error:  # The library may read a file or renew a token, and its messages can quote secrets.
            raise Denied(f"cannot get the token for {self.host} ({type(error).__name__}): {_LOGIN}") from None

    def _refusal(self, status: int, code: str | None, what: str) -> Error:
        if code == "GatedRepo":
            return self._gated()
        if code == "RevisionNotFound":
            return NotFound(f"{self._name} has no revision {self._revision!r}: give a branch, a tag or a commit")
        # The hub answers 401 for a model that does not exist, so as not to tell it from a private one.
        if status in (401, 404):
            return NotFound(f"{self.host} has no {what} for you: check the spelling, and if it is private {_LOGIN}")
        if status == 403:
            return Denied(f"{self.host} refuses access to {what}: {_LOGIN}, with a token that may read it")
        if status >= 500:
            return Unavailable(f"{self.host} answers {status} for {what}: try again later")
        return Error(f"{self.host} answers {status} for {what}: check HF_ENDPOINT")

    def _gated(self) -> Denied:
        return Denied(f"{self._name} is gated: accept its terms on its page at {self.host}, and {_LOGIN}")
