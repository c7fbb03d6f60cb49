"""What lies where in a cache directory, and the checks made before one is used."""

import os
from pathlib import Path

from cache_tiers.errors import Denied, Error, Unsupported

_MARKER = "casfs cache 1\n"


class CacheLayout:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.lock = root / "daemon.lock"
        self.pid = root / "daemon.pid"
        self.log = root / "daemon.log"
        self.socket = root / "control.sock"
        self.reload_error = root / "reload.error"
        self.slot = root / "slot"
        self.fuse = root / "fuse"
        self.data = root / "data"
        """The disk tier. All of it can be fetched again."""
        self.catalogue = root / "catalogue"
        self.pins = root / "pins"
        self.mounts = root / "mounts"
        self.layers = root / "layers"
        """Writable layers: users' own data."""

    def check_owner(self) -> None:
        if (owner := self.root.stat().st_uid) != os.geteuid():
            raise Denied(
                f"the cache {self.root} belongs to user {owner}: run as that user, or give another --cache-dir"
            )

    def claim(self) -> None:
        """Make the directory a private cache, unless it is somebody else's or holds something else."""
        try:
            self.root.mkdir(mode=0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise Error(f"cannot make the cache {self.root}: {error.strerror}; give another --cache-dir") from error
        self.check_owner()
        marker = self.root / "format"
        names = set(os.listdir(self.root))
        if marker.name not in names and names - {"lost+found"}:
            raise Error(f"{self.root} is not empty and is not a casfs cache: give another --cache-dir")
        with marker.open("a+") as file:
            file.seek(0)
            found = file.read(64)
            if found.startswith("casfs cache ") and found != _MARKER:
                raise Unsupported(f"the cache {self.root} is in a newer format ({found.strip()}): upgrade casfs")
        if found != _MARKER:
            marker.write_text(_MARKER)
        self.root.chmod(0o700)
