"""What a pod's container must have in common with a checkpoint."""

import json
import re
from pathlib import Path

from cache_tiers.digest import digest_of
from casfs.checkpoints.cards import Card, is_gpu_node
from casfs.pods.bundle import Bundle
from casfs.pods.volumes import PodVolume, tokens
from indexer.format.checkpoints import NAMESPACE, Launch

RUNTIME = "casfs-runc"

_SERVICE = re.compile(r"(tcp|udp|sctp)://\S+:\d+")
_LINK = r"_(SERVICE_HOST|SERVICE_PORT(_\w+)?|PORT(_\d+_(TCP|UDP|SCTP)(_PROTO|_PORT|_ADDR)?)?)"


def pod_launch(bundle: Bundle, volumes: list[PodVolume], cards: list[Card]) -> Launch:
    process, linux = bundle.spec["process"], bundle.spec["linux"]
    user, resources = process["user"], linux.get("resources", {})
    # A restored container gets the device nodes of whichever GPUs its own pod has.
    devices = linux.get("devices")
    if cards:
        devices = [device for device in devices if not is_gpu_node(device["path"])]
    # A restored process keeps the rights that it was saved with, whatever its new specification says.
    settings = {
        "container name": bundle.name,
        "service account": [token.account for token in tokens(volumes)],
        "groups": sorted(user.get("additionalGids", [])),
        "capabilities": {kind: sorted(names) for kind, names in process.get("capabilities", {}).items()},
        "seccomp": linux.get("seccomp"),
        "AppArmor": process.get("apparmorProfile"),
        "allowPrivilegeEscalation": process.get("noNewPrivileges"),
        "readOnlyRootFilesystem": bundle.spec["root"].get("readonly"),
        "procMount": [linux.get("maskedPaths"), linux.get("readonlyPaths")],
        "devices": devices,
        "rlimits": process.get("rlimits"),
        "Linux namespaces": sorted(bundle.namespaces),
        "mount options": {mount["destination"]: mount.get("options") for mount in bundle.spec["mounts"]},
        # Programs size their heaps and thread pools by these when they start.
        "memory limit": resources.get("memory", {}).get("limit"),
        "CPU limit": resources.get("cpu", {}).get("quota"),
    }
    digests = {key: digest_of(json.dumps(value, sort_keys=True).encode()).hex() for key, value in settings.items()}
    return Launch(
        RUNTIME,
        process["args"],
        shared_env(bundle.env),
        process["cwd"],
        f"{user['uid']}:{user['gid']}",
        sorted((identity, volume.target, volume.read_only) for volume, _, identity in volumes),
        str(len(cards) or ""),
        {NAMESPACE: bundle.namespace, **digests},
    )


def shared_env(env: dict[str, str]) -> dict[str, str]:
    """Leave out the host name, and the variables that kubelet sets for each Service."""
    services = [name.removesuffix("_SERVICE_HOST") for name in env if name.endswith("_SERVICE_HOST")]
    links = [re.escape(name) + _LINK for name in services if _SERVICE.fullmatch(env.get(f"{name}_PORT", ""))]
    per_pod = re.compile("|".join(["HOSTNAME", *links]))
    return {name: value for name, value in env.items() if not per_pod.fullmatch(name)}


def own_variables(bundle: Bundle, launch: Launch) -> list[str]:
    """Return those that hold the pod's name, ID or address. With one of them, no other pod could match."""
    hosts = "".join(Path(each["source"]).read_text() for each in bundle.binds if each["destination"] == "/etc/hosts")
    own = {bundle.pod, bundle.pod_uid, *re.findall(rf"^(\S+)\s.*\b{re.escape(bundle.pod)}$", hosts, re.MULTILINE)}
    return sorted(name for name, value in launch.env.items() if value in own)
