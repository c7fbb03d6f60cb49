"""A model on the Hugging Face Hub.

huggingface_hub finds the endpoint and the token, and lists a commit's files. It downloads only into files, so the
bodies come through the same transport as a registry's layers.
"""

import contextlib
import dataclasses
import functools
import itertools
import re
from collections.abc import Iterator, Mapping
from typing import Any

import huggingface_hub
import requests
from huggingface_hub import errors
from huggingface_hub.hf_api import RepoFile
from huggingface_hub.utils import build_hf_headers, filter_repo_objects

from cache_tiers.errors import Damaged, Denied, Error, NotFound, Unavailable
from indexer.format import limits, platforms
from indexer.sources.base import Source, SourceImage, SourceOptions
from indexer.sources.blocks import Blocks
from indexer.sources.download import download
from indexer.sources.folder import CONFIG
from indexer.sources.hub_layer import HubFile, HubLayer
from indexer.sources.transport import Transport, host_of, same_origin, with_retries

_SPELLING = re.compile(r"(\w[\w.-]{0,95}/\w[\w.-]{0,95})(?:@([^\s\0]{1,250}))?", re.ASCII)
_COMMIT = re.compile(r"[0-9a-f]{40}")
TIMEOUT_SECONDS = 30
_LOGIN = "set HF_TOKEN or run `hf auth login`"


@contextlib.contextmanager
def open_hub(text: str, options: SourceOptions) -> Iterator[Source]:
    """`text` is `ORG/NAME[@REVISION]`."""
    if not (match := _SPELLING.fullmatch(text)):
        raise Error(f"{text[:200]!r} does not name a model: write hf:ORG/NAME or hf:ORG/NAME@REVISION")
    name, revision = match.groups()
    repository = _Repository(name, revision, options)
    with contextlib.closing(repository.transport):
        files = _select(repository.files(), options, repository.label)
        layer = HubLayer(repository.label, files, repository.read)
        yield Source(_default_name(name, revision), [SourceImage(platforms.ANY, CONFIG, [layer])])


def _default_name(name: str, revision: str | None) -> str:
    """A revision that was asked for must not take the place of `latest`."""
    if revision is None:
        return name
    return f"{name}:{revision[:12] if _COMMIT.fullmatch(revision) else re.sub(r'[^A-Za-z0-9_.-]', '-', revision)}"


def _select(files: list[HubFile], options: SourceOptions, label: str) -> list[HubFile]:
    def matching(include: list[str] | None, exclude: list[str] | None = None) -> list[HubFile]:
        return list(filter_repo_objects(files, allow_patterns=include, ignore_patterns=exclude, key=lambda f: f.path))

    if not files:
        raise NotFound(f"{label} has no files: check the name and the revision")
    for pattern in options.include:
        if not matching([pattern]):
            raise NotFound(f"--include {pattern!r} matches no file of {label}: a pattern must match the whole path")
    for pattern in options.exclude:
        if not matching([pattern]):
            options.warn(f"--exclude {pattern!r} matches no file of {label}")
    if not (chosen := matching(list(options.include) or None, list(options.exclude))):
        raise NotFound(f"--exclude leaves no file of {label}: exclude less")
    return chosen


def _limit_waiting(request: Any) -> None:
    """The library lists files with no time-out, and takes none as an argument."""
    request.extensions["timeout"] = dict.fromkeys(("connect", "read", "write", "pool"), TIMEOUT_SECONDS)


