"""The runtime `casfs` in containerd's configuration: runc, called through `casfs-runc`, which restores pods."""

import tomllib
from collections.abc import Mapping
from pathlib import PurePosixPath
from typing import Any

import tomlkit

from deploy.installer.containerd_config import RUNC
from deploy.installer.host import Host

TABLE = "/etc/casfs/runtime.toml"
"""The runtime's table, kept for when the node writes containerd's configuration anew. It stays until an uninstall."""
NODE_RUNTIME = "/etc/casfs/node-runtime"
"""Names the program that `casfs-runc` calls in runc's place, such as NVIDIA's wrapper, which adds the GPUs."""
_NO_WRAPPERS = ("", "runc", "crun", "youki", "casfs-runc")


def runtime_table(program: str, default: Mapping[str, Any]) -> dict[str, object]:
    """`default` is the table of the node's default runtime, whose control group driver kubelet expects."""
    options = {"BinaryName": program, "SystemdCgroup": bool(default.get("options", {}).get("SystemdCgroup"))}
    base = {"base_runtime_spec": spec} if (spec := default.get("base_runtime_spec")) else {}
    return {"runtime_type": RUNC, "pod_annotations": ["casfs/*"], **base, "options": options}


def keep_table(host: Host, prefix: str, default: Mapping[str, Any]) -> None:
    table = tomlkit.dumps(runtime_table(f"{prefix}/current/bin/casfs-runc", default)).encode()
    if host.read(TABLE) != table:
        host.write(TABLE, table)
    program = default.get("options", {}).get("BinaryName", "")
    # If the default runtime is plain runc, keep any file that the user has written.
    if PurePosixPath(program).name not in _NO_WRAPPERS and host.read(NODE_RUNTIME) != (line := f"{program}\n".encode()):
        host.write(NODE_RUNTIME, line)


def kept_table(host: Host) -> dict[str, Any] | None:
    return tomllib.loads(table.decode()) if (table := host.read(TABLE)) else None
