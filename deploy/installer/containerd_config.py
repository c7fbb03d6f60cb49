"""The text of containerd's configuration, with casfs as the snapshotter of its CRI plugin."""

import contextlib
import platform
import re
import tomllib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import tomlkit

from cache_tiers.errors import Error

NAME = "casfs"
OVERLAYFS = "overlayfs"
RUNC = "io.containerd.runc.v2"

_CRI_1 = ("plugins", "cri", "containerd")
_CRI_2 = ("plugins", "io.containerd.grpc.v1.cri", "containerd")
_IMAGES = ("plugins", "io.containerd.cri.v1.images")
_RUNTIMES = ("plugins", "io.containerd.cri.v1.runtime", "containerd")

# The tables with CRI's image settings, by the version of the file. containerd 2.x carries an older file's settings
# over only if that has a runtimes table, so such a file gets the newer table too, which containerd 1.x passes over.
_IMAGE_TABLES = {1: (_CRI_1, _IMAGES), 2: (_CRI_2, _IMAGES), 3: (_IMAGES,), 4: (_IMAGES,)}
_RUNTIME_TABLES = {1: _CRI_1, 2: _CRI_2, 3: _RUNTIMES, 4: _RUNTIMES}

# From this kernel on, an overlay takes ID-mapped layers. Before it, containerd has to copy and chown an image instead.
_ID_MAPPING_SINCE = (5, 19)


def _set(document: Any, path: tuple[str, ...], **values: object) -> None:
    if not path:
        document.update(values)
    elif (key := path[0]) not in document:
        # Filled first: where a table's parts lie apart in the file, tomlkit loses changes to a table just added to it.
        new: dict[str, object] = {}
        _set(new, path[1:], **values)
        document[key] = new
    elif isinstance(document[key], dict):
        _set(document[key], path[1:], **values)
    else:
        raise Error(f"{key} in containerd's configuration is not a table: correct the file")


def _find(document: Any, path: tuple[str, ...]) -> Any:
    for key in path:
        document = document.get(key, {}) if isinstance(document, dict) else {}
    return document


def _runtime_tables(document: Any) -> Iterator[tuple[str, Any]]:
    """Each table in which a runtime can name a snapshotter of its own, with the runtime's name."""
    for path in (*((*table, "runtimes") for table in (_CRI_1, _CRI_2, _RUNTIMES)), (*_IMAGES, "runtime_platforms")):
        runtimes = _find(document, path)
        yield from ((name, runtimes[name]) for name in list(runtimes) if _find(runtimes, (name, "snapshotter")))


def parse(config: bytes | None) -> tomlkit.TOMLDocument:
    try:
        text = (config or b"").decode("utf-8-sig")
        # tomlkit would append a key to a last line that has no end.
        return tomlkit.parse(text + "\n" if text and not text.endswith("\n") else text)
    except (ValueError, tomlkit.exceptions.TOMLKitError) as error:
        raise Error(f"containerd's configuration is not TOML in UTF-8: {error}") from error


def _changed(config: bytes | None, change: Callable[[Any], None]) -> bytes:
    """Apply `change`, and keep the comments if that is safe. The bytes stay the same if no setting changes."""
    document = parse(config)
    wanted = document.unwrap()
    change(wanted)
    if config and wanted == document.unwrap():
        return config
    # tomlkit may put a new table among dotted keys, which moves the keys after it into that table.
    with contextlib.suppress(ValueError, tomlkit.exceptions.TOMLKitError):
        change(document)
        if tomllib.loads(text := tomlkit.dumps(document)) == wanted:
            return text.encode()
    return tomlkit.dumps(wanted).encode()


def _add_casfs(document: Any, socket: str, root: str) -> None:
    if not document:
        document["version"] = 2
    if not isinstance(version := document.get("version", 1), int) or version not in _IMAGE_TABLES:
        raise Error(
            f"containerd's configuration has the unknown version {version!r}: set containerd.configure to false"
        )
    for path in _IMAGE_TABLES[version]:
        # containerd 2.1 and later pull for a proxy snapshotter only on their local path, which annotations select.
        _set(document, path, snapshotter=NAME, disable_snapshot_annotations=False)
    # A lazily pulled image has no layers to unpack for overlayfs, and a runtime that takes its mounts takes ours.
    for _, runtime in _runtime_tables(document):
        if runtime["snapshotter"] == OVERLAYFS:
            runtime["snapshotter"] = NAME
    _set(document, ("proxy_plugins", NAME), type="snapshot", address=socket)
    maps_ids = tuple(map(int, re.findall(r"\d+", platform.release())[:2])) >= _ID_MAPPING_SINCE
    if maps_ids or _find(document, ("proxy_plugins", NAME, "capabilities")):
        # containerd 1.x, which has no pods in user namespaces, passes over the key.
        _set(document, ("proxy_plugins", NAME), capabilities=["remap-ids"] if maps_ids else [])
    _set(document, ("proxy_plugins", NAME, "exports"), root=root)


def with_casfs(config: bytes | None, socket: str, root: str) -> bytes:
    """Return the configuration with casfs in it: the same bytes, if it is there already."""
    return _changed(config, lambda document: _add_casfs(document, socket, root))


def _add_runtime(document: Any, table: Mapping[str, object]) -> None:
    runtimes = (*_RUNTIME_TABLES[version := document.get("version", 1)], "runtimes")
    if version < 3 and not _find(document, runtimes):
        # In containerd 1.x, a file's runtimes replace the built-in one.
        _set(document, (*runtimes, "runc"), runtime_type=RUNC)
    _set(document, runtimes, **{NAME: table})


def with_runtime(config: bytes, table: Mapping[str, object] | None) -> bytes:
    """Add the table of the runtime `casfs`. The bytes stay the same if it is there already, or is None."""
    return config if table is None else _changed(config, lambda document: _add_runtime(document, table))


def has_casfs(config: bytes | None) -> bool:
    return bool(_find(parse(config), ("proxy_plugins", NAME)))


class Effective:
    """What `containerd config dump` prints: the file with its imports and defaults, in that containerd's version."""

    def __init__(self, dump: Mapping[str, Any]) -> None:
        newer = dump["version"] >= 3
        images = _find(dump, _IMAGES if newer else _CRI_2)
        self.has_cri = not {_CRI_1[1], _CRI_2[1]} & set(dump.get("disabled_plugins", []))
        self.root: str = dump["root"]
        self.snapshotter: str = images.get("snapshotter") or OVERLAYFS
        self.lacks_layers = bool(
            images.get("discard_unpacked_layers") or _find(dump, ("proxy_plugins", self.snapshotter))
        )
        """Whether images may be on the node without the layers that they were unpacked from."""
        self.default_runtime: str = _find(dump, _RUNTIMES if newer else _CRI_2).get("default_runtime_name", "")
        self.default_table = _find(dump, (*_RUNTIME_TABLES[dump["version"]], "runtimes", self.default_runtime))
        self.pinned: dict[str, str] = {
            name: runtime["snapshotter"] for name, runtime in _runtime_tables(dump) if runtime["snapshotter"] != NAME
        }
        """The runtimes that have another snapshotter, and its name."""
        server = _find(dump, ("plugins", "io.containerd.server.v1.grpc")).get("address")
        self.socket: str = server or _find(dump, ("grpc", "address")) or "/run/containerd/containerd.sock"
