"""What a container may ask of the kernel: its capabilities, and whether a seccomp filter applies."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from cache_tiers.errors import Denied, Error

# In the order of the kernel's numbers.
_KNOWN = """
    CHOWN DAC_OVERRIDE DAC_READ_SEARCH FOWNER FSETID KILL SETGID SETUID SETPCAP LINUX_IMMUTABLE NET_BIND_SERVICE
    NET_BROADCAST NET_ADMIN NET_RAW IPC_LOCK IPC_OWNER SYS_MODULE SYS_RAWIO SYS_CHROOT SYS_PTRACE SYS_PACCT SYS_ADMIN
    SYS_BOOT SYS_NICE SYS_RESOURCE SYS_TIME SYS_TTY_CONFIG MKNOD LEASE AUDIT_WRITE AUDIT_CONTROL SETFCAP MAC_OVERRIDE
    MAC_ADMIN SYSLOG WAKE_ALARM BLOCK_SUSPEND AUDIT_READ PERFMON BPF CHECKPOINT_RESTORE
""".split()  # noqa: SIM905
# Docker's, without NET_RAW: on the host's network, a raw socket sees and forges the whole machine's traffic.
_DEFAULT = (
    "AUDIT_WRITE CHOWN DAC_OVERRIDE FOWNER FSETID KILL MKNOD NET_BIND_SERVICE SETFCAP SETGID SETPCAP SETUID SYS_CHROOT"
)
_ALL = "ALL"


class Confinement(NamedTuple):
    capabilities: frozenset[str] = frozenset(_DEFAULT.split())
    """Without `CAP_`."""
    seccomp: bool = True


def parse_confinement(added: Sequence[str], dropped: Sequence[str], security_options: Sequence[str]) -> Confinement:
    """As in Docker, `--cap-drop ALL` keeps only what is added, and `--cap-add ALL` all but what is dropped."""
    add, drop = _names(added, "--cap-add"), _names(dropped, "--cap-drop")
    available = _bounding_set() if add else set()
    if lacking := sorted(add - available - {_ALL}):
        raise Denied(f"--cap-add {lacking[0]}: casfs itself runs without that capability, and cannot pass it on")
    if _ALL in add:
        capabilities = available - drop
    elif _ALL in drop:
        capabilities = add
    else:
        capabilities = add | (Confinement().capabilities - drop)
    seccomp = True
    for option in security_options:
        if not (found := re.fullmatch("seccomp[=:](unconfined|builtin)", option)):
            raise Error(f"casfs has no --security-opt {option!r}: write seccomp=unconfined or seccomp=builtin")
        seccomp = found[1] == "builtin"
    return Confinement(frozenset(capabilities), seccomp)


def _names(texts: Sequence[str], option: str) -> set[str]:
    names = {name.removeprefix("CAP_") for name in " ".join(texts).upper().replace(",", " ").split()}
    if unknown := sorted(names - {*_KNOWN, _ALL}):
        raise Error(f"{option} {unknown[0]!r} is not a capability: write ALL, or a name such as NET_RAW")
    return names


def _bounding_set() -> set[str]:
    """The capabilities that this process can pass on."""
    mask = int(Path("/proc/self/status").read_bytes().partition(b"\nCapBnd:")[2].split()[0], 16)
    return {name for number, name in enumerate(_KNOWN) if mask >> number & 1}
