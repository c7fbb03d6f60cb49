"""The OCI runtimes that casfs drives, and where their command lines differ."""

import os
import re
import shutil
import subprocess
from collections.abc import Sequence
from typing import NamedTuple

from cache_tiers.errors import Denied, NotFound

RUNTIMES = ("runc", "crun", "runsc")
_RECURSIVE_READ_ONLY_SINCE = {"runc": (1, 1), "crun": (1, 8)}


class Runtime(NamedTuple):
    name: str
    path: str

    @property
    def sandboxed(self) -> bool:
        """Whether the container's processes live in a kernel of their own, where the host cannot see them."""
        return self.name == "runsc"

    def flags(self, checkpointed: bool) -> list[str]:
        if not self.sandboxed:
            return []
        # The root already has a writable layer. gVisor cannot save a container that uses the host's sockets.
        # It sets no limits and has its own devices, so a cgroup would only be one more thing to clear up.
        # Without --oci-seccomp it ignores the container's filter.
        network = "--network=none" if checkpointed else "--network=host"
        return ["--overlay2=none", "--ignore-cgroups", "--oci-seccomp", network]

    def has_recursive_read_only(self) -> bool:
        """Whether it knows the mount option `rro`. One that does not ignores the option in silence."""
        answer = subprocess.run([self.path, "--version"], capture_output=True, errors="replace").stdout
        version = re.match(r".* version v?(\d+)\.(\d+)", answer)
        return version is not None and (int(version[1]), int(version[2])) >= _RECURSIVE_READ_ONLY_SINCE[self.name]


def find_runtime(name: str | None) -> Runtime:
    if os.geteuid() != 0:
        raise Denied("running a container needs root: use sudo, or read the image's files with `casfs mount`")
    for candidate in [name] if name else RUNTIMES:
        if path := shutil.which(candidate):
            return Runtime(candidate, os.path.abspath(path))
    raise NotFound(
        f"{name or 'a container runtime'} is not on PATH: install {name or 'runc'} with your package manager"
    )


def run_captured(
    command: list[str], env: dict[str, str] | None = None, descriptors: Sequence[int] = ()
) -> "subprocess.CompletedProcess[str]":
    """Run one of a runtime's commands, which keeps `descriptors` open. The caller looks at its exit status."""
    return subprocess.run(
        command,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
        env=env,
        pass_fds=descriptors,
    )
