"""The stacks of file systems that make up a mount. All of it blocks.

An overlay keeps its own reference to its layers, so the ones beneath are detached as soon as it stands. Each casfs
mount is then one entry in the mount table, and unmounting it frees everything.
"""

import os
from pathlib import Path

from cache_tiers.errors import Error, Unsupported
from casfs import syscalls
from casfs.syscalls import BIND, NODEV, NOSUID, RDONLY, REMOUNT, SOURCE

UNTRUSTED = NOSUID | NODEV


def _escaped(path: Path) -> str:
    return str(path).replace("\\", "\\\\").replace(",", "\\,").replace(":", "\\:")


def mount_kernel(erofs: str, data_layers: list[Path], scratch: Path, target: Path, flags: int) -> None:
    """The EROFS image gives the tree; a file's bytes come from the first of `data_layers` that has its digest."""
    scratch.mkdir(mode=0o700, exist_ok=True)
    try:
        syscalls.mount_image(erofs, scratch, "erofs")
    except OSError as error:
        raise Unsupported(f"the kernel cannot mount EROFS ({error.strerror}): try `modprobe erofs`") from error
    try:
        lower = "::".join(map(_escaped, [scratch, *data_layers]))
        syscalls.mount(SOURCE, target, "overlay", RDONLY | flags, f"metacopy=on,redirect_dir=on,lowerdir={lower}")
    except OSError as error:
        raise Unsupported(f"overlay refuses data-only layers ({error.strerror}), which need Linux 6.5") from error
    finally:
        syscalls.detach(scratch)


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
    try:
        if not upper.exists():
            upper.mkdir()
            os.chown(upper, 0, 0)
            upper.chmod(0o755)
        work.mkdir(exist_ok=True)
        # Without `volatile`, unmounting waits until all that is dirty on the cache's file system has been written.
        syscalls.mount(SOURCE, target, "overlay", flags, options + (",volatile" if disposable else ""))
    except OSError as error:
        raise Error(
            f"cannot put a writable layer in {layer} ({error.strerror}): "
            "it needs a cache on ext4, XFS, Btrfs or tmpfs with free space"
        ) from error
    finally:
        syscalls.detach(lower)
