"""A container that containerd is about to create: runc's arguments, its specification, and the pod's annotations."""

import json
import os
import posixpath
import re
from pathlib import Path
from typing import Any, NamedTuple

from cache_tiers.errors import Error

_CRI = "io.kubernetes.cri."
_OPTION_KEYS = ("casfs/restore", "casfs/ready-file", "casfs/ready-port", "casfs/ignore-env", "casfs/container")
_SHARED_RANDOM_STATE = "casfs/shared-random-state"
_READY_PATH = "casfs/ready-path"
IMAGE_VOLUMES = "/image-volumes/"
"""containerd mounts an image volume on this, the sandbox's ID, and the digest of the image's manifest."""


class PodOptions(NamedTuple):
    """The pod's `casfs/` annotations."""

    never: bool
    ready_file: str | None
    ready_port: int | None
    ready_path: str
    """What to ask for on that port by HTTP. If it is empty, listening is enough."""
    ignored: list[str]
    instead: str
    """The container that is to be saved, if that is another."""
    shared_random_state: bool

    @property
    def passed_over(self) -> str:
        """A clause for the log. runc sees one container, so only the user can tell that a name is misspelt."""
        return f"; it will not be saved, as casfs/container names {self.instead[:63]!r}" if self.instead else ""

    @property
    def to_save(self) -> bool:
        return bool(self.ready_file or self.ready_port)


class Bundle:
    def __init__(self, arguments: list[str]) -> None:
        """`arguments` are those of `runc create`, as the shim writes them."""

        def option(name: str) -> str:
            return arguments[arguments.index(name) + 1]

        self.arguments = arguments
        self.id = arguments[-1]
        self.path = Path(option("--bundle"))
        self.pid_file = Path(option("--pid-file"))
        self.state = Path(option("--root"))
        self.flags = [f"--root={self.state}", *["--systemd-cgroup"] * ("--systemd-cgroup" in arguments)]
        self.spec: dict[str, Any] = json.loads((self.path / "config.json").read_bytes())
        self.root = self.path / self.spec["root"]["path"]
        self._annotations: dict[str, str] = self.spec["annotations"]
        self.namespace, self.pod, self.pod_uid, self.sandbox, self.name, self.image = (
            self._annotations.get(_CRI + key, "")
            for key in "sandbox-namespace sandbox-name sandbox-uid sandbox-id container-name image-name".split()  # noqa: SIM905
        )
        self.title = f"{self.namespace}/{self.pod}/{self.name}"

    @property
    def env(self) -> dict[str, str]:
        return dict(entry.partition("=")[::2] for entry in self.spec["process"].get("env", []))

    @property
    def binds(self) -> list[dict[str, Any]]:
        return [mount for mount in self.spec["mounts"] if mount.get("type") == "bind"]

    @property
    def device_binds(self) -> list[dict[str, Any]]:
        """What a CDI device brings, such as its libraries. Only their options show that these are binds."""
        others = (mount for mount in self.spec["mounts"] if mount.get("type") != "bind")
        return [mount for mount in others if {"bind", "rbind"}.intersection(mount.get("options") or [])]

    @property
    def namespaces(self) -> dict[str, str]:
        """The path of each that the container joins, and an empty one for each that is its own."""
        return {each["type"]: each.get("path", "") for each in self.spec["linux"]["namespaces"]}

    def trees(self) -> dict[str, Path]:
        """Where the image and the image volumes are mounted on the node, by their paths in the container."""
        volumes = {mount["destination"]: mount["source"] for mount in self.binds if IMAGE_VOLUMES in mount["source"]}
        return {"/": self.root} | {target: Path(source) for target, source in volumes.items()}

    def csi_mounts(self) -> dict[str, str]:
        """Where the kubelet keeps the CSI volume behind each bind, if it is one. A subPath binds a part of that."""
        pattern = rf"(.*/{re.escape(self.pod_uid)})/(?:volumes/kubernetes\.io~csi|volume-subpaths)/([^/]+)/"
        found = {mount["destination"]: re.match(pattern, mount["source"]) for mount in self.binds}
        return {
            target: f"{os.path.realpath(match[1])}/volumes/kubernetes.io~csi/{match[2]}/mount"
            for target, match in found.items()
            if match
        }

    def pod_options(self) -> PodOptions:
        for key in self._annotations:
            if key.startswith("casfs/") and key not in (known := (*_OPTION_KEYS, _READY_PATH, _SHARED_RANDOM_STATE)):
                raise Error(f"casfs has no annotation {key}: write one of {', '.join(known)}")
        restore, file, port, ignored, container = (self._annotations.get(key, "").strip() for key in _OPTION_KEYS)
        if restore not in ("", "auto", "never"):
            raise Error(f"the annotation casfs/restore is {restore[:40]!r}: write auto or never")
        if (shared := self._annotations.get(_SHARED_RANDOM_STATE, "false").strip()) not in ("true", "false"):
            raise Error(f"the annotation {_SHARED_RANDOM_STATE} is {shared[:40]!r}: write true or false")
        if file and port:
            raise Error("the pod has both casfs/ready-file and casfs/ready-port: leave one out")
        if file and not file.startswith("/"):
            raise Error(f"the annotation casfs/ready-file is {file[:80]!r}: write an absolute path")
        if port and not (len(port) < 6 and port.isdecimal() and 0 < int(port) < 65536):
            raise Error(f"the annotation casfs/ready-port is {port[:40]!r}: write a port's number")
        asked = self._annotations.get(_READY_PATH, "").strip()
        if asked and not (port and re.fullmatch(r"/[!-~]*", asked)):
            raise Error(f"the annotation {_READY_PATH} needs casfs/ready-port, and a URL's path such as /health")
        instead = container if (file or port) and container != self.name else ""
        if instead:
            file = port = ""
        path = posixpath.normpath("/" + file.lstrip("/")) if file else None
        return PodOptions(
            restore == "never",
            path,
            int(port) if port else None,
            asked,
            ignored.replace(",", " ").split(),
            instead,
            shared == "true",
        )

    def shows(self, path: str) -> bool:
        """Whether the node can see this path of the container, which it cannot in mounts such as /dev and /proc."""
        above = [mount for mount in self.spec["mounts"] if Path(path).is_relative_to(mount["destination"])]
        return not above or max(above, key=lambda mount: len(mount["destination"])).get("type") == "bind"
