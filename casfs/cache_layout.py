"""What lies where in a cache directory, and the checks made before one is used."""

import contextlib
import fcntl
import functools
import os
import re
from pathlib import Path

from cache_tiers.errors import Denied, Error, Unsupported

_KIND = b"casfs cache "
_MARKER = _KIND + b"1\n"


@functools.cache
def boot_id() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text()


class CacheLayout:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.marker = root / "format"
        self.lock = root / "daemon.lock"
        self.pid = root / "daemon.pid"
        self.log = root / "daemon.log"
        self.socket = root / "control.sock"
        self.reload_error = root / "reload.error"
        self.slot = root / "slot"
        self.fuse = root / "fuse"
        self.large_fuse = root / "fuse-large"
        self.data = root / "data"
        """The disk tier. All of it can be fetched again."""
        self.pins = root / "pins"
        self.logins = root / "logins"
        self.mounts = root / "mounts"
        self.layers = root / "layers"
        """Writable layers: users' own data."""
        self.savers = root / "savers"
        """A lock for each checkpoint that a pod has set out to save."""
        self._supervised = root / "supervised"

    def is_supervised(self) -> bool:
        """Whether systemd may be holding this cache's FUSE connection, which a daemon outside it would end."""
        return self._supervised.exists() and self._supervised.read_bytes() == boot_id().encode()

    def set_supervised(self, supervised: bool) -> None:
        if not supervised:
            self._supervised.unlink(missing_ok=True)
        elif not self.is_supervised():
            self._supervised.write_bytes(boot_id().encode())

    def has_daemon(self) -> bool:
        """A daemon also locks the directory itself, which outlasts the deletion of all that is in it."""
        with contextlib.ExitStack() as stack:
            try:
                stack.callback(os.close, directory := os.open(self.root, os.O_RDONLY | os.O_DIRECTORY))
                fcntl.flock(directory, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except OSError as error:
                return isinstance(error, BlockingIOError)
        return False

    def has_other_holder(self, pid: int) -> bool:
        """Whether the pid file names a process other than `pid`. On a full disk it is empty, and names none."""
        return self.pid.read_text().strip() not in ("", str(pid))

    def contents(self) -> set[str]:
        """Return the names in the directory, or none if they are only the mount points that `rm -r` has left."""
        names = set(os.listdir(self.root)) - {"lost+found"}
        emptied = self.fuse.name in names and names <= {self.fuse.name, self.large_fuse.name, self.mounts.name}
        return set() if emptied else names

    def mark(self) -> None:
        self.marker.write_bytes(_MARKER)

    def reopen_log(self) -> None:
        """If this process writes to the log and that has been deleted, have it write to a new one."""
        if os.readlink("/proc/self/fd/2") == f"{self.log} (deleted)":
            with self.log.open("ab") as log:
                os.dup2(log.fileno(), 1)
                os.dup2(log.fileno(), 2)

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
        marker = self.marker
        # In this order: another command may be claiming the directory, and writes the marker first.
        others = self.contents()
        found = marker.read_bytes() if marker.is_file() else None
        if found != _MARKER:
            if found and re.fullmatch(_KIND + rb"\d+\n", found):
                raise Unsupported(f"the cache {self.root} is in a newer format ({found.decode()[:-1]}): upgrade casfs")
            # A power loss can leave anything in the marker.
            ours = found is not None and (not found or {self.lock.name, self.layers.name} <= others)
            if others and not ours and not self.has_daemon():
                raise Error(f"{self.root} is not empty and is not a casfs cache: give another --cache-dir")
            self.mark()
        if self.root.stat().st_mode & 0o7777 != 0o700:
            self.root.chmod(0o700)
