"""The node's own runtime, which `casfs-runc` calls in the end, and which may be what gives a container its GPUs.

NVIDIA's runtime adds devices and mounts to the specification and then calls runc, but does so only for `create`.
"""

import json
import os
import subprocess
import tempfile
from pathlib import Path

from cache_tiers.errors import Error
from casfs.checkpoints.cards import is_gpu_node
from casfs.containers.spec import Spec
from casfs.pods.bundle import Bundle

_WANTED_GPUS = "NVIDIA_VISIBLE_DEVICES"
_NO_GPUS = ("", "void", "none")
_EDIT_SECONDS = 30


def _node_runtime() -> str:
    """The launcher has looked it up."""
    return os.environ.get("CASFS_NODE_RUNTIME") or "runc"


def check_gpus_can_be_given(bundle: Bundle) -> None:
    # CUDA's images say `all` themselves, whereas the device plugin names the cards that it has allotted.
    allotted = bundle.env.get(_WANTED_GPUS, "") not in (*_NO_GPUS, "all")
    if allotted and Path(_node_runtime()).name == "runc" and not _has_gpus(bundle.spec):
        raise Error(
            "plain runc cannot give the container the GPUs that it was allotted, so it has none:"
            " write the path of NVIDIA's runtime into the node's /etc/casfs/node-runtime"
        )


def add_node_edits(bundle: Bundle) -> None:
    """Bring `bundle.spec` to what runc would get, or raise if such a container can have no checkpoint."""
    asks = bundle.env.get(_WANTED_GPUS, "") not in _NO_GPUS
    spec = _edited(bundle) if asks and Path(_node_runtime()).name != "runc" else bundle.spec
    hooks = spec.get("hooks") or {}
    # What such a hook mounts is in no specification, so a restore could not mount it again.
    if any("nvidia" in Path(hook["path"]).name for hook in hooks.get("prestart") or []):
        raise Error("a pod can have no checkpoint while NVIDIA's runtime is in its legacy mode: set its mode to cdi")
    if any(hooks.values()) and not _has_gpus(spec):
        raise Error("a pod that has devices which need hooks can have no checkpoint, unless they are NVIDIA's GPUs")
    if asks and _has_gpus(spec):
        # This keeps the cards' names out of the match, and the runtime from adding them a second time.
        others = [entry for entry in spec["process"]["env"] if entry.partition("=")[0] != _WANTED_GPUS]
        spec["process"]["env"] = [*others, f"{_WANTED_GPUS}=void"]
    bundle.spec = spec


def _edited(bundle: Bundle) -> Spec:
    """Let the runtime create a copy whose root does not exist: it makes its edits, and runc then gives up at once."""
    with tempfile.TemporaryDirectory(dir=bundle.path) as folder:
        copy = Path(folder, "config.json")
        copy.write_text(json.dumps(bundle.spec | {"root": {"path": f"{folder}/missing"}}))
        command = [_node_runtime(), "--root", f"{folder}/state", "create", "--bundle", folder, bundle.id]
        try:
            subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_EDIT_SECONDS)
        except subprocess.TimeoutExpired:
            raise Error(f"{_node_runtime()} took over {_EDIT_SECONDS} s to find the container's GPUs") from None
        edited: Spec = json.loads(copy.read_bytes()) | {"root": bundle.spec["root"]}
    if edited == bundle.spec and "nvidia" in Path(_node_runtime()).name:
        raise Error(f"{_node_runtime()} did not show which GPUs it gives the container")
    return edited


def _has_gpus(spec: Spec) -> bool:
    return any(is_gpu_node(device["path"]) for device in spec["linux"].get("devices") or [])
