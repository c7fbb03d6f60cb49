"""Keeps the download cache within its limit, by removing the folders that were asked for longest ago."""

import contextlib
import os
import shutil
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from humanfriendly import format_size

from cache_tiers.errors import Error
from casfs.api.downloads import locks

_RECENT_SECONDS = 3600
"""A folder is kept this long, since `casfs download` exits before its folder is read and so holds no lock."""


def make_room(root: Path, incoming: Path, needed: int, limit: int, warn: Callable[[str], None]) -> None:
    """Make room for `incoming` to grow to `needed` bytes. A folder that a running process has asked for stays."""
    arrived = sum(status.st_blocks * 512 for status in _files_in(incoming).values())
    folders = {path: _files_in(path) for path in root.iterdir() if path.is_dir() and path.name != "files"}
    folders.pop(incoming, None)
    sizes = {inode: status.st_size for files in folders.values() for inode, status in files.items()}
    users = Counter(inode for files in folders.values() for inode in files)
    _remove_unlinked(root)

    def lacks_disk() -> int:
        return max(needed - arrived - shutil.disk_usage(root).free, 0)

    def used() -> int:
        return needed + sum(sizes[inode] for inode in +users)

    for folder in sorted(folders, key=_last_asked_for):
        is_old = _last_asked_for(folder) < time.time() - _RECENT_SECONDS
        if lacks_disk() or (is_old and used() > limit):
            with contextlib.suppress(BlockingIOError), locks.exclusive(folder, None):
                shutil.rmtree(folder, ignore_errors=True)
                users.subtract(folders[folder].keys())
                _remove_unlinked(root)
    if lacking := lacks_disk():
        raise Error(f"{root} needs {format_size(lacking)} more: free some disk, or set CASFS_DOWNLOAD_DIR to another")
    if used() > limit:
        warn(f"the downloads in use take {format_size(used())}, and CASFS_DOWNLOAD_SIZE is {format_size(limit)}")


def _files_in(folder: Path) -> dict[int, os.stat_result]:
    found = {}
    for directory, _, names in os.walk(folder):
        for name in names:
            with contextlib.suppress(FileNotFoundError):
                status = os.lstat(os.path.join(directory, name))
                found[status.st_ino] = status
    return found


def _last_asked_for(folder: Path) -> float:
    try:
        return locks.lock_path(folder).stat().st_mtime
    except FileNotFoundError:
        return 0


def _remove_unlinked(root: Path) -> None:
    """Remove the shared files that no folder has."""
    for file in (root / "files").iterdir():
        with contextlib.suppress(FileNotFoundError):
            if file.stat().st_nlink == 1:
                file.unlink()
