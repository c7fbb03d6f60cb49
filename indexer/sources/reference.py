"""Image references, read as Docker reads them: `[HOST[:PORT]/]PATH[:TAG][@DIGEST]`."""

import ipaddress
import re
from typing import NamedTuple

from cache_tiers.errors import Error

DOCKER_HUB = "docker.io"

_LABEL = r"[a-zA-Z0-9](?:[a-zA-Z0-9-]*[a-zA-Z0-9])?"
_HOST = re.compile(rf"(?:{_LABEL}(?:\.{_LABEL})*|\[[0-9a-fA-F:]+\])(?::[0-9]{{1,5}})?")
_COMPONENT = r"[a-z0-9]+(?:(?:[._]|__|-+)[a-z0-9]+)*"
_REST = re.compile(rf"({_COMPONENT}(?:/{_COMPONENT})*)(?::(\w[\w.-]{{0,127}}))?(?:@(sha256:[0-9a-f]{{64}}))?", re.ASCII)
_LONGEST = 512


class Reference(NamedTuple):
    host: str
    repository: str
    tag: str | None
    digest: str | None

    def familiar(self) -> str:
        """Return `NAME[:TAG]` as `docker images` shows it."""
        name = f"{self.host}/{self.repository}"
        if self.host == DOCKER_HUB:
            name = re.sub(r"^library/(?=[^/]+$)", "", self.repository)
        # An image pinned by digest alone must not take the place of `latest`.
        tag = self.tag or (self.digest and self.digest.replace(":", "-")[:19])
        return f"{name}:{tag}" if tag else name


def is_loopback(host: str) -> bool:
    name = re.sub(r":\d+$", "", host).strip("[]")
    try:
        return ipaddress.ip_address(name).is_loopback
    except ValueError:
        return name == "localhost"


def canonical_host(host: str) -> str:
    host = host.lower()
    return DOCKER_HUB if host in ("index.docker.io", "registry-1.docker.io") else host


def match_reference(text: str) -> Reference | None:
    host, slash, rest = text.partition("/")
    if not slash or not (host == "localhost" or re.search(r"[.:A-Z]", host)):
        host, rest = DOCKER_HUB, text
    if len(text) > _LONGEST or not _HOST.fullmatch(host) or not (match := _REST.fullmatch(rest)):
        return None
    host = canonical_host(host)
    repository = f"library/{match[1]}" if host == DOCKER_HUB and "/" not in match[1] else match[1]
    return Reference(host, repository, match[2], match[3])


def parse_reference(text: str) -> Reference:
    if reference := match_reference(text):
        return reference
    # The message leaves the text out, as it may hold a password.
    if re.search(r"@(?!sha\d+:)", text) and ":" in text.rpartition("@")[0]:
        raise Error("an image reference takes only sha256:DIGEST after @, and no password: use `docker login`")
    raise Error(
        f"{text[:_LONGEST]!r} is not an image source: expected [HOST/]NAME[:TAG][@sha256:DIGEST] with NAME in lower "
        "case, oci:DIR[:TAG], oci-archive:FILE, docker-archive:FILE or path:DIR"
    )


def repository_of(text: str) -> str | None:
    """Return a reference's `HOST/PATH` in full, or None if the text is no reference."""
    reference = match_reference(text)
    return f"{reference.host}/{reference.repository}" if reference else None


def parse_repository(text: str) -> str:
    """A tag is passed over, as CI often has the image's whole name at hand."""
    if repository := repository_of(text.strip().removeprefix("docker://")):
        return repository
    # The message leaves the text out, as it may hold a password.
    raise Error("a repository is [HOST[:PORT]/]PATH in lower case, such as ghcr.io/team/app, and is not a URL")


def same_name(one: str, other: str) -> bool:
    """Tell whether two names are one, as `ubuntu` and `docker.io/library/ubuntu:latest` are."""
    first, second = match_reference(one), match_reference(other)
    if first is None or second is None:
        return one == other
    return first[:2] == second[:2] and (first.tag or "latest") == (second.tag or "latest")


def familiar_name(name: str) -> str:
    reference = match_reference(name)
    return reference.familiar() if reference else name
