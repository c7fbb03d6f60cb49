"""The daemon's settings, and the state that the supervisor passes to the serving process, and to itself on a reload."""

import dataclasses
import json
import os
from dataclasses import dataclass
from typing import Any

_CONFIG = "CASFS_INTERNAL_CONFIG"
_RESOURCES = "CASFS_INTERNAL_HELD"

RELOADING = "CASFS_INTERNAL_RELOADING"
"""Set by the supervisor for its `--check`, which then prints the state directory after the cache."""

WARM_CONNECTIONS = 8
"""A start asks for this many objects at once."""

FAILED = 3
"""The serving process's exit status when it could not start, and has said why."""
REPLACE_ME = 75
"""The serving process's exit status when it has left the mounts in place for the next one."""


def _known_fields(kind: type, text: str) -> dict[str, Any]:
    known = {field.name for field in dataclasses.fields(kind)}
    return {name: value for name, value in json.loads(text).items() if name in known}


@dataclass(frozen=True)
class Config:
    cache_dir: str
    store: str
    listen: str | None
    cache_size: int
    memory_size: int
    read_timeout: float
    shared_cache: str | None
    snapshotter: str | None
    snapshotter_root: str
    lazy: bool
    log_format: str
    save_checkpoints: bool
    learn: bool
    min_free: int | None
    csi: str | None = None
    csi_allow: str | None = None
    warm_connections: int = WARM_CONNECTIONS

    def environment(self) -> dict[str, str]:
        return {_CONFIG: json.dumps(dataclasses.asdict(self))}

    @classmethod
    def inherit(cls) -> "Config":
        """After an upgrade in place, the supervisor may be older than this code: a new field needs a default."""
        return cls(**_known_fields(cls, os.environ.pop(_CONFIG)))


@dataclass
class Resources:
    """The supervisor's descriptors and state. One release passes them to the next, so a new field needs a default."""

    lock: int
    control: int
    session: str
    """Names the FUSE connection. A mount that was recorded under another name is stale."""
    holder: int
    """The supervisor's process ID. The name is part of what one release passes to the next."""
    fuse: int | None = None
    large_fuse: int | None = None
    """The second FUSE connection, for large data files."""
    journal: int | None = None
    """The requests that the serving process has taken from the two connections, and has yet to answer."""
    http: int | None = None
    listen: str | None = None
    server: int | None = None
    restarts: int = 0
    served: bool = False
    """Whether the FUSE connection has ever been served, by an earlier run of the service too.

    From then on there may be mounts, so no failure ends the daemon.
    """
    directory: int | None = None
    """The cache directory, locked."""
    socket_inode: int | None = None
    """Tells whether the socket in the state directory is still `control`. It is 0 if that has no name."""
    state: str | None = None
    """The state directory. It is None while the state is still in a version 1 cache."""

    def descriptors(self) -> list[int]:
        numbers = self.lock, self.directory, self.control, self.fuse, self.large_fuse, self.journal, self.http
        return [number for number in numbers if number is not None]

    def environment(self) -> dict[str, str]:
        return {_RESOURCES: json.dumps(dataclasses.asdict(self))}

    @classmethod
    def inherit(cls) -> "Resources | None":
        if (text := os.environ.pop(_RESOURCES, None)) is None:
            return None
        resources = cls(**_known_fields(cls, text))
        for number in resources.descriptors():
            os.set_inheritable(number, False)
        return resources