class _Repository:
    """One commit of a model, so that a push meanwhile cannot mix two."""

    def __init__(self, name: str, revision: str | None, options: SourceOptions) -> None:
        self._name = name
        self._revision = revision or "main"
        self._wanted = f"{name}@{revision}" if revision else name
        self._api = huggingface_hub.HfApi(library_name="casfs")
        self._host = host_of(self._api.endpoint)
        self._commit = with_retries(self._find_commit)
        self.label = f"hf:{name}@{self._commit[:12]}"
        plain_http = options.plain_http or self._api.endpoint.startswith("http://")
        self.transport = Transport(self._host, dataclasses.replace(options, plain_http=plain_http))

    def files(self) -> list[HubFile]:
        files = with_retries(self._list)
        limits.ENTRIES.check(len(files), self.label)
        # The hub lists a gated model for anyone, but shows its hashes only to those who may read it.
        if any(set(file.checksum) == {"*"} for file in files):
            raise self._gated()
        return files

    def read(self, file: HubFile) -> Blocks:
        what = f"{limits.quoted(file.path.encode())} in {self.label}"
        url = huggingface_hub.hf_hub_url(self._name, file.path, revision=self._commit)
        return download(functools.partial(self._get, url, what), file.size, what, in_ranges=True)

    def _find_commit(self) -> str:
        with self._asking():
            commit = self._api.model_info(self._name, revision=self._revision).sha
        if not isinstance(commit, str) or not _COMMIT.fullmatch(commit):
            raise Damaged(f"{self._host} names no commit for {self._name}: check HF_ENDPOINT")
        return commit

    def _list(self) -> list[HubFile]:
        with self._asking():
            listed = self._api.list_repo_tree(self._name, revision=self._commit, recursive=True)
            files = (each for each in listed if isinstance(each, RepoFile))
            return [
                HubFile(
                    str(file.path), int(file.size), str(file.lfs.sha256 if file.lfs else file.blob_id), bool(file.lfs)
                )
                for file in itertools.islice(files, limits.ENTRIES.most + 1)
            ]

    def _get(self, url: str, what: str, headers: dict[str, str]) -> requests.Response:
        with self._asking():
            login = build_hf_headers(library_name="casfs")
        response = self.transport.send(requests.Request("GET", url, login | headers))
        if response.status_code in (200, 206):
            return response
        response.close()
        if not same_origin(url, response.url):  # A signed URL can expire, and the next attempt gets a new one.
            raise Unavailable(
                f"{host_of(response.url)}, to which the hub redirects, answers {response.status_code} for {what}: "
                "check access to that host"
            )
        raise self._refusal(response.status_code, response.headers, what)

    @contextlib.contextmanager
    def _asking(self) -> Iterator[None]:
        """The library's own messages run to many lines, and can quote a header or a proxy's password."""
        try:
            if _limit_waiting not in (hooks := huggingface_hub.get_session().event_hooks["request"]):
                hooks.append(_limit_waiting)
            yield
        except errors.HfHubHTTPError as error:
            raise self._refusal(error.response.status_code, error.response.headers, self._wanted) from None
        except errors.HFValidationError:
            raise Error(f"{self._name!r} is not a valid name on the hub: check it") from None
        except errors.OfflineModeIsEnabled:
            raise Error(f"HF_HUB_OFFLINE forbids asking {self._host}: unset it, or index a folder") from None
        except (ValueError, LookupError, TypeError, AttributeError):
            raise Damaged(f"{self._host} does not answer as a hub does: check HF_ENDPOINT and HF_TOKEN") from None
        except Exception as error:  # Each major version of the library has another HTTP client, with its own errors.
            cause: BaseException = error
            while inner := cause.__cause__ or cause.__context__:
                cause = inner
            reason = getattr(cause, "strerror", None) or type(error).__name__
            raise Unavailable(f"cannot ask {self._host} ({reason}): check HF_ENDPOINT and the network") from None

    def _refusal(self, status: int, headers: Mapping[str, str], what: str) -> Error:
        code = headers.get("X-Error-Code")
        if code == "GatedRepo":
            return self._gated()
        if code == "RevisionNotFound":
            return NotFound(f"{self._name} has no revision {self._revision!r}: give a branch, a tag or a commit")
        # The hub answers 401 for a model that does not exist, so as not to tell it from a private one.
        if status in (401, 404):
            return NotFound(f"{self._host} has no {what} for you: check the spelling, and if it is private {_LOGIN}")
        if status == 403:
            return Denied(f"{self._host} refuses access to {what}: {_LOGIN}, with a token that may read it")
        if status in (408, 429) or status >= 500:
            return Unavailable(f"{self._host} answers {status} for {what}: try again later")
        return Error(f"{self._host} answers {status} for {what}: check HF_ENDPOINT")

    def _gated(self) -> Denied:
        return Denied(f"{self._name} is gated: accept its terms on its page at {self._host}, and {_LOGIN}")
