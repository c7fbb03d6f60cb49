"""The plan, which says how an operator wants a node set up, and the host's files that follow from it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated

import msgspec
import tomlkit

from cache_tiers.errors import Error
from deploy.installer.network import network_files
from deploy.installer.secrets import AWS_KEYS, CHECKPOINT_KEY, SHARED_CACHE

CONFIG = "/etc/casfs/config.toml"
AWS_CONFIG = "/etc/casfs/aws"
CHECKPOINT_KEY_FILE = "/etc/casfs/checkpoint.key"
UNIT = "/etc/systemd/system/casfs.service"
DEFAULT_PREFIX = "/opt/casfs"
SOCKET = "/run/casfs/snapshotter.sock"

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


class Csi(_Section, frozen=True, rename="camel"):
    enabled: bool = False
    only: bool = False
    """The daemon runs in a pod, and is no snapshotter."""
    kubelet_dir: _HostPath = "/var/lib/kubelet"
    grants: str = ""
    """The grants, in the form that `--csi-allow` takes."""


class WarmImage(_Section, frozen=True):
    image: Annotated[str, msgspec.Meta(pattern=r"^\w\S*\Z")]
    all: bool = False


class Plan(_Section, frozen=True):
    store: Annotated[str, msgspec.Meta(min_length=1)]
    s3: S3 = S3()
    ca: str = ""
    """Certificates in PEM form, to be trusted beside the public ones."""
    trust: str = ""
    """Public keys in PEM form. With none, signatures are not checked."""
    proxy: Proxy = Proxy()
    csi: Csi = Csi()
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
        plan = msgspec.json.decode(text.removeprefix("\ufeff"), type=Plan)
    except msgspec.DecodeError as error:
        raise Error(f"the plan is not valid: {error}; docs/kubernetes.md lists its keys") from error
    if "PRIVATE KEY" in plan.trust:
        raise Error("`trust` holds a secret key, which no node may have: give its public half, NAME.pub")
    return plan


def daemon_settings(plan: Plan, secrets: Mapping[str, str], node_ip: str) -> dict[str, str | int | float | bool]:
    address = (node_ip or "0.0.0.0") if plan.metrics.expose else "127.0.0.1"
    settings: dict[str, str | int | float | bool] = {
        "store": plan.store,
        "cache-dir": "/var/lib/casfs",
        "listen": f"[{address}]:{plan.metrics.port}" if ":" in address else f"{address}:{plan.metrics.port}",
    }
    if not plan.csi.only:
        settings["snapshotter"] = SOCKET
        # The kubelet measures image disk use at this path.
        settings["snapshotter-root"] = f"{plan.containerd.root}/io.containerd.snapshotter.v1.casfs"
    if plan.csi.enabled:
        settings |= {"csi": plan.csi.kubelet_dir, "csi-allow": plan.csi.grants}
    if plan.trust:
        settings["trust"] = plan.trust
    if CHECKPOINT_KEY in secrets:
        settings["checkpoint-key"] = CHECKPOINT_KEY_FILE
    settings |= {key.replace("_", "-"): value for key, value in plan.daemon.items()}
    if SHARED_CACHE in secrets:
        settings["shared-cache"] = secrets[SHARED_CACHE]
    return settings


def host_files(plan: Plan, secrets: Mapping[str, str], node_ip: str) -> dict[str, bytes | None]:
    """Credentials go in a file, which a reload reads again; a process's environment would need a restart."""
    settings = daemon_settings(plan, secrets, node_ip)
    aws = {"region": plan.s3.region, "endpoint_url": plan.s3.endpoint}
    aws |= {key.lower(): secrets.get(key, "") for key in AWS_KEYS}
    profile = "".join(f"{key} = {value}\n" for key, value in aws.items() if value)
    unit = (Path(__file__).parent.parent / "systemd/casfs.service").read_text()
    return {
        CONFIG: f"# Written by casfs-host, which undoes changes made here.\n{tomlkit.dumps(settings)}".encode(),
        AWS_CONFIG: f"[default]\n{profile}".encode() if profile else None,
        CHECKPOINT_KEY_FILE: secrets.get(CHECKPOINT_KEY, "").encode("latin-1") or None,
        UNIT: unit.replace(DEFAULT_PREFIX, plan.prefix).encode(),
        **network_files(plan.ca, plan.proxy.url, plan.proxy.no_proxy, secrets),
    }
