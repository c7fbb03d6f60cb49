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

# The annotations tell casfs which repository a pod may pull from. They also select containerd's local pull, without
# which 2.1 and later do not unpack for a proxy snapshotter.
_IMAGE_SETTINGS = {"snapshotter": NAME, "disable_snapshot_annotations": False}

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


def _move_runtimes(document: Any, old: str, new: str) -> None:
    for _, runtime in _runtime_tables(document):
        if runtime["snapshotter"] == old:
            runtime["snapshotter"] = new


def parse(config: bytes | None, name: str = "containerd's configuration") -> tomlkit.TOMLDocument:
    try:
        text = (config or b"").decode("utf-8-sig")
        # tomlkit would append a key to a last line that has no end.
        return tomlkit.parse(text + "\n" if text and not text.endswith("\n") else text)
    except (ValueError, tomlkit.exceptions.TOMLKitError) as error:
        raise Error(f"{name} is not TOML in UTF-8: {error}") from error


def imports(config: bytes | None, name: str) -> list[str]:
    """Return the paths and patterns that the file `name` imports."""
    patterns = parse(config, name).unwrap().get("imports", [])
    if not (isinstance(patterns, list) and all(isinstance(pattern, str) for pattern in patterns)):
        raise Error(f"imports in {name} is not a list of paths: correct the file")
    return patterns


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
        _set(document, path, **_IMAGE_SETTINGS)
    # A lazy image has no layers to unpack for overlayfs. A runtime that can use overlayfs's mounts can use ours.
    _move_runtimes(document, OVERLAYFS, NAME)
    _set(document, ("proxy_plugins", NAME), type="snapshot", address=socket)
    maps_ids = tuple(map(int, re.findall(r"\d+", platform.release())[:2])) >= _ID_MAPPING_SINCE
    if maps_ids or _find(document, ("proxy_plugins", NAME, "capabilities")):
        # containerd 1.x, which has no pods in user namespaces, passes over the key.
        _set(document, ("proxy_plugins", NAME), capabilities=["remap-ids"] if maps_ids else [])
    _set(document, ("proxy_plugins", NAME, "exports"), root=root)


def with_casfs(config: bytes | None, socket: str, root: str) -> bytes:
    """Return the configuration with casfs in it: the same bytes, if it is there already."""
    return _changed(config, lambda document: _add_casfs(document, socket, root))


def _add_runtime(document: Any, table: Mapping[str, object], section: tuple[str, ...] | None = None) -> None:
    section = section or _RUNTIME_TABLES[document.get("version", 1)]
    runtimes = (*section, "runtimes")
    if section != _RUNTIMES and not _find(document, runtimes):
        # In containerd 1.x, a file's runtimes replace the built-in one.
        _set(document, (*runtimes, "runc"), runtime_type=RUNC)
    _set(document, runtimes, **{NAME: table})


def with_runtime(config: bytes, table: Mapping[str, object] | None) -> bytes:
    """Add the table of the runtime `casfs`. The bytes stay the same if it is there already, or is None."""
    return config if table is None else _changed(config, lambda document: _add_runtime(document, table))


def import_with_casfs(config: bytes, table: Mapping[str, object] | None, replaces_sections: bool) -> bytes:
    """Keep an imported file from overriding casfs's settings in the main file. Most files stay as they are."""

    def change(document: Any) -> None:
        for path in (_CRI_1, _CRI_2, _IMAGES, _RUNTIMES):
            whole = replaces_sections and path in (_CRI_1, _CRI_2) and path[1] in _find(document, path[:1])
            if settings := {
                key: ours for key, ours in _IMAGE_SETTINGS.items() if whole or key in _find(document, path)
            }:
                _set(document, path, **settings)
            if table and (whole or NAME in _find(document, (*path, "runtimes"))):
                _add_runtime(document, table, path)
        _move_runtimes(document, OVERLAYFS, NAME)

    return _changed(config, change)


def _remove(document: Any, path: tuple[str, ...], original: Any) -> None:
    """Remove a key, and the tables above it that are then empty, unless `original` has them too."""
    if path[-1] in (table := _find(document, path[:-1])):
        del table[path[-1]]
        if not table and len(path) > 1 and path[-2] not in _find(original, path[:-2]):
            _remove(document, path[:-1], original)


def _remove_casfs(document: Any, original: Any) -> None:
    for path in (_CRI_1, _CRI_2, _IMAGES, _RUNTIMES):
        if _find(document, (*path, "default_runtime_name")) == NAME:
            raise Error("casfs is containerd's default runtime: choose another by hand, and try again")
        _remove(document, (*path, "runtimes", NAME), original)
        if _find(document, (*path, "snapshotter")) == NAME:
            for key in _IMAGE_SETTINGS:
                if (value := _find(original, path).get(key, NAME)) == NAME:
                    _remove(document, (*path, key), original)
                else:
                    _set(document, path, **{key: value})
    _move_runtimes(document, NAME, OVERLAYFS)
    _remove(document, ("proxy_plugins", NAME), original)


def without_casfs(config: bytes | None, original: bytes | None) -> bytes:
    """Take casfs out of a file that others have changed too. The keys that casfs sets get their `original` values."""
    earlier = parse(original).unwrap()
    return _changed(config, lambda document: _remove_casfs(document, earlier))


def names_casfs(config: bytes | None) -> bool:
    """Whether the file has casfs as a plugin, a snapshotter or a runtime."""
    document = parse(config).unwrap()
    tables = [_find(document, path) for path in (_CRI_1, _CRI_2, _IMAGES, _RUNTIMES)]
    tables += [runtime for _, runtime in _runtime_tables(document)]
    return NAME in _find(document, ("proxy_plugins",)) or any(
        _find(table, ("snapshotter",)) == NAME or NAME in _find(table, ("runtimes",)) for table in tables
    )


class Effective:
    """What `containerd config dump` prints: the file with its imports and defaults, in that containerd's version."""

    def __init__(self, dump: Mapping[str, Any]) -> None:
        newer = dump["version"] >= 3
        images = _find(dump, _IMAGES if newer else _CRI_2)
        self.has_cri = not {_CRI_1[1], _CRI_2[1]} & set(dump.get("disabled_plugins", []))
        self.imports_replace_sections = not newer
        """Whether an imported file's section for a plugin replaces the whole section, and not only the keys it has."""
        self.root: str = dump["root"]
        self.snapshotter: str = images.get("snapshotter") or OVERLAYFS
        self.lacks_layers = bool(
            images.get("discard_unpacked_layers") or _find(dump, ("proxy_plugins", self.snapshotter))
        )
        """Whether images may be on the node without the layers that they were unpacked from."""
        self.default_runtime: str = _find(dump, _RUNTIMES if newer else _CRI_2).get("default_runtime_name", "")
        self.default_table = _find(dump, (*_RUNTIME_TABLES[dump["version"]], "runtimes", self.default_runtime))
        self.own_table = _find(dump, (*_RUNTIME_TABLES[dump["version"]], "runtimes", NAME))
        self.pinned: dict[str, str] = {
            name: runtime["snapshotter"] for name, runtime in _runtime_tables(dump) if runtime["snapshotter"] != NAME
        }
        """The runtimes that have another snapshotter, and its name."""
        server = _find(dump, ("plugins", "io.containerd.server.v1.grpc")).get("address")
        self.socket: str = server or _find(dump, ("grpc", "address")) or "/run/containerd/containerd.sock"
