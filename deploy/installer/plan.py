"""What an operator wants of a node, and the files on the host that say so."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated

import msgspec
import tomlkit

from cache_tiers.errors import Error
from deploy.installer.network import PROXY_KEYS, network_files

CONFIG = "/etc/casfs/config.toml"
AWS_CONFIG = "/etc/casfs/aws"
UNIT = "/etc/systemd/system/casfs.service"
DEFAULT_PREFIX = "/opt/casfs"
SOCKET = "/run/casfs/snapshotter.sock"

_AWS_KEYS = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")
_SHARED_CACHE_KEY = "CASFS_SHARED_CACHE"
SECRET_KEYS = (*_AWS_KEYS, _SHARED_CACHE_KEY, *PROXY_KEYS)

# These go into a unit file or an INI file, where white space and % have a meaning.
_HostPath = Annotated[str, msgspec.Meta(pattern=r"^(/[\w.+-]+)+\Z")]
_Word = Annotated[str, msgspec.Meta(pattern=r"^\S*\Z")]


class _Section(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    pass


class S3(_Section, frozen=True):
    region: _Word = ""
    endpoint: _Word = ""


class Proxy(_Section, frozen=True, rename="camel"):
    url: _Word = ""
    no_proxy: str = ""


class Metrics(_Section, frozen=True):
    expose: bool = False
    port: Annotated[int, msgspec.Meta(ge=1, le=65535)] = 9417


class ContainerdPlan(_Section, frozen=True):
    configure: bool = True
    config: _HostPath = "/etc/containerd/config.toml"
    root: _HostPath = "/var/lib/containerd"
    socket: Annotated[str, msgspec.Meta(pattern=r"^(/[\w.+-]+)*\Z")] = ""
    """By default, the one in containerd's configuration."""


class WarmImage(_Section, frozen=True):
    image: Annotated[str, msgspec.Meta(pattern=r"^\w\S*\Z")]
    all: bool = False


class Plan(_Section, frozen=True):
    store: Annotated[str, msgspec.Meta(min_length=1)]
    s3: S3 = S3()
    ca: str = ""
    """Certificates in PEM form, to be trusted beside the public ones."""
    proxy: Proxy = Proxy()
    daemon: dict[str, str | int | float | bool] = {}
    """Further keys of the daemon's TOML file."""
    metrics: Metrics = Metrics()
    containerd: ContainerdPlan = ContainerdPlan()
    warm: tuple[WarmImage, ...] = ()
    prefix: _HostPath = DEFAULT_PREFIX
    pod_restore: bool = msgspec.field(default=False, name="podRestore")

    @property
    def casfs(self) -> str:
        return f"{self.prefix}/current/bin/casfs"


def parse_plan(text: str) -> Plan:
    try:
        return msgspec.json.decode(text.removeprefix("\ufeff"), type=Plan)
    except msgspec.DecodeError as error:
        raise Error(f"the plan is not valid: {error}; docs/kubernetes.md lists its keys") from error


def daemon_settings(plan: Plan, secrets: Mapping[str, str], node_ip: str) -> dict[str, str | int | float | bool]:
    address = (node_ip or "0.0.0.0") if plan.metrics.expose else "127.0.0.1"
    return {
        "store": plan.store,
        "cache-dir": "/var/lib/casfs",
        "listen": f"[{address}]:{plan.metrics.port}" if ":" in address else f"{address}:{plan.metrics.port}",
        "snapshotter": SOCKET,
        # The kubelet measures image disk use at this path.
        "snapshotter-root": f"{plan.containerd.root}/io.containerd.snapshotter.v1.casfs",
        **{key.replace("_", "-"): value for key, value in plan.daemon.items()},
        **({"shared-cache": secrets[_SHARED_CACHE_KEY]} if _SHARED_CACHE_KEY in secrets else {}),
    }


def host_files(plan: Plan, secrets: Mapping[str, str], node_ip: str) -> dict[str, bytes | None]:
    """Credentials go in a file, which a reload reads again; a process's environment would need a restart."""
    settings = daemon_settings(plan, secrets, node_ip)
    aws = {"region": plan.s3.region, "endpoint_url": plan.s3.endpoint}
    aws |= {key.lower(): secrets.get(key, "") for key in _AWS_KEYS}
    profile = "".join(f"{key} = {value}\n" for key, value in aws.items() if value)
    unit = (Path(__file__).parent.parent / "systemd/casfs.service").read_text()
    return {
        CONFIG: f"# Written by casfs-host, which undoes changes made here.\n{tomlkit.dumps(settings)}".encode(),
        AWS_CONFIG: f"[default]\n{profile}".encode() if profile else None,
        UNIT: unit.replace(DEFAULT_PREFIX, plan.prefix).encode(),
        **network_files(plan.ca, plan.proxy.url, plan.proxy.no_proxy, secrets),
    }
