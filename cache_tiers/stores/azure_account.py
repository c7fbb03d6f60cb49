"""An Azure storage account: its address, and the key, signature or identity that opens it.

The variables are those of Azure's command line, and the other spellings that are common in Python libraries.
"""

import base64
import email.utils
import hmac
from urllib.parse import parse_qsl, urlsplit

from cache_tiers.errors import Error, Unsupported
from cache_tiers.stores.cloud import Request, check_endpoint, setting
from cache_tiers.stores.tokens import Token, Tokens

_API_VERSION = "2021-12-02"
_CONNECTION = "AZURE_STORAGE_CONNECTION_STRING"
_SIGNED_HEADERS = (
    "Content-Encoding Content-Language Content-Length Content-MD5 Content-Type Date If-Modified-Since If-Match "
    "If-None-Match If-Unmodified-Since Range"
)


class Account:
    def __init__(self, name: str, store_url: str, settings: dict[str, str]) -> None:
        """`name` is the account that the store's URL names, if it names one. `settings` are from `configured`."""
        if name and settings.get("accountname", name) != name:
            settings = {}  # The settings belong to another account, as when an image is copied between two accounts.
        self.name = name or settings.get("accountname", "")
        endpoint = settings.get("blobendpoint")
        if not self.name and (not endpoint or "accountkey" in settings):
            raise Error(
                f"the store {store_url} has no account: set AZURE_STORAGE_ACCOUNT, or use az://CONTAINER@ACCOUNT"
            )
        self._signature = settings.get("sharedaccesssignature", "").removeprefix("?")
        try:
            self._key = base64.b64decode(settings.get("accountkey", ""), validate=True)
        except ValueError:
            raise Error("the Azure storage account's key is not in base64: copy it again from the portal") from None
        endpoint = endpoint or f"https://{self.name}.blob.{settings.get('endpointsuffix', 'core.windows.net')}"
        self.endpoint = check_endpoint(endpoint, "the AZURE_STORAGE_* variables", carries_token=not self._key)
        self.name = self.name or urlsplit(endpoint).netloc
        self._store_url = store_url
        self._tokens = Tokens(self._fetch_token)

    def authorized(self, request: Request) -> Request:
        headers = {**request.headers, "x-ms-version": _API_VERSION, "x-ms-date": email.utils.formatdate(usegmt=True)}
        request = request._replace(headers=headers)
        if self._key:
            headers["Authorization"] = f"SharedKey {self.name}:{self._sign(request)}"
        elif self._signature:
            return request._replace(url=request.url + "?&"["?" in request.url] + self._signature)
        else:
            headers |= self._tokens.headers()
        return request

    def forget_token(self) -> None:
        self._tokens.forget()

    def _sign(self, request: Request) -> str:
        """Follow "Authorize with Shared Key" in the reference of Azure Storage's REST API."""
        url, headers = urlsplit(request.url), dict(request.headers)
        if headers.get("Content-Length") == "0":
            del headers["Content-Length"]
        lines = [request.method, *(headers.get(name, "") for name in _SIGNED_HEADERS.split())]
        lines += [f"{name}:{value}" for name, value in sorted(headers.items()) if name.startswith("x-ms-")]
        lines += [f"/{self.name}{url.path}", *(f"{name}:{value}" for name, value in sorted(parse_qsl(url.query)))]
        return base64.b64encode(hmac.digest(self._key, "\n".join(lines).encode(), "sha256")).decode()

    def _fetch_token(self) -> Token:
        try:
            from cache_tiers.stores.azure_identity import fetch_token
        except ImportError:
            advice = "install casfs[azure], or set AZURE_STORAGE_KEY or AZURE_STORAGE_SAS_TOKEN"
            raise Unsupported(f"signing in to the store {self._store_url} needs azure-identity: {advice}") from None
        return fetch_token(self._store_url)


def configured() -> dict[str, str]:
    """Return the settings in the environment, by their names in a connection string, in lower case."""
    return _connection_string() or _variables()


def _connection_string() -> dict[str, str]:
    parts = [part.partition("=") for part in setting(_CONNECTION).split(";") if part.strip()]
    settings = {name.strip().lower(): value.strip() for name, _, value in parts if value.strip()}
    if parts and not {"accountname", "blobendpoint"} & settings.keys():
        raise Error(f"{_CONNECTION} has neither AccountName nor BlobEndpoint: copy it again from the portal")
    return settings


def _variables() -> dict[str, str]:
    settings = {
        "accountname": setting("AZURE_STORAGE_ACCOUNT", "AZURE_STORAGE_ACCOUNT_NAME"),
        "accountkey": setting("AZURE_STORAGE_KEY", "AZURE_STORAGE_ACCOUNT_KEY"),
        "sharedaccesssignature": setting("AZURE_STORAGE_SAS_TOKEN"),
        "blobendpoint": setting("AZURE_STORAGE_SERVICE_ENDPOINT", "AZURE_STORAGE_ENDPOINT"),
    }
    return {name: value for name, value in settings.items() if value}
