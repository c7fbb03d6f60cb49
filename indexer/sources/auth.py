"""Answers to a registry's 401: basic auth, or a bearer token from the service that the challenge names."""

import base64
import re
import threading
from urllib.request import parse_http_list, parse_keqv_list

import msgspec
import requests

from cache_tiers.errors import Denied
from indexer import limits
from indexer.sources.credentials import Credential, find_credential
from indexer.sources.manifests import parse, read_whole
from indexer.sources.options import SourceOptions
from indexer.sources.reference import Reference
from indexer.sources.transport import Transport, body_blocks, host_of


class _Grant(msgspec.Struct):
    token: str | None = None
    access_token: str | None = None


class Authorizer:
    def __init__(self, reference: Reference, transport: Transport, options: SourceOptions) -> None:
        self.header: str | None = None
        """The value of `Authorization` for the next request."""
        self._reference = reference
        self._transport = transport
        self._options = options
        self._lock = threading.Lock()
        self._credential: Credential | None = None

    def renew(self, challenge: str, refused: str | None) -> None:
        """Replace the header that was `refused`, unless another thread just has."""
        with self._lock:
            if self.header != refused:
                return
            # Looked up each time, because what a helper gives can expire too.
            self._credential = find_credential(self._reference, self._options)
            if bearer := re.search(r"(?i)\bbearer\s+(.*)", challenge):
                fields = parse_keqv_list([item for item in parse_http_list(bearer[1]) if re.match(r"\w+=.", item)])
                self.header = f"Bearer {self._token({key.lower(): value for key, value in fields.items()})}"
            elif (basic := self._basic()) and re.search(r"(?i)\bbasic\b", challenge):
                self.header = basic
            else:
                raise self.refusal()

    def refusal(self) -> Denied:
        host, repository = self._reference[:2]
        who = f"the login from {self._credential.origin}" if self._credential else "a pull without a login"
        return Denied(f"{host} refuses {who} for {repository}: check the name, or run `docker login {host}`")

    def _basic(self) -> str | None:
        login = self._credential and self._credential.login
        return f"Basic {base64.b64encode(b':'.join(login)).decode()}" if login else None

    def _token(self, challenge: dict[str, str]) -> str:
        credential = self._credential
        if credential and credential.registry_token:
            return credential.registry_token
        realm = challenge.get("realm", "")
        query = {"service": challenge.get("service"), "scope": f"repository:{self._reference.repository}:pull"}
        if credential and credential.identity_token:
            grant = {"grant_type": "refresh_token", "refresh_token": credential.identity_token, "client_id": "casfs"}
            request = requests.Request("POST", realm, data=query | grant)
        else:
            basic = self._basic()
            request = requests.Request("GET", realm, {"Authorization": basic} if basic else {}, params=query)
        what = f"the answer of the token service {host_of(realm)}"
        with self._transport.send(request) as response:
            if response.status_code != 200:
                raise self.refusal()
            answer = read_whole(body_blocks(response), limits.MANIFEST_BYTES, what)
        granted = parse(answer, _Grant, what, "check the registry's configuration")
        if token := granted.token or granted.access_token:
            return token
        raise self.refusal()
