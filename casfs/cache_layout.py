"""What lies where in a cache directory and in its state directory, and the checks made before they are used.

The cache holds what can be fetched again, and may be emptied at any time. The state directory holds everything else.
"""

import contextlib
import fcntl
import functools
import os
import re
from pathlib import Path

from cache_tiers.errors import Denied, Error, Unsupported
from casfs import settings

_MARKER = "format"
_VERSIONS = {"cache": 2, "state": 1}
EVENTS = "events"
_CACHE_NAMES = {"data", "late", EVENTS, "daemon.log", "daemon.log.1", "control.sock", "layers", "mounts", "state"}
_REMEDIES = {"cache": "give another --cache-dir", "state": "set `state-dir` in config.toml"}
_LOCAL_FILE_SYSTEMS = ("ext4", "xfs", "btrfs")


@functools.cache
def boot_id() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text()


def find_state(cache: Path) -> Path:
    """Return a cache's state directory: a default one that exists, else the one in the settings, else a new default."""
    beside, inside = Path(f"{cache}-state"), cache / "state"
    outside = [beside] if os.geteuid() == 0 else [beside, settings.user_state_dir(cache)]
    # In a shared folder such as /tmp, another user may have taken the name.
    outside = [path for path in outside if not os.path.lexists(path) or path.lstat().st_uid == os.geteuid()]
    found = next((path for path in [*outside, inside] if os.path.exists(path / _MARKER)), None)
    found = found or settings.state_dir(cache) or next((path for path in outside if _suits(path, cache)), inside)
    return Path(os.path.realpath(found))


def nearest_existing(path: Path) -> Path:
    return next(each for each in (path, *path.parents) if os.path.exists(each))


def _suits(state: Path, cache: Path) -> bool:
    """Refuse a place that may not last. Beside a cache volume there may be a container's root, memory or a share."""
    from casfs import syscalls

    if os.path.isdir(state):  # The user has prepared it, perhaps as a mount or a link.
        return True
    place = nearest_existing(state).resolve()
    same_disk = place.stat().st_dev == nearest_existing(cache).stat().st_dev
    return os.access(place, os.W_OK) and (same_disk or syscalls.file_system_type(place) in _LOCAL_FILE_SYSTEMS)


def _version(directory: Path, kind: str) -> int | None:
    """Return None if the marker is missing or damaged, as it may be after a power loss."""
    with contextlib.suppress(OSError):
        if match := re.fullmatch(rb"casfs %s (\d{1,9})\n" % kind.encode(), (directory / _MARKER).read_bytes()):
            return int(match[1])
    return None


def _mark(directory: Path, kind: str) -> None:
    with (directory / _MARKER).open("w") as marker:
        marker.write(f"casfs {kind} {_VERSIONS[kind]}\n")
        marker.flush()
        os.fsync(marker)


