"""Moves a daemon's state out of a version 1 cache, into the state directory.

Mounts and containers may be live meanwhile. On one file system their directories are renamed, which the kernel follows.
Across file systems, what an overlay writes to cannot move while it is mounted. A running container's directory then
stays in the cache until the container ends, and `casfs.mounts.layers` copies a writable layer once it is unmounted.
"""

import contextlib
import errno
import json
import os
import shutil
import tempfile
from pathlib import Path

import trio

from cache_tiers.tasks import blocking
from casfs import syscalls
from casfs.cache_layout import CacheLayout
from casfs.mounts.table import MountTable
from casfs.trees import remove_tree


def move_state(old: CacheLayout, new: CacheLayout) -> None:
    """Call with no serving process running. If this is interrupted, the next call finishes it."""
    for source, target in (old.pins, new.pins), (old.logins, new.logins):
        if source.is_dir():
            shutil.copytree(source, target, copy_function=_copy_durably, dirs_exist_ok=True)
    if old.slot.exists():
        _copy_durably(old.slot, new.slot)
    _move_layers(old, new)
    _move_mounts(old, new)
    _move_mount_point(old.fuse, new.fuse)
    _move_mount_point(old.large_fuse, new.large_fuse)
    new.mark_cache()
    for name in ("fuse", "fuse-large", "pins", "logins", "savers", "catalogue", "slot", "supervised", "reload.error"):
        remove_tree(old.root / name)
    for name in ("daemon.lock", "daemon.pid", "start.lock", "control.sock"):
        (old.root / name).unlink(missing_ok=True)


async def clear_old_mounts(layout: CacheLayout) -> None:
    """Remove what `move_state` left in the cache for each mount, once that mount has gone."""
    folder = layout.root / "mounts"
    with contextlib.suppress(OSError):
        while names := os.listdir(folder):
            for name in names:
                if not os.path.lexists(layout.mounts / name):
                    await blocking(remove_tree, folder / name)
            await trio.sleep(1)
        folder.rmdir()


def _copy_durably(source: str | Path, target: str | Path) -> None:
    shutil.copy(source, target)
    with open(target, "rb") as copy:
        os.fsync(copy)


def _renamed(source: Path, target: Path) -> bool:
    """Return False if the two are on different file systems."""
    try:
        source.rename(target)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        return False
    return True


def _move_mount_point(source: Path, target: Path) -> None:
    """Move a mount by binding and then detaching it, since the kernel refuses a move under a shared mount."""
    points = syscalls.mount_points()
    if str(source) in points:
        if str(target) not in points:
            with contextlib.suppress(FileExistsError):
                target.mkdir(mode=0o700)
            syscalls.mount(source, target, "", syscalls.BIND)
        syscalls.detach(source)


def _move_layers(old: CacheLayout, new: CacheLayout) -> None:
    new.layers.mkdir(mode=0o700, exist_ok=True)
    for layer in list(old.layers.glob("*")):
        if (target := new.layers / layer.name).exists():
            # The earlier release was run again after an upgrade, and began this layer anew. Neither may be lost.
            target.rename(tempfile.mkdtemp(prefix="replaced-layer-", dir=new.state))
        _renamed(layer, target)


def _move_mounts(old: CacheLayout, new: CacheLayout) -> None:
    old_table, new_table = MountTable(old.mounts, old.late), MountTable(new.mounts, new.late)
    containers = {record.id for record in old_table.load() if record.purpose == "container"}
    for source in [path for path in old.mounts.iterdir() if not path.is_symlink()]:
        target = new.mounts / source.name
        if (source / "late").is_dir():
            new.late.mkdir(mode=0o700, exist_ok=True)
            (source / "late").rename(new.late / source.name)
        if target.is_symlink():
            continue
        if not _renamed(source, target):
            # A client holds a lock on its lease, and a copy of the file would not be locked.
            if source.name in containers or not source.is_dir():
                target.symlink_to(source)
                continue
            _copy_mount(source, target)
        # A running `casfs run`, and containerd, still use the old paths.
        if not os.path.lexists(source):
            source.symlink_to(target)
    for record in new_table.load():
        if (directory := new_table.directory(record.id)).is_symlink():
            continue
        if record.purpose != "mount":
            record.target = bytes(directory / "root")
            new_table.save(record)
        if (abandon := directory / "abandon.json").exists():
            before, after = (json.dumps(f"{layout.mounts}/").strip('"') for layout in (old, new))
            abandon.write_text(abandon.read_text().replace(before, after))


def _copy_mount(source: Path, target: Path) -> None:
    target.mkdir(mode=0o700, exist_ok=True)
    for name in ("record", "reads"):
        if (source / name).exists():
            shutil.copy(source / name, target)
    _move_mount_point(source / "root", target / "root")
    for name in ("lower", "meta", "meta"):
        syscalls.detach(source / name)
    remove_tree(source)
