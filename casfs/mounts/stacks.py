"""The stacks of file systems that make up a mount. Every function blocks.

An overlay keeps its own reference to its layers, so the ones beneath are detached as soon as it stands. Each casfs
mount is then one entry in the mount table, and unmounting it frees everything.
"""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from cache_tiers.errors import Error, Unsupported
from casfs import syscalls
from casfs.id_maps import IdMap
from casfs.syscalls import BIND, NODEV, NOSUID, RDONLY, REMOUNT, SOURCE

UNTRUSTED = NOSUID | NODEV
_METACOPY = "metacopy=on,redirect_dir=on"


def _escaped(path: Path) -> str:
    return str(path).replace("\\", "\\\\").replace(",", "\\,").replace(":", "\\:")


def mount_kernel(
    erofs: str, data_layers: list[Path], scratch: Path, target: Path, flags: int, ids: IdMap | None, covered: bool
) -> None:
    """The EROFS image gives the tree; a file's bytes come from the first of `data_layers` that has its digest.

    A mount that is to be `covered` by a writable layer must leave that one of the kernel's two stacking levels. Some
    kernels count a level for an image that is mounted straight from its file, and none for a loop device.
    """
    scratch.mkdir(mode=0o700, exist_ok=True)
    for loop in False, True:
        with _tree(erofs, scratch, loop, ids):
            lower = "::".join(map(_escaped, [scratch, *data_layers]))
            try:
                syscalls.mount(SOURCE, target, "overlay", RDONLY | flags, f"{_METACOPY},lowerdir={lower}")
            except OSError as error:
                raise Unsupported(
                    f"overlay refuses data-only layers ({error.strerror}), which need Linux 6.5"
                ) from error
        if not covered or _takes_overlay(target, scratch):
            return
        syscalls.detach(target)
    raise Unsupported("the kernel cannot stack a container's overlay on the mount, as when the cache is on an overlay")


@contextlib.contextmanager
def _tree(erofs: str, point: Path, loop: bool, ids: IdMap | None) -> Iterator[None]:
    """Owners are mapped here, since few kernels can map an overlay. Those of the data layers never show."""
    with contextlib.ExitStack() as mounted:
        try:
            syscalls.mount_image(erofs, point, "erofs", loop)
        except OSError as error:
            raise Unsupported(f"the kernel cannot mount EROFS ({error.strerror}): try `modprobe erofs`") from error
        mounted.callback(syscalls.detach, point)
        if ids:
            try:
                syscalls.bind_mapped(point, point, ids.users, ids.groups)
            except OSError as error:
                raise Unsupported(f"the kernel cannot map the IDs of a mount ({error.strerror})") from error
            mounted.callback(syscalls.detach, point)
        yield


def _takes_overlay(lower: Path, empty: Path) -> bool:
    try:
        syscalls.mount("trial", empty, "overlay", RDONLY, f"lowerdir={_escaped(lower)}:{_escaped(empty)}")
    except OSError:
        return False
    syscalls.detach(empty)
    return True


def bind_view(view: Path, target: Path, flags: int) -> None:
    # The FUSE mount is nosuid and nodev, and so is its copy until told otherwise.
    syscalls.mount(view, target, "", BIND)
    syscalls.mount("", target, "", REMOUNT | BIND | RDONLY | flags)


def mount_writable(lower: Path, layer: Path, target: Path, flags: int, disposable: bool) -> None:
    """Mount a writable layer over the mount at `lower`, which is detached."""
    upper, work = layer / "upper", layer / "work"
    # With metacopy a chmod would leave a stub with no data, and a redirect could name any file in the cache.
    options = f"lowerdir={_escaped(lower)},upperdir={_escaped(upper)},workdir={_escaped(work)}"
    options += ",index=off,metacopy=off,redirect_dir=nofollow"
    # The layers are on two file systems. Without xino, files would show another device than their directories, which
    # `du -x` then skips, and a directory would get a new inode number whenever the kernel had forgotten it.
    options += ",xino=on"
    try:
        if not upper.exists():
            upper.mkdir()
            os.chown(upper, 0, 0)
            upper.chmod(0o755)
        work.mkdir(exist_ok=True)
        # Without `volatile`, unmounting waits until all that is dirty on the layer's file system has been written.
        syscalls.mount(SOURCE, target, "overlay", flags, options + (",volatile" if disposable else ""))
    except OSError as error:
        raise Error(
            f"cannot put a writable layer in {layer} ({error.strerror}): "
            "it needs a state directory on ext4, XFS, Btrfs or tmpfs with free space"
        ) from error
    finally:
        syscalls.detach(lower)
