"""A container's writable layer as plain files: `changed/`, and a list of the paths that were `removed`.

An index drops overlay's own whiteouts and attributes, so that no image can act on its mount; hence the list.
"""

import contextlib
import os
import shutil
import stat
from pathlib import Path

from indexer.sources.xattrs import read_xattrs


def save_layer(upper: Path, folder: Path) -> None:
    removed = [str(path.relative_to(upper)) for path in upper.rglob("*") if _hides_lower(path)]
    folder.mkdir()
    (folder / "removed").write_bytes(b"".join(os.fsencode(path) + b"\0" for path in sorted(removed)))
    _copy(upper, folder / "changed", {})


def apply_layer(folder: Path, root: Path) -> None:
    for path in (folder / "removed").read_bytes().split(b"\0")[:-1]:
        target = root / os.fsdecode(path)
        # Where the image has a symlink on the way, the layer replaces it, and nothing behind it is ours to remove.
        if os.path.realpath(target.parent) == os.path.join(
            os.path.realpath(root), *target.relative_to(root).parts[:-1]
        ):
            _remove(target)
    _copy(folder / "changed", root, {})


def _is_removal(status: os.stat_result) -> bool:
    """An overlay whiteout, or a socket: the restore binds that afresh, so its name must be free."""
    return (stat.S_ISCHR(status.st_mode) and status.st_rdev == 0) or stat.S_ISSOCK(status.st_mode)


def _hides_lower(path: Path) -> bool:
    status = path.lstat()
    if stat.S_ISDIR(status.st_mode):
        return read_xattrs(path).get(b"trusted.overlay.opaque") == b"y"
    return _is_removal(status)


def _copy(source: Path, target: Path, first_names: dict[int, Path]) -> None:
    status = source.lstat()
    if _is_removal(status):
        return
    if stat.S_ISDIR(status.st_mode):
        if target.is_symlink() or not target.is_dir():
            _remove(target)
            target.mkdir()
        for name in sorted(os.listdir(source)):
            _copy(source / name, target / name, first_names)
    else:
        _remove(target)
        if status.st_nlink > 1 and (first := first_names.setdefault(status.st_ino, target)) != target:
            os.link(first, target, follow_symlinks=False)
            return
        if stat.S_ISREG(status.st_mode) or stat.S_ISLNK(status.st_mode):
            shutil.copyfile(source, target, follow_symlinks=False)
        else:
            os.mknod(target, status.st_mode, status.st_rdev)
    _copy_metadata(source, status, target)


def _copy_metadata(source: Path, status: os.stat_result, target: Path) -> None:
    # The owner first: changing it clears the setuid bit and file capabilities.
    os.chown(target, status.st_uid, status.st_gid, follow_symlinks=False)
    if not stat.S_ISLNK(status.st_mode):
        os.chmod(target, stat.S_IMODE(status.st_mode))
        for name, value in read_xattrs(source).items():
            if not name.startswith((b"trusted.", b"security.selinux")):
                os.setxattr(target, name, value)
    os.utime(target, ns=(status.st_atime_ns, status.st_mtime_ns), follow_symlinks=False)


def _remove(path: Path) -> None:
    try:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            path.unlink()
    except IsADirectoryError:
        shutil.rmtree(path)
