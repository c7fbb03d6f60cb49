"""A store in a container of Azure Blob Storage."""

import email.utils
from urllib.parse import quote, unquote, urlencode
from xml.etree import ElementTree

from cache_tiers.errors import Denied, Error, Unavailable
from cache_tiers.stores import ranges
from cache_tiers.stores.azure_account import Account, configured
from cache_tiers.stores.base import NoStore, ObjectInfo
from cache_tiers.stores.cloud import Answer, CloudStore, Request, md5_of

_CONTAINER = r"(\$root|\$web|[a-z0-9][a-z0-9-]{1,62})(@[a-z0-9]{3,24})?"
_USAGE = "an Azure store is az://CONTAINER[@ACCOUNT][/PREFIX], in lower case: keys and tokens go in AZURE_STORAGE_*"


class AzureStore(CloudStore):
    def __init__(self, url: str) -> None:
        super().__init__(url, _CONTAINER, _USAGE)
        self._container, _, account = self._bucket.partition("@")
        self._account = Account(account, self.url, configured())
        self._container_url = f"{self._account.endpoint}/{self._container}"
        self._versioned = False

    def _authorized(self, request: Request) -> Request:
        return self._account.authorized(request)

    def _object_url(self, key: str) -> str:
        return f"{self._container_url}/{quote(self._name(key))}"

    _download_url = _object_url

    def put(self, key: str, data: bytes) -> None:
        headers = {"x-ms-blob-type": "BlockBlob", "Content-MD5": md5_of(data), "Content-Length": str(len(data))}
        answer = self._call(Request("PUT", self._object_url(key), headers, data), "write", key)
        if answer.status != 201:
            raise ranges.web_page_failure("write", self.describe(key))
        self._versioned = "x-ms-version-id" in answer.headers

    def keeps_deleted_objects(self) -> bool:
        """Without rights to the account's settings, only the answer to a write shows whether versioning is on."""
        return self._versioned

    def stat(self, key: str) -> ObjectInfo:
        headers = self._call(Request("HEAD", self._object_url(key)), "read", key).headers
        info = _info(key, headers.get("Content-Length"), headers.get("Last-Modified"))
        if not info or "x-ms-blob-type" not in headers:
            raise ranges.web_page_failure("read", self.describe(key))
        return info

    def _page(self, prefix: str, token: str) -> tuple[list[ObjectInfo], str]:
        query = {"restype": "container", "comp": "list", "prefix": prefix, "marker": token}
        url = f"{self._container_url}?{urlencode({k: v for k, v in query.items() if v}, quote_via=quote)}"
        shown = prefix.removeprefix(self._prefix)
        try:
            page = ElementTree.fromstring(self._call(Request("GET", url), "list", shown or "/").content)
        except ElementTree.ParseError:
            raise self._incomplete(shown, "a page that is not valid XML") from None
        marker = page.find("NextMarker")
        if page.tag != "EnumerationResults" or marker is None or page.find("Blobs/BlobPrefix") is not None:
            raise self._incomplete(shown, "a page that is no flat listing of blobs, or does not say if it is the last")
        found = []
        for blob in page.iterfind("Blobs/Blob"):
            name = blob.findtext("Name", "")
            name = unquote(name) if blob.find("Name[@Encoded='true']") is not None else name
            info = _info(name, blob.findtext("Properties/Content-Length"), blob.findtext("Properties/Last-Modified"))
            if not info:
                raise self._incomplete(shown, "a blob without its name, size or time")
            # An account with a hierarchical namespace lists its folders too.
            if blob.findtext("Properties/ResourceType") != "directory":
                found.append(info)
        return found, marker.text or ""

    def _refusal(self, answer: Answer, action: str, key: str) -> Error:
        code = answer.headers.get("x-ms-error-code", "")
        if code == "ContainerNotFound":
            place = f"the container {self._container} does not exist in the account {self._account.name}"
            return NoStore(f"{place}: create it, or check --store")
        if answer.status == 401:
            self._account.forget_token()
        message = f"cannot {action} {self.describe(key)}: the server answered {answer.status} {code}"
        if code == "Md5Mismatch":
            return Unavailable(message)
        if code == "InvalidAuthenticationInfo":
            return Denied(f"{message}; check the credentials")
        if answer.status == 409 and code:
            return Error(message)  # The blob is archived or immutable, for example, so a retry would not help.
        pause = answer.headers.get("Retry-After", "")
        return ranges.status_failure(answer.status, code, action, self.describe(key), pause)


def _info(name: str, size: str | None, modified: str | None) -> ObjectInfo | None:
    if name and size and size.isdecimal() and (time := email.utils.parsedate_tz(modified)):
        return ObjectInfo(name, int(size), email.utils.mktime_tz(time))
    return None
