"""A container's mounts, told apart by what they hold, since their paths on the node differ for every pod."""

import base64
import contextlib
import json
import os
import re
from pathlib import Path
from typing import Literal, NamedTuple

from casfs import syscalls
from casfs.checkpoints.cards import Card
from casfs.containers.request import Volume
from casfs.pods.bundle import IMAGE_VOLUMES, Bundle
from indexer.format.checkpoints import image_source

Kind = Literal["generated", "image", "scratch", "filled", "data"]
"""generated: made for this pod, as /etc/hosts is. scratch: the pod's own folder, empty so far, which is saved with the
container. filled: such a folder that another container has written to. data: any other, such as a Secret or a disk."""

_GENERATED = ("/etc/hosts", "/etc/hostname", "/etc/resolv.conf")
_PLUGIN = re.compile(r"/volumes/kubernetes\.io~([^/]+)/([^/]+)")
_FROM_API = ("secret", "configmap", "projected", "downward-api")
_TOKEN = re.compile(rb"eyJ[\w-]+\.(eyJ[\w-]+)\.[\w-]+")


class PodVolume(NamedTuple):
    volume: Volume
    kind: Kind
    identity: str
    """The same in every pod that has this volume."""


class Token(NamedTuple):
    """A service account's token, which is valid only while its own pod exists."""

    path: str
    text: bytes
    account: str


def pod_volumes(bundle: Bundle, digests: dict[str, str], cards: list[Card]) -> list[PodVolume]:
    """`digests` are those of the lazy image volumes and casfs's CSI volumes, by their paths in the container."""
    # NVIDIA's libraries are matched by the driver's version, so they may lie elsewhere on another node.
    binds = bundle.binds if cards else bundle.binds + bundle.device_binds
    volumes = [Volume(each["source"], each["destination"], "ro" in each["options"]) for each in binds]
    return [PodVolume(volume, *_classify(volume, bundle, digests)) for volume in volumes]


def _classify(volume: Volume, bundle: Bundle, digests: dict[str, str]) -> tuple[Kind, str]:
    source, target, _ = volume
    if target in digests:
        part = _sub_path(source, bundle.csi_mounts()[target]) if "/volume-subpaths/" in source else ""
        return "image", f"subPath@{digests[target]}/{part}" if part else image_source(digests[target])
    if (images := f"{IMAGE_VOLUMES}{bundle.sandbox}/") in source:
        return "image", f"oci@{source.partition(images)[2]}"
    _, in_pod, rest = source.partition(f"/pods/{bundle.pod_uid}")
    if not (in_pod or f"/{bundle.sandbox}/" in source or f"/{bundle.id}/" in source):
        return "data", source
    if target in _GENERATED or rest.startswith("/containers/"):  # The second is the termination log.
        return "generated", "pod"
    if rest.startswith("/volume-subpaths/"):
        return "data", f"subPath/{rest.split('/')[2]}"
    if (found := _PLUGIN.match(rest)) and found[1] != "empty-dir":
        return "data", found[1] if found[1] in _FROM_API else f"{found[1]}/{found[2]}"
    return ("filled", "emptyDir with files") if os.listdir(source) else ("scratch", "emptyDir")


def _sub_path(source: str, whole: str) -> str:
    """Return which part of the mount at `whole` is bound at `source`. The kubelet has followed any links."""
    points = syscalls.mount_points()
    part, root = (points[os.path.realpath(path)].shows.split(" ")[1] for path in (source, whole))
    return part.removeprefix(root).strip("/")


def of_kind(volumes: list[PodVolume], *kinds: Kind) -> list[Volume]:
    return [each.volume for each in volumes if each.kind in kinds]


def tokens(volumes: list[PodVolume]) -> list[Token]:
    found = []
    for source, target, _ in (each.volume for each in volumes if each.identity == "projected"):
        for path in sorted((folder := Path(source, "..data").resolve()).rglob("*")):
            if path.is_file() and (token := _TOKEN.fullmatch(path.read_bytes())):
                with contextlib.suppress(ValueError, KeyError):
                    claims = json.loads(base64.urlsafe_b64decode(token[1] + b"=="))
                    if "pod" in claims["kubernetes.io"]:
                        account = f"{claims['iss']} {claims['sub']}"
                        found.append(Token(f"{target}/{path.relative_to(folder)}", token[0], account))
    return found
