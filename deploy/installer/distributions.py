"""Where a node keeps containerd: as a service of its own, or inside k3s or RKE2."""

import tomllib
from dataclasses import dataclass

from deploy.installer.containerd_config import Effective
from deploy.installer.host import Host
from deploy.installer.plan import ContainerdPlan

# For each distribution, the names of its services and the path of its containerd.
_EMBEDDING = {
    "k3s": (("k3s", "k3s-agent"), "data/current/bin/containerd"),
    "rke2": (("rke2-server", "rke2-agent"), "bin/containerd"),
}
_SOCKET = "/run/k3s/containerd/containerd.sock"  # RKE2 uses the same path.


@dataclass(frozen=True)
class Distribution:
    config: str
    root: str
    socket: str
    """Empty to use the socket that the configuration names."""
    service: str = "containerd.service"
    program: str = "containerd"
    embedded: bool = False
    """The service writes `config` from a template each time that it starts, and then runs containerd."""

    def effective(self, host: Host) -> Effective:
        # containerd takes its defaults for a missing file, unless the file is named.
        named = ("--config", self.config) if host.path(self.config).exists() else ()
        return Effective(tomllib.loads(host.run(self.program, *named, "config", "dump")))


def find_distribution(host: Host, wanted: ContainerdPlan) -> Distribution:
    for name, (services, program) in _EMBEDDING.items():
        home = f"/var/lib/rancher/{name}"
        config = f"{home}/agent/etc/containerd/config.toml"
        if wanted.config not in (config, ContainerdPlan().config) or not host.path(config).exists():
            continue
        root = f"{home}/agent/containerd" if wanted.root == ContainerdPlan().root else wanted.root
        for unit in (f"{service}.service" for service in services):
            if host.is_enabled(unit) or host.is_active(unit, or_starting=True):
                return Distribution(config, root, wanted.socket or _SOCKET, unit, f"{home}/{program}", embedded=True)
    return Distribution(wanted.config, wanted.root, wanted.socket)
