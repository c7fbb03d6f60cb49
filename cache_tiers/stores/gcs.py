"""A store in a bucket of Google Cloud Storage, through its JSON API."""

import contextlib
import json
import secrets
from datetime import datetime
from typing import Annotated, Literal, TypeVar
from urllib.parse import quote, urlencode

import msgspec

from cache_tiers.errors import Error, Unavailable, Unsupported
from cache_tiers.stores import ranges
from cache_tiers.stores.base import NoStore, ObjectInfo
from cache_tiers.stores.cloud import Answer, CloudStore, Request, check_endpoint, md5_of, setting
from cache_tiers.stores.tokens import Token, Tokens

T = TypeVar("T")

_USAGE = "a Google Cloud store is gs://BUCKET[/PREFIX], with the bucket in lower case and no credentials"
_EMULATOR = "STORAGE_EMULATOR_HOST"
_OVERRIDE = "CLOUDSDK_API_ENDPOINT_OVERRIDES_STORAGE"
_LISTED_FIELDS = "kind,nextPageToken,prefixes,items(name,size,timeCreated)"


class _Object(msgspec.Struct, rename="camel"):
    name: str
    size: int
    time_created: Annotated[datetime, msgspec.Meta(tz=True)]
    """A write makes a new object. `updated` also moves when only the metadata changes."""
    md5_hash: str = ""


class _Page(msgspec.Struct, rename="camel"):
    kind: Literal["storage#objects"]
    items: list[_Object] = []
    prefixes: list[str] = []
    next_page_token: str = ""


class _Bucket(msgspec.Struct):
    versioning: dict[str, bool] = {}


class GcsStore(CloudStore):
    def __init__(self, url: str) -> None:
        super().__init__(url, r"[a-z0-9][a-z0-9._-]{1,220}[a-z0-9]", _USAGE)
        self._tokens: Tokens | None = None
        if emulator := setting(_EMULATOR):
            root = check_endpoint(
                emulator if "://" in emulator else f"http://{emulator}", _EMULATOR, carries_token=False
            )
        else:
            root = check_endpoint(setting(_OVERRIDE) or "https://storage.googleapis.com", _OVERRIDE, carries_token=True)
            self._tokens = Tokens(self._fetch_token)
        self._root = root.removesuffix("/storage/v1")
        self._bucket_path = f"storage/v1/b/{self._bucket}"

    def _fetch_token(self) -> Token:
        try:
            from cache_tiers.stores.gcs_identity import fetch_token
        except ImportError:
            raise Unsupported(f"signing in to the store {self.url} needs google-auth: install casfs[gcs]") from None
        return fetch_token(self.url)

    def _authorized(self, request: Request) -> Request:
        return request._replace(headers={**request.headers, **self._tokens.headers()}) if self._tokens else request

    def _object_path(self, key: str) -> str:
        return f"{self._bucket_path}/o/{quote(self._name(key), safe='')}"

    def _object_url(self, key: str) -> str:
        return f"{self._root}/{self._object_path(key)}"

    def _download_url(self, key: str) -> str:
        return f"{self._root}/download/{self._object_path(key)}?alt=media"

    def put(self, key: str, data: bytes) -> None:
        md5, boundary = md5_of(data), secrets.token_hex(16)
        # The server stores nothing unless the data has the MD5 that the first part gives.
        metadata = json.dumps({"name": self._name(key), "md5Hash": md5}).encode()
        part = f"--{boundary}\r\nContent-Type: application/%s\r\n\r\n".encode()
        body = b"".join(
            [part % b"json", metadata, b"\r\n", part % b"octet-stream", data, f"\r\n--{boundary}--".encode()]
        )
        url = f"{self._root}/upload/{self._bucket_path}/o?uploadType=multipart"
        request = Request("POST", url, {"Content-Type": f"multipart/related; boundary={boundary}"}, body)
        written = self._json(request, _Object, "write", key)
        if written.size != len(data) or written.md5_hash not in ("", md5):
            raise Unavailable(f"cannot write {self.describe(key)}: it was damaged on the way")

    def stat(self, key: str) -> ObjectInfo:
        found = self._json(Request("GET", self._object_url(key)), _Object, "read", key)
        return ObjectInfo(key, found.size, found.time_created.timestamp())

    def keeps_deleted_objects(self) -> bool:
        with contextlib.suppress(Error):
            request = Request("GET", f"{self._root}/{self._bucket_path}?fields=versioning")
            return self._json(request, _Bucket, "read", "the settings").versioning.get("enabled", False)
        return False

    def _page(self, prefix: str, token: str) -> tuple[list[ObjectInfo], str]:
        query = {"prefix": prefix, "pageToken": token, "fields": _LISTED_FIELDS}
        url = f"{self._root}/{self._bucket_path}/o?{urlencode({k: v for k, v in query.items() if v}, quote_via=quote)}"
        shown = prefix.removeprefix(self._prefix)
        page = self._json(Request("GET", url), _Page, "list", shown or "/")
        if page.prefixes:
            raise self._incomplete(shown, "folders in place of the objects in them")
        return [
            ObjectInfo(each.name, each.size, each.time_created.timestamp()) for each in page.items
        ], page.next_page_token

    def _json(self, request: Request, shape: type[T], action: str, key: str) -> T:
        answer = self._call(request, action, key)
        try:
            # Sizes come as strings.
            return msgspec.json.decode(answer.content, type=shape, strict=False)
        except msgspec.DecodeError as error:
            if ranges.is_html(answer.headers):
                raise ranges.web_page_failure(action, self.describe(key)) from None
            raise Unavailable(f"cannot {action} {self.describe(key)}: the answer is not valid ({error})") from None

    def _refusal(self, answer: Answer, action: str, key: str) -> Error:
        if answer.status == 404 and (action in ("write", "list") or b"specified bucket" in answer.content):
            return NoStore(f"the bucket {self._bucket} does not exist at {self._root}: create it, or check --store")
        if answer.status == 401 and self._tokens:
            self._tokens.forget()
        if answer.status == 400 and b"Provided MD5" in answer.content:
            return Unavailable(f"cannot write {self.describe(key)}: it was damaged on the way")
        reason = ""
        with contextlib.suppress(msgspec.DecodeError, LookupError, TypeError):
            reason = " ".join(str(msgspec.json.decode(answer.content)["error"]["message"]).split())[:300]
        pause = answer.headers.get("Retry-After", "")
        return ranges.status_failure(answer.status, reason and f"({reason})", action, self.describe(key), pause)
