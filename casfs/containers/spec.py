"""The OCI runtime specification of a container. Masked paths and device rules are Docker's defaults."""

import os
from collections.abc import Sequence
from typing import Any

from cache_tiers.errors import Unsupported
from casfs.containers.confinement import Confinement
from casfs.containers.process import Identity, Process
from casfs.containers.request import Volume
from casfs.containers.runtimes import Runtime
from casfs.containers.seccomp import default_filter

Spec = dict[str, Any]

_MASKED = (
    "/proc/acpi /proc/asound /proc/interrupts /proc/kcore /proc/keys /proc/latency_stats /proc/sched_debug /proc/scsi"
    " /proc/timer_list /proc/timer_stats /sys/devices/virtual/powercap /sys/firmware"
)
_READ_ONLY = "/proc/bus /proc/fs /proc/irq /proc/sys /proc/sysrq-trigger"
_SYSTEM_MOUNTS = [
    ("/proc", "proc", "nosuid,noexec,nodev"),
    ("/dev", "tmpfs", "nosuid,strictatime,mode=755,size=65536k"),
    ("/dev/pts", "devpts", "nosuid,noexec,newinstance,ptmxmode=0666,mode=0620,gid=5"),
    # No 64 MB limit as in Docker: PyTorch's data loaders pass their batches through here.
    ("/dev/shm", "tmpfs", "nosuid,noexec,nodev,mode=1777"),
    ("/dev/mqueue", "mqueue", "nosuid,noexec,nodev"),
    ("/sys", "sysfs", "nosuid,noexec,nodev,ro"),
]


def build_spec(
    runtime: Runtime,
    name: str,
    root: str,
    process: Process,
    identity: Identity,
    confinement: Confinement,
    volumes: Sequence[Volume],
    terminal: bool,
) -> Spec:
    capabilities = [f"CAP_{capability}" for capability in sorted(confinement.capabilities)]
    held = capabilities if identity.uid == 0 else []
    env = ({"TERM": os.environ.get("TERM", "xterm")} if terminal else {}) | process.env
    targets = {volume.target for volume in volumes}
    mounts = [
        {"destination": path, "type": kind, "source": kind, "options": options.split(",")}
        for path, kind, options in _SYSTEM_MOUNTS
        if path not in targets
    ]
    mounts += [_bind(runtime, volume) for volume in sorted(volumes, key=lambda volume: volume.target)]
    return {
        "ociVersion": "1.0.2",
        "root": {"path": root},
        "hostname": os.uname().nodename,
        "process": {
            "terminal": terminal,
            **(_console_size() if terminal else {}),
            "user": {"uid": identity.uid, "gid": identity.gid, "additionalGids": identity.groups},
            "args": process.args,
            "env": [f"{variable}={value}" for variable, value in env.items()],
            "cwd": process.cwd,
            "capabilities": {"bounding": capabilities, "effective": held, "permitted": held},
        },
        "mounts": mounts,
        "linux": {
            "cgroupsPath": name,
            # The runtime adds null, zero, random, tty and the like. A device node in an image opens nothing else.
            "resources": {"devices": [{"allow": False, "access": "rwm"}]},
            "namespaces": [{"type": kind} for kind in ("pid", "ipc", "uts", "mount")],
            "maskedPaths": _MASKED.split(),
            "readonlyPaths": _READ_ONLY.split(),
            **({"seccomp": default_filter(confinement.capabilities, runtime.sandboxed)} if confinement.seccomp else {}),
        },
    }


def _bind(runtime: Runtime, volume: Volume) -> Spec:
    options = ["rbind", "rprivate", "ro" if volume.read_only else "rw"]
    # `ro` covers only the top mount. gVisor shows a volume as one mount, whatever lies below it on the host.
    if volume.read_only and not runtime.sandboxed and (below := _mount_below(volume.source)):
        if not runtime.has_recursive_read_only():
            raise Unsupported(
                f"this {runtime.name} would leave {below} writable in the read-only volume {volume.target}: "
                "use runc 1.1, crun 1.8 or a later one"
            )
        options.append("rro")
    return {"destination": volume.target, "type": "bind", "source": volume.source, "options": options}


def _mount_below(folder: str) -> str | None:
    prefix = folder.rstrip("/") + "/"
    with open("/proc/self/mountinfo", "rb") as table:
        # The kernel writes white space and backslashes in a path as octal escapes.
        points = (os.fsdecode(line.split(b" ")[4].decode("unicode_escape").encode("latin-1")) for line in table)
        return next((point for point in points if point.startswith(prefix) and point != folder), None)


def _console_size() -> dict[str, Any]:
    """The runtime sets the size by itself only after the start, and a program may ask sooner."""
    columns, lines = os.get_terminal_size(0)
    return {"consoleSize": {"height": lines, "width": columns}}
