"""Answers to a registry's 401: basic auth, or a bearer token from the service that the challenge names."""

import base64
import contextlib
import re
import threading
from typing import NamedTuple

import msgspec
import requests

from cache_tiers.errors import Denied
from indexer.format import limits
from indexer.sources.base import SourceOptions
from indexer.sources.credentials import Credential, find_credential
from indexer.sources.download import read_document
from indexer.sources.manifests import parse
from indexer.sources.reference import Reference
from indexer.sources.transport import Transport, host_of

# Registries leave out the quotes even around URLs, so a bare value runs to the next comma or space.
_WORD = re.compile(r'([^\s,="]+)(?:\s*=\s*(?:"((?:[^"\\]|\\.)*)"|([^\s,]*))|(\s+(?=[^\s,]))?)')


class Challenge(NamedTuple):
    """The scheme and the parameters' names are in lower case."""

    scheme: str
    parameters: dict[str, str]


def parse_challenges(header: str) -> list[Challenge]:
    """Read `WWW-Authenticate`. Several headers arrive joined by commas, as several challenges in one do."""
    challenges = []
    parameters: dict[str, str] = {}
    for word in _WORD.finditer(header):
        name, quoted, bare, more_follows = word.groups()
        if quoted is not None:
            parameters[name.lower()] = re.sub(r"\\(.)", r"\1", quoted)
        elif bare is not None:
            parameters[name.lower()] = bare
        elif more_follows:
            parameters = {}
            challenges.append(Challenge(name.lower(), parameters))
        # This may be only the end of `scope=repository:a:pull,push`, and not a scheme that owns later parameters.
        else:
            challenges.append(Challenge(name.lower(), {}))
    return challenges


class _Grant(msgspec.Struct):
    token: str | None = None
    access_token: str | None = None


class Authorizer:
    """Speaks to one host, and knows only the login for that host."""

    def __init__(self, reference: Reference, transport: Transport, options: SourceOptions) -> None:
        self.header: str | None = None
        """The value of `Authorization` for the next request."""
        self._reference = reference
        self._transport = transport
        self._options = options
        self._lock = threading.Lock()
        self._credential: Credential | None = None
        self._answered = ""

    def renew(self, challenges: str, refused: str | None) -> str:
        """Return a header in place of the one that was `refused`. Threads that meet the same challenges share one."""
        with self._lock:
            if not self.header or self.header == refused or challenges != self._answered:
                # Looked up each time, because what a helper gives can expire too.
                self._credential = find_credential(self._reference, self._options)
                self.header, self._answered = self._answer(parse_challenges(challenges)), challenges
            return self.header

    def _answer(self, challenges: list[Challenge]) -> str:
        for scheme, parameters in challenges:
            if scheme == "bearer":
                with contextlib.suppress(Denied):
                    return f"Bearer {self._token(parameters)}"
        if (basic := self._basic()) and any(scheme == "basic" for scheme, _ in challenges):
            return basic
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
        if not (realm := challenge.get("realm")):
            raise self.refusal()
        query = {"service": challenge.get("service")}
        # A mirror or a proxy may know the repository by another name. As containerd does, ask for both.
        own = [f"repository:{self._reference.repository}:pull"] if self._reference.repository else []
        scopes = list(dict.fromkeys([*challenge.get("scope", "").split(), *own]))
        if credential and credential.identity_token:
            grant = {"grant_type": "refresh_token", "refresh_token": credential.identity_token, "client_id": "casfs"}
            request = requests.Request("POST", realm, data=query | grant | {"scope": " ".join(scopes) or None})
        else:
            basic = self._basic()
            headers = {"Authorization": basic} if basic else {}
            request = requests.Request("GET", realm, headers, params={**query, "scope": scopes})
        what = f"the answer of the token service {host_of(realm)}"
        with self._transport.send(request) as response:
            if response.status_code != 200:
                raise self.refusal()
            answer = read_document(response, limits.MANIFEST_BYTES, what)
        granted = parse(answer, _Grant, what, "check the registry's configuration")
        if token := granted.token or granted.access_token:
            return token
        raise self.refusal()
