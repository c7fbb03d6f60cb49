"""Gives a container the devices that the node's CDI (Container Device Interface) specifications describe."""

import functools
import os
import stat
from pathlib import Path
from typing import Literal, NamedTuple

import msgspec

from cache_tiers.errors import Damaged, Error, NotFound, Unsupported
from casfs.containers.gpu_choice import choose_devices
from casfs.containers.spec import Spec

DIRECTORIES = "/etc/cdi:/var/run/cdi"
_GENERATE = "`nvidia-ctk cdi generate --output=/etc/cdi/nvidia.yaml`"


class _DeviceNode(msgspec.Struct, rename="camel"):
    path: str
    host_path: str = ""
    type: str = ""
    major: int = 0
    minor: int = 0
    file_mode: int | None = None
    permissions: str = "rwm"
    uid: int | None = None
    gid: int | None = None


class _Mount(msgspec.Struct, rename="camel"):
    host_path: str
    container_path: str
    type: str = "bind"
    options: list[str] = []


class _Hook(msgspec.Struct, rename="camel", omit_defaults=True):
    hook_name: Literal["prestart", "createRuntime", "createContainer", "startContainer", "poststart", "poststop"]
    path: str
    args: list[str] = []
    env: list[str] = []
    timeout: int | None = None


class _Edits(msgspec.Struct, rename="camel"):
    env: list[str] = []
    device_nodes: list[_DeviceNode] = []
    mounts: list[_Mount] = []
    hooks: list[_Hook] = []
    additional_gids: list[int] = []


class _Device(msgspec.Struct, rename="camel"):
    name: str | int
    container_edits: _Edits = msgspec.field(default_factory=_Edits)


class _Specification(msgspec.Struct, rename="camel"):
    kind: str
    devices: list[_Device]
    container_edits: _Edits = msgspec.field(default_factory=_Edits)


class Selection(NamedTuple):
    edits: list[_Edits]
    unread: list[str]
    """What is wrong with each file that was passed over."""

    @property
    def device_paths(self) -> list[str]:
        return [node.path for edits in self.edits for node in edits.device_nodes]


@functools.cache
def select_gpus(wanted: str) -> Selection:
    """`wanted` is the value of `--gpus`."""
    directories = os.environ.get("CASFS_CDI_DIRS") or DIRECTORIES
    devices: dict[str, tuple[_Edits, _Edits]] = {}
    unread = []
    # A later directory overrides an earlier one.
    for path in (path for directory in directories.split(":") for path in sorted(Path(directory).glob("*"))):
        try:
            if path.suffix in (".json", ".yaml"):
                found = _load(path)
                devices |= {f"{found.kind}={d.name}": (found.container_edits, d.container_edits) for d in found.devices}
        except Error as error:
            unread.append(str(error))
    try:
        if not devices:
            raise NotFound(f"--gpus needs a CDI specification in {directories}: make one with {_GENERATE}")
        names = choose_devices(wanted, list(devices))
    except NotFound as error:
        raise NotFound("; ".join([*unread, str(error)])) from None
    edits = [each for name in names for each in devices[name]]
    return Selection([each for place, each in enumerate(edits) if each not in edits[:place]], unread)


def add_gpus(spec: Spec, wanted: str) -> None:
    for edits in select_gpus(wanted).edits:
        _apply(edits, spec)
    spec["mounts"].sort(key=lambda mount: mount["destination"].count("/"))


def drop_unsavable_hooks(spec: Spec) -> None:
    """This hook of NVIDIA's mounts a file of its own over /proc/driver/nvidia/params, which criu cannot save.

    Without it the driver's libraries may make nodes for the other GPUs, which the device rules still keep closed.
    """
    for hooks in filter(None, (spec.get("hooks") or {}).values()):
        hooks[:] = [hook for hook in hooks if "disable-device-node-modification" not in hook.get("args", [])]


def _load(path: Path) -> _Specification:
    try:
        text = path.read_text(encoding="utf-8-sig")
        if path.suffix == ".json":
            return msgspec.json.decode(text, type=_Specification)
        return msgspec.yaml.decode(text, type=_Specification)
    except ImportError as error:
        raise Unsupported(f"reading {path} needs PyYAML: install casfs with its `cuda` extra") from error
    except (msgspec.DecodeError, UnicodeDecodeError, OSError) as error:
        reason = " ".join(str(error).split())
        raise Damaged(
            f"{path} is not a CDI specification in UTF-8 ({reason}): make it again with {_GENERATE}"
        ) from error


def _apply(edits: _Edits, spec: Spec) -> None:
    process = spec["process"]
    process["env"] = list({text.partition("=")[0]: text for text in [*process["env"], *edits.env]}.values())
    process["user"]["additionalGids"] = sorted({*process["user"]["additionalGids"], *edits.additional_gids})
    for node in edits.device_nodes:
        _add_device(node, spec)
    for mount in edits.mounts:
        spec["mounts"] = [other for other in spec["mounts"] if other["destination"] != mount.container_path]
        spec["mounts"].append(
            {
                "destination": mount.container_path,
                "source": mount.host_path,
                "type": mount.type,
                "options": mount.options,
            }
        )
    for hook in edits.hooks:
        fields = msgspec.to_builtins(hook)
        spec.setdefault("hooks", {}).setdefault(fields.pop("hookName"), []).append(fields)


def _add_device(node: _DeviceNode, spec: Spec) -> None:
    if not (node.type and node.major):
        source = node.host_path or node.path
        if not os.path.exists(source):
            raise NotFound(
                f"the CDI specification names {source}, which is not there: load the driver, or run {_GENERATE}"
            )
        status = os.stat(source)
        kind = "b" if stat.S_ISBLK(status.st_mode) else "c"
        node = msgspec.structs.replace(node, type=kind, major=os.major(status.st_rdev), minor=os.minor(status.st_rdev))
    user = spec["process"]["user"]
    numbers = {"type": node.type, "major": node.major, "minor": node.minor}
    devices = [device for device in spec["linux"].get("devices", []) if device["path"] != node.path]
    device = {
        "path": node.path,
        "fileMode": 0o666 if node.file_mode is None else node.file_mode & 0o777,
        "uid": user["uid"] if node.uid is None else node.uid,
        "gid": user["gid"] if node.gid is None else node.gid,
    }
    spec["linux"]["devices"] = [*devices, device | numbers]
    spec["linux"]["resources"]["devices"].append({"allow": True, "access": node.permissions or "rwm", **numbers})
