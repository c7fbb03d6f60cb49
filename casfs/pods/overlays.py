"""The overlays that containerd has mounted from the snapshotter's directories, as the mount table shows them."""

import os
from pathlib import Path

from casfs import syscalls
from casfs.trees import remove_tree


def _option(point: Path, name: str) -> str:
    found = (each.partition("=") for each in syscalls.mount_options(os.path.realpath(point)))
    return next((value for key, _, value in found if key == name), "")


def lazy_tree(point: Path) -> str | None:
    """Return the daemon's mount of the image, if that is the overlay's only lower layer."""
    lower = _option(point, "lowerdir")
    return os.readlink(lower) if os.path.islink(lower) else None


def upper_layer(point: Path) -> Path:
    return Path(_option(point, "upperdir"))


def discard_changes(point: Path) -> None:
    """Mount the overlay again with an empty writable layer."""
    upper, options = upper_layer(point), syscalls.mount_options(os.path.realpath(point))
    assert upper.is_absolute()
    syscalls.unmount(point)
    for entry in upper.iterdir():
        remove_tree(entry)
    upper.rmdir()  # fails if anything is left
    upper.mkdir()
    upper.chmod(0o755)
    syscalls.mount("overlay", point, "overlay", 0, ",".join(options))