class CacheLayout:
    """A cache of version 1 holds its own state, so `state` is `root` until `casfs.daemon.upgrade` has moved that."""

    def __init__(self, root: Path, state: Path | None = None) -> None:
        self.root = root
        self.marker = root / _MARKER
        self.data = root / "data"
        """The disk tier."""
        self.late = root / "late"
        """For each mount, hard links to the files in `data` that became whole while the mount was opening them."""
        self.events = root / EVENTS
        """Warnings about pods, which the installer's pod passes on to Kubernetes."""
        self.log = root / "daemon.log"

        self.state = state = state or _current_state(root)
        self.lock = state / "daemon.lock"
        self.pid = state / "daemon.pid"
        self.socket = state / "control.sock"
        self.reload_error = state / "reload.error"
        self.slot = state / "slot"
        self.fuse = state / "fuse"
        self.large_fuse = state / "fuse-large"
        self.pins = state / "pins"
        self.logins = state / "logins"
        self.mounts = state / "mounts"
        self.volumes = state / "volumes"
        """Which image each volume of a pod has."""
        self.starts = state / "starts"
        """The accounts of the last starts, for `casfs explain`."""
        self.layers = state / "layers"
        """Writable layers: users' own data."""
        self.savers = state / "savers"
        """A lock for each checkpoint that a pod has set out to save."""
        self.checkpoint_key = state / "checkpoint.key"
        """The default file of the checkpoint key. A setting may name another."""
        self.keyring = state / "keyring"
        self._supervised = state / "supervised"
        self._directories = {"cache": root} if state == root else {"cache": root, "state": state}

    @property
    def needs_upgrade(self) -> bool:
        return self.state == self.root

    def is_supervised(self) -> bool:
        """Whether systemd may be holding this cache's FUSE connection, which a daemon outside it would end."""
        return os.path.exists(self._supervised) and self._supervised.read_bytes() == boot_id().encode()

    def set_supervised(self, supervised: bool) -> None:
        if not supervised:
            self._supervised.unlink(missing_ok=True)
        elif not self.is_supervised():
            self._supervised.write_bytes(boot_id().encode())

    def has_daemon(self) -> bool:
        """A daemon locks the cache directory itself, so that no daemon with other state can use it too."""
        with contextlib.ExitStack() as stack:
            try:
                stack.callback(os.close, directory := os.open(self.root, os.O_RDONLY | os.O_DIRECTORY))
                fcntl.flock(directory, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except OSError as error:
                return isinstance(error, BlockingIOError)
        return False

    def mark_cache(self) -> None:
        _mark(self.root, "cache")

    def reopen_log(self) -> None:
        """If this process writes to the log and that has been deleted, have it write to a new one."""
        if os.readlink("/proc/self/fd/2") == f"{self.log} (deleted)":
            with self.log.open("ab") as log:
                os.dup2(log.fileno(), 1)
                os.dup2(log.fileno(), 2)

    def check_owner(self) -> None:
        for kind, directory in self._directories.items():
            if os.path.exists(directory) and (owner := directory.stat().st_uid) != os.geteuid():
                raise Denied(
                    f"the {kind} directory {directory} belongs to user {owner}: run as that user, or {_REMEDIES[kind]}"
                )

    def check(self) -> None:
        """Raise unless both directories are ours, or can become ours. This changes nothing."""
        self.check_owner()
        for kind, directory in self._directories.items():
            if (version := _version(directory, kind) or 0) > _VERSIONS[kind]:
                raise Unsupported(f"{directory} is in a newer format (casfs {kind} {version}): upgrade casfs")
            if self.holds_other_files(kind):
                raise Error(f"{directory} is not empty and is not a casfs {kind} directory: {_REMEDIES[kind]}")

    def claim(self) -> None:
        """Make both directories, private and marked with their versions."""
        self.check()
        if self.needs_upgrade:
            return
        for kind, directory in self._directories.items():
            try:
                directory.mkdir(mode=0o700, parents=True, exist_ok=True)
                self.check_owner()
                if _version(directory, kind) is None:
                    _mark(directory, kind)
                if directory.stat().st_mode & 0o7777 != 0o700:
                    directory.chmod(0o700)
            except OSError as error:
                raise Error(
                    f"cannot make the {kind} directory {directory}: {error.strerror}; {_REMEDIES[kind]}"
                ) from error

    def holds_other_files(self, kind: str) -> bool:
        """Whether the `cache` or `state` directory is in use for something else."""
        directory = self._directories[kind]
        # The names are listed first: another command may be claiming the directory, and writes the marker first.
        names = set(os.listdir(directory)) - {"lost+found"} if os.path.isdir(directory) else set()
        if not names or _version(directory, kind):
            return False
        if kind == "state" or self.needs_upgrade:
            ours = _MARKER in names and self.lock.name in names
        else:
            ours = os.path.exists(self.state / _MARKER) and names - {_MARKER} <= _CACHE_NAMES
        being_marked = _MARKER in names and not (directory / _MARKER).stat().st_size
        # `rm -r` cannot remove the mount points of a version 1 cache.
        emptied = kind == "cache" and "fuse" in names and names <= {"fuse", "fuse-large", "mounts"}
        return not (ours or being_marked or emptied)


def _current_state(cache: Path) -> Path:
    version = _version(cache, "cache")
    # Without a marker, go by these names. They are only listed, since a stat of a FUSE mount point may hang.
    with contextlib.suppress(OSError):
        if version == 1 or (version is None and {"daemon.lock", "fuse"} & set(os.listdir(cache))):
            return cache
    return find_state(cache)
