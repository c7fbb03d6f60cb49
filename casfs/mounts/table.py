"""The mount table on disk: a directory for each mount, with a record from which a new serving process takes it over."""

import contextlib
import fcntl
import json
import os
import subprocess
import time
from pathlib import Path
from typing import Literal

import msgspec
import structlog

from cache_tiers.digest import Digest
from cache_tiers.formats import Format
from casfs import records, syscalls
from casfs.id_maps import IdMap
from casfs.trees import remove_tree

Purpose = Literal["mount", "container", "snapshot", "volume"]

log = structlog.get_logger()


class MountRecord(msgspec.Struct):
    id: str
    purpose: Purpose
    target: bytes
    store: str
    name: str
    digest: Digest
    session: str
    slot: int
    writable: bool = False
    recording: bool = False
    fill: bool = False
    mode: str = ""
    why: str = ""
    chain: str | None = None
    owner: str | None = None
    boot: str = ""
    shows: str = ""
    """How the kernel lists the mount once it exists. This finds the mount after a directory above it is renamed."""
    detached: bool = False
    """The mount has been unmounted here, but is still served for a container or a process that uses it."""
    ids: IdMap | None = None
    """Set for a container in a user namespace."""

    @property
    def has_own_slot(self) -> bool:
        """A recording needs pages that nobody has read, and in FUSE mode it is the slot's tree that maps IDs."""
        return self.recording or (self.ids is not None and self.mode == "fuse")

    @property
    def path(self) -> Path:
        return Path(os.fsdecode(self.target))


MOUNT = Format("mount", 1, MountRecord)


class MountTable:
    """Every method does disk I/O, so call it from a worker thread."""

    def __init__(self, directory: Path, late: Path) -> None:
        """`late` is on the file system of the cached files, so that it can hold hard links to them."""
        directory.mkdir(mode=0o700, exist_ok=True)
        self._directory = directory
        self._late = late

    def directory(self, mount_id: str) -> Path:
        return self._directory / mount_id

    def load(self) -> list[MountRecord]:
        return list(records.load_all(self._directory.glob("*/record"), MOUNT))

    def save(self, record: MountRecord) -> None:
        self.directory(record.id).mkdir(mode=0o700, exist_ok=True)
        records.save(self.directory(record.id) / "record", MOUNT, record)

    def late_files(self, mount_id: str) -> Path:
        """The data layer below the large files' FUSE view, with links to those that became whole during their open."""
        self._late.mkdir(mode=0o700, exist_ok=True)
        (path := self._late / mount_id).mkdir(mode=0o700, exist_ok=True)
        return path

    def link_late_file(self, mount_ids: list[str], path: str) -> bool:
        """This fails once the cache has been emptied. A folder that was made again would not be the overlay's."""
        try:
            for mount_id in mount_ids:
                os.link(path, self._late / mount_id / os.path.basename(path))
        except OSError:
            return False
        return True

    def remove(self, mount_id: str) -> None:
        directory = self.directory(mount_id)
        for name in ("views", "root", "lower", "meta", "meta"):  # An ID-mapped tree is two mounts in one place.
            syscalls.detach(directory / name)
        remove_tree(directory)
        if (late := self._late / mount_id).exists():
            remove_tree(late)

    def orphans(self, known: set[str]) -> set[str]:
        """Return the directories and old leases that no mount in `known` has."""
        found = set()
        for entry in os.scandir(self._directory):
            with contextlib.suppress(FileNotFoundError):
                # A client makes its lease, and only then locks it.
                if entry.is_dir() or entry.stat().st_mtime < time.time() - 10:
                    found.add(entry.name.removesuffix(".lease"))
        return found - known

    def is_leased(self, mount_id: str) -> bool:
        """Whether the `casfs run` that asked for this mount is still alive."""
        try:
            with self._lease(mount_id).open() as lease:
                fcntl.flock(lease, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        except FileNotFoundError:
            pass
        return False

    def command_of(self, mount_id: str) -> int | None:
        """Return the hash of the container's command, if the client has written one into its lease."""
        try:
            return int(self._lease(mount_id).read_text())
        except (OSError, ValueError):
            return None

    def end_lease(self, mount_id: str) -> None:
        self._lease(mount_id).unlink(missing_ok=True)

    def abandon(self, mount_id: str) -> None:
        """End the container whose client has died, with the command that the client left for that."""
        try:
            command = json.loads((self.directory(mount_id) / "abandon.json").read_text())
            subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=20, check=False)
        except FileNotFoundError:
            pass
        except (OSError, ValueError, subprocess.TimeoutExpired) as error:
            log.warning("cannot end an abandoned container", mount=mount_id, error=str(error))

    def _lease(self, mount_id: str) -> Path:
        return self._directory / f"{mount_id}.lease"
