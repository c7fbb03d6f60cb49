"""Registry credentials, from where `docker login` and `podman login` keep them. No message repeats any of it."""

import base64
import os
import re
import subprocess
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from cache_tiers import go_json
from cache_tiers.errors import Denied, Error
from indexer.sources.base import SourceOptions
from indexer.sources.manifests import parse
from indexer.sources.reference import DOCKER_HUB, Reference, canonical_host

_HUB_KEY = "https://index.docker.io/v1/"
_HELPER_SECONDS = 60


@dataclass(frozen=True)
class Credential:
    origin: str
    """Where it was found, for messages."""
    login: tuple[bytes, bytes] | None = field(default=None, repr=False)
    identity_token: str = field(default="", repr=False)
    """Exchanged for a bearer token, in place of a password."""
    registry_token: str = field(default="", repr=False)
    """Sent as the bearer token."""


class _Login(msgspec.Struct):
    auth: str = ""
    username: str = ""
    password: str = ""
    identitytoken: str = ""
    registrytoken: str = ""


class _AuthFile(msgspec.Struct, rename="camel"):
    auths: dict[str, _Login] | None = None
    creds_store: str | None = None
    cred_helpers: dict[str, str] | None = None


class _HelperAnswer(msgspec.Struct, rename="pascal"):
    username: str = ""
    secret: str = ""


def find_credential(reference: Reference, options: SourceOptions) -> Credential | None:
    for origin, data in _auth_files(options):
        file = parse(data.strip() or b"{}", _AuthFile, origin, "it must be JSON in UTF-8, as `docker login` writes it")
        helpers = file.cred_helpers or {}
        key = _best_key(helpers, reference.host, "")
        helper = file.creds_store if key is None else helpers[key]
        if found := (helper and _ask_helper(helper, reference.host, options)) or _listed(file, reference, origin):
            return found
    return None


def _auth_files(options: SourceOptions) -> Iterator[tuple[str, bytes]]:
    variable = os.environ.get
    if options.auth_file:
        paths = [os.fspath(options.auth_file)]
    else:
        if inline := variable("DOCKER_AUTH_CONFIG"):
            yield "DOCKER_AUTH_CONFIG", os.fsencode(inline)
        runtime = variable("XDG_RUNTIME_DIR")
        paths = [
            variable("REGISTRY_AUTH_FILE", ""),
            f"{runtime}/containers/auth.json" if runtime else f"/run/containers/{os.getuid()}/auth.json",
            f"{variable('XDG_CONFIG_HOME') or '~/.config'}/containers/auth.json",
            f"{variable('DOCKER_CONFIG') or '~/.docker'}/config.json",
        ]
        paths = [path for path in map(os.path.expanduser, paths) if os.path.isfile(path)]
    for path in paths:
        try:
            data = Path(path).read_bytes()
        except OSError as error:
            problem = f"cannot read the auth file {path}: {error.strerror}: check the path and its mode"
            if options.auth_file:
                raise Error(problem) from error
            # `sudo docker login` leaves such a file, and a public image needs none.
            options.warn(problem)
        else:
            yield path, data


def _best_key(keys: Iterable[str], host: str, repository: str) -> str | None:
    ranks = {key: rank for key in keys if (rank := _exactness(key, host, repository))}
    return max(ranks, key=ranks.__getitem__, default=None)


def _exactness(key: str, host: str, repository: str) -> tuple[int, ...] | None:
    """Rank a key: the longest namespace, then the host as a login writes it today, then older and looser spellings.

    Podman's keys may be a host and a namespace. Docker's may be URLs, which serve the whole host whatever their path.
    """
    scheme, _, rest = key.rpartition("://")
    spelled, _, path = rest.rstrip("/").partition("/")
    inside = f"{repository}/".startswith(f"{path}/") if path else True
    api = path in ("v1", "v2")
    if canonical_host(spelled) != host or not (scheme or inside or api):
        return None
    length = len(path) if inside else 0 if api else -1
    namespace = 0 if scheme else length
    exact = key == (f"{host}/{path}" if namespace else host)
    return namespace, exact, key == _HUB_KEY, not scheme, length, scheme == "https"


def _listed(file: _AuthFile, reference: Reference, origin: str) -> Credential | None:
    logins = {key: login for key, login in (file.auths or {}).items() if login != _Login()}
    if (key := _best_key(logins, reference.host, reference.repository)) is None:
        return None
    login = logins[key]
    username, password = login.username.encode(), login.password.encode()
    if login.auth:
        try:
            username, password = base64.b64decode(login.auth + "==").rstrip(b"\r\n").split(b":", 1)
        except ValueError:
            problem = f"the login for {reference.host} in {origin} is not base64 of USER:PASSWORD"
            raise Error(f"{problem}: log in again") from None
    return Credential(origin, (username, password) if username else None, login.identitytoken, login.registrytoken)


def _ask_helper(name: str, host: str, options: SourceOptions) -> Credential | None:
    """A helper that fails is only warned of, as a public image needs none."""
    program = f"docker-credential-{name}"
    if not re.fullmatch(r"[\w.-]+", name):
        raise Denied(f"{program!r} is not the name of a credential helper: correct the auth file")
    server = _HUB_KEY if host == DOCKER_HUB else host
    try:
        done = subprocess.run([program, "get"], input=server.encode(), capture_output=True, timeout=_HELPER_SECONDS)
        if done.returncode and b"credentials not found" in done.stdout.lower():
            return None
        done.check_returncode()
        answer = go_json.decode(done.stdout, _HelperAnswer)
    except OSError as error:
        options.warn(f"cannot run the credential helper {program}: {error.strerror}: install it, or put it on PATH")
        return None
    except (subprocess.SubprocessError, ValueError):
        options.warn(f"the credential helper gave no login: see why with `echo {server} | {program} get`")
        return None
    if answer.username == "<token>":
        return Credential(program, identity_token=answer.secret)
    return Credential(program, (answer.username.encode(), answer.secret.encode())) if answer.secret else None
