"""Make casfs the snapshotter of containerd's CRI plugin, and undo that.

The main file is edited, comments kept. A drop-in would not do: containerd 1.x lets an imported file replace a plugin's
whole section, and with it the node's runtimes and cgroup driver.
"""

import tomllib
from collections.abc import Mapping
from typing import Any

import structlog
import tomlkit

from cache_tiers.errors import Error
from deploy.installer.host import Host

log = structlog.get_logger()

# The table with CRI's image settings, by the version of the file.
_IMAGE_TABLES = {
    1: ("plugins", "cri", "containerd"),
    2: ("plugins", "io.containerd.grpc.v1.cri", "containerd"),
    3: ("plugins", "io.containerd.cri.v1.images"),
}


def _table(document: Any, path: tuple[str, ...]) -> Any:
    for key in path:
        if key not in document:
            document[key] = {}
        document = document[key]
        if not isinstance(document, dict):
            raise Error(f"{key} in containerd's configuration is not a table: mend the file")
    return document


def with_casfs(config: bytes | None, socket: str, root: str) -> bytes:
    """Return the configuration with casfs in it: the same bytes, if it is there already."""
    try:
        document = tomlkit.parse((config or b"").decode("utf-8-sig"))
    except (ValueError, tomlkit.exceptions.TOMLKitError) as error:
        raise Error(f"containerd's configuration is not TOML in UTF-8: {error}") from error
    original = document.unwrap()
    if not original:
        document["version"] = 2
    if (path := _IMAGE_TABLES.get(version := document.get("version", 1))) is None:
        raise Error(f"containerd's configuration has the unknown version {version}: set containerd.configure to false")
    images = _table(document, path)
    if images.get("discard_unpacked_layers") and images.get("snapshotter") != "casfs":
        raise Error(
            "containerd has discard_unpacked_layers on, so the images on this node could not start under another "
            "snapshotter: turn it off in the node image"
        )
    # containerd 2.1 and later pull for a proxy snapshotter only on their local path, which annotations select.
    images.update(snapshotter="casfs", disable_snapshot_annotations=False)
    _table(document, ("proxy_plugins", "casfs")).update(type="snapshot", address=socket)
    _table(document, ("proxy_plugins", "casfs", "exports")).update(root=root)
    return config if config and document.unwrap() == original else tomlkit.dumps(document).encode()


def _edited(config: bytes | None, settings: Mapping[str, object]) -> bytes:
    return with_casfs(config, str(settings["snapshotter"]), str(settings["snapshotter-root"]))


def _check_in_effect(host: Host, path: str) -> None:
    merged = tomllib.loads(host.run("containerd", "--config", path, "config", "dump"))
    if all(_table(merged, table).get("snapshotter") != "casfs" for table in _IMAGE_TABLES.values()):
        raise Error(f"a file that {path} imports overrides the snapshotter: set containerd.config to that file")


def _restart(host: Host) -> None:
    # A containerd that is not running, as when a node image is built, stays so.
    host.run("systemctl", "try-restart", "containerd.service")


def configure(host: Host, path: str, settings: Mapping[str, object]) -> None:
    before, backup, unfinished = host.read(path), f"{path}.before-casfs", f"{path}.casfs-unfinished"
    after = _edited(before, settings)
    if after == before and host.read(unfinished) is None:
        return
    if host.read(backup) is None:
        host.write(backup, before or b"")
    host.write(unfinished, b"")
    host.write(path, after, 0o644)
    restarted = False
    try:
        _check_in_effect(host, path)
        restarted = True
        _restart(host)
    except Error as error:
        host.write(path, before)
        host.write(unfinished, None)
        if restarted:
            host.run("systemctl", "restart", "containerd.service")
        raise Error(f"containerd keeps its old configuration: {error}") from error
    host.write(unfinished, None)
    log.info("containerd uses casfs", config=path, backup=backup)


def original(host: Host, path: str, settings: Mapping[str, object]) -> bytes | None:
    """Return the configuration from before casfs, or None if casfs is not in the present one."""
    present, backup = host.read(path), host.read(f"{path}.before-casfs")
    if present is None or str(settings["snapshotter"]).encode() not in present:
        return None
    if backup is None or _edited(backup, settings) != present:
        raise Error(f"{path} has changes that casfs did not make: take casfs out of it by hand, and try again")
    return backup


def restore(host: Host, path: str, config: bytes) -> None:
    host.write(path, config or None)
    host.write(f"{path}.before-casfs", None)
    _restart(host)
