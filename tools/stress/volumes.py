"""Small file systems of one's own, and what can happen to them."""

import contextlib
import errno
import fcntl
import itertools
import os
import struct
import tempfile
from collections.abc import Iterator
from pathlib import Path

from tools.bench.commands import run

_FIBMAP = 1
_FS_IOC_SHUTDOWN = 0x8004587D
_COMMIT_JOURNAL_FIRST = struct.pack("I", 1)


@contextlib.contextmanager
def file_system(point: Path, kind: str, size: int, *mkfs_options: str) -> Iterator[Path]:
    """Mount a new ext4 or tmpfs."""
    point.mkdir()
    if kind == "tmpfs":
        run("mount", "-t", "tmpfs", "-o", f"size={size}", "tmpfs", point)
    else:
        options = "-q", "-m0", "-b4096", "-Elazy_journal_init", *mkfs_options
        run("mkfs.ext4", *options, _backing(point), f"{size >> 10}k")
        attach(point)
    try:
        yield point
    finally:
        run("umount", "--lazy", point)
        _backing(point).unlink(missing_ok=True)


def _backing(point: Path) -> Path:
    return point.with_suffix(".img")


def attach(point: Path) -> None:
    """Mount the ext4 that belongs here on a new loop device. `mount -o loop` would revive one that is still open."""
    device = run("losetup", "--find", "--show", _backing(point)).output.strip()
    try:
        run("mount", "-o", "noinit_itable", device, point)
    finally:
        run("losetup", "--detach", device)  # This takes effect once the file system's last user has gone.


def drop_out(point: Path) -> None:
    """Take an ext4 away as when its volume is detached: its files keep their names, and lose what was not synced."""
    descriptor = os.open(point, os.O_RDONLY)
    try:
        fcntl.ioctl(descriptor, _FS_IOC_SHUTDOWN, _COMMIT_JOURNAL_FIRST)
    finally:
        os.close(descriptor)
    run("umount", "--lazy", point)


def flip_on_device(point: Path, descriptor: int) -> None:
    """Change a file's first byte beneath an ext4, as rot does: the file's times stay, and no event is sent."""
    os.fsync(descriptor)
    (block,) = struct.unpack("I", fcntl.ioctl(descriptor, _FIBMAP, bytes(4)))
    with _backing(point).open("r+b") as device:
        byte = os.pread(device.fileno(), 1, block * 4096)[0]
        os.pwrite(device.fileno(), bytes([byte ^ 1]), block * 4096)
    os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)


def take_inodes(folder: Path, leave: int = 0) -> None:
    """Fill a folder with empty files until only this many inodes are free."""
    folder.mkdir(exist_ok=True)
    for number in itertools.count(len(os.listdir(folder))):
        if os.statvfs(folder).f_favail <= leave:
            return
        try:
            os.mknod(folder / str(number))
        except OSError as error:
            if error.errno != errno.ENOSPC:
                raise
            return


@contextlib.contextmanager
def read_only(directory: Path) -> Iterator[None]:
    """Refuse new writes below a directory, as a file system does after an error. Mounts inside it stay in view."""
    # A mount with a file open for writing cannot turn read-only, so this one does so before anybody can reach it.
    with tempfile.TemporaryDirectory() as aside, file_system(Path(aside, "private"), "tmpfs", 4096) as private:
        run("mount", "--make-private", private)  # Nothing can be moved off a shared mount.
        (view := private / "view").mkdir()
        run("mount", "--rbind", directory, view)
        run("mount", "-o", "remount,bind,ro", view)
        run("mount", "--move", view, directory)
    try:
        yield
    finally:
        run("mount", "-o", "remount,bind,rw", directory)
        run("umount", "--lazy", directory)


def disk_use(point: Path) -> int:
    space = os.statvfs(point)
    return (space.f_blocks - space.f_bfree) * space.f_frsize
