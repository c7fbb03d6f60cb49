"""What a pod says of its images, and of the secrets that they were pulled with."""

import base64
import contextlib
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import msgspec

from indexer.sources.reference import DOCKER_HUB, Reference, match_reference

# A pod may give any text as a secret's name, and it becomes part of a URL.
_SECRET_NAME = re.compile(r"[a-z0-9][a-z0-9.-]*")


class Wanted(NamedTuple):
    source: str
    """A registry reference."""
    name: str
    """The image's name in the store."""
    namespace: str
    secrets: tuple[str, ...]


class _Logins(msgspec.Struct):
    """Only this much of a secret is passed on: its other keys could name programs to run."""

    auths: dict[str, dict[str, Any]] = {}


def images_of(pod: Mapping[str, Any]) -> Iterator[Wanted]:
    """Yield the images that the pod's node has pulled, by the digest that it found for them."""
    spec, status = pod["spec"], pod.get("status", {})
    states = [*status.get("initContainerStatuses", []), *status.get("containerStatuses", [])]
    digests = {each["name"]: each["imageID"].rpartition("@")[2] for each in states if "@" in each.get("imageID", "")}
    containers = [*spec.get("initContainers", []), *spec["containers"]]
    pulled = [(each.get("image", ""), digests[each["name"]]) for each in containers if each["name"] in digests]
    # The status has no digest for an image volume, so that is indexed as the pod names it.
    pulled += [
        (each["image"].get("reference", ""), None) for each in spec.get("volumes", []) if digests and "image" in each
    ]
    names = (each.get("name", "") for each in spec.get("imagePullSecrets", []))
    secrets = tuple(filter(_SECRET_NAME.fullmatch, names))
    for text, digest in pulled:
        if not (named := match_reference(text)):
            continue
        digest = digest or named.digest
        source = f"{named.host}/{named.repository}" + (f"@{digest}" if digest else f":{named.tag or 'latest'}")
        if reference := match_reference(source):
            yield Wanted(source, _store_name(reference), pod["metadata"]["namespace"], secrets)


def _store_name(reference: Reference) -> str:
    """Any pod of the namespace `acme` may mount `acme/app` as a volume, so no name may begin with a namespace's."""
    name = reference.familiar()
    first, slash, _ = name.partition("/")
    if not slash or "." in first or ":" in first:
        return name
    return f"{DOCKER_HUB}/{name}" if reference.host == DOCKER_HUB else name.replace("/", ":443/", 1)


def auth_file(secrets: Iterable[Mapping[str, str]]) -> str:
    """Join the `data` of pull secrets. For a registry that several name, the first counts."""
    auths: dict[str, dict[str, Any]] = {}
    for data in secrets:
        with contextlib.suppress(KeyError, ValueError, msgspec.DecodeError):  # The kubelet passes over these too.
            if ".dockercfg" in data:
                text = b'{"auths":%s}' % base64.b64decode(data[".dockercfg"])
            else:
                text = base64.b64decode(data[".dockerconfigjson"])
            auths = msgspec.json.decode(text, type=_Logins).auths | auths
    return msgspec.json.encode(_Logins(auths)).decode()
