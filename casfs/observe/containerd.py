"""`casfs doctor`'s view of containerd's settings, with its defaults and imported files applied."""

import subprocess
import tomllib
from collections.abc import Sequence
from typing import Any

_SECONDS = 10


def passes_on_claims(command: Sequence[str] = ("containerd",)) -> bool | None:
    """Tell whether an image's own annotations would reach casfs as if containerd had set them.

    Return None unless containerd is here and pulls pods' images through casfs.
    """
    try:
        done = subprocess.run([*command, "config", "dump"], capture_output=True, check=True, timeout=_SECONDS)
        plugins = tomllib.loads(done.stdout.decode()).get("plugins", {})
    except (OSError, subprocess.SubprocessError, ValueError):
        return None
    # containerd 2 has moved the setting. Each release also prints the other's table, if the file has it.
    images = plugins.get("io.containerd.cri.v1.images", {})
    tables = [images, plugins.get("io.containerd.grpc.v1.cri", {}).get("containerd", {})]
    runtimes = plugins.get("io.containerd.cri.v1.runtime", {})
    ours = [table for table in tables if _names_casfs(table) or (table is images and _names_casfs(runtimes))]
    return any(table.get("disable_snapshot_annotations", True) for table in ours) if ours else None


def _names_casfs(table: dict[str, Any]) -> bool:
    """A runtime can name a snapshotter of its own."""
    inner = (value for value in table.values() if isinstance(value, dict))
    return table.get("snapshotter") == "casfs" or any(map(_names_casfs, inner))
