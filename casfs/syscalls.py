"""The system calls that Python, or some build of it, lacks. Those on mounts may wait on our own FUSE session."""

import contextlib
import ctypes
import errno
import fcntl
import os
import re
import struct
import subprocess
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

RDONLY, NOSUID, NODEV, REMOUNT, BIND = 1, 2, 4, 32, 4096
SOURCE = "casfs"
"""What every mount of ours shows as its source."""

_DETACH, _NOFOLLOW = 2, 8
_MFD_CLOEXEC = 1
_OPEN_TREE, _MOVE_MOUNT, _MOUNT_SETATTR = 428, 429, 442  # the same on every architecture that casfs runs on
_AT_FDCWD, _AT_EMPTY_PATH, _OPEN_TREE_CLONE, _MOVE_FROM_DESCRIPTOR = -100, 0x1000, 1, 4
_ATTR_RDONLY, _ATTR_IDMAP, _PRIVATE = 1, 0x100000, 1 << 18
_LOOP_CTL_GET_FREE, _LOOP_CONFIGURE = 0x4C82, 0x4C0A
_LOOP_READ_ONLY, _LOOP_AUTOCLEAR = 1, 4

_libc = ctypes.CDLL(None, use_errno=True)


def memory_file(name: str) -> int:
    """Open a file that lives in memory and has no path. conda-forge's Python is built without `os.memfd_create`."""
    descriptor: int = _libc.memfd_create(name.encode(), _MFD_CLOEXEC)
    if descriptor < 0:
        raise _failure(name)
    return descriptor


def mount(source: str | Path, target: str | Path, kind: str, flags: int, options: str = "") -> None:
    arguments = os.fsencode(source), os.fsencode(target), kind.encode(), ctypes.c_ulong(flags), os.fsencode(options)
    if _libc.mount(*arguments):
        raise _failure(target)


def unmount(target: str | Path) -> None:
    if _libc.umount2(os.fsencode(target), _NOFOLLOW):
        raise _failure(target)


def detach(target: str | Path) -> None:
    """Take a mount out of the tree, if there is one. Whoever still uses it keeps it."""
    _libc.umount2(os.fsencode(target), _DETACH | _NOFOLLOW)


def unshare(namespaces: int) -> None:
    """Give this thread new namespaces."""
    if _libc.unshare(namespaces):
        raise _failure("new namespaces")


def enter_namespace(descriptor: int) -> None:
    if _libc.setns(descriptor, 0):
        raise _failure("a namespace")


def mount_image(image: str, target: Path, kind: str, loop: bool = False) -> None:
    """Mount a file: directly where the kernel can, and otherwise through a loop device that goes with the mount."""
    if not loop:
        try:
            return mount(image, target, kind, RDONLY)
        except OSError as error:
            if error.errno != errno.ENOTBLK:
                raise
    with _loop_device(image) as device:
        mount(device, target, kind, RDONLY)


def bind_mapped(source: Path, target: Path, users: Iterable[Iterable[int]], groups: Iterable[Iterable[int]]) -> None:
    """Show `source` read-only at `target`, with its owners mapped. The ranges are rows of /proc/PID/uid_map."""
    with _user_namespace(users, groups) as namespace:
        tree = _call(source, _OPEN_TREE, _AT_FDCWD, bytes(source), _OPEN_TREE_CLONE | os.O_CLOEXEC)
        try:
            settings = struct.pack("4Q", _ATTR_RDONLY | _ATTR_IDMAP, 0, _PRIVATE, namespace)
            _call(source, _MOUNT_SETATTR, tree, b"", _AT_EMPTY_PATH, settings, len(settings))
            _call(target, _MOVE_MOUNT, tree, b"", _AT_FDCWD, bytes(target), _MOVE_FROM_DESCRIPTOR)
        finally:
            os.close(tree)


class MountPoint(NamedTuple):
    source: str
    shows: str
    """The device, the directory in it and a sum of its options, which stay the same when the mount is moved or copied.

    Device numbers are used again at once, but an overlay's options name its own layers.
    """


def mount_points() -> dict[str, MountPoint]:
    """Return the topmost mount at each mount point, touching none of them."""
    return dict(_mounts())


def our_mounts() -> dict[str, str]:
    """Return what the casfs mount at each mount point shows, whether or not another mount covers it."""
    return {point: mount.shows for point, mount in _mounts() if mount.source == SOURCE}


def is_shown_anywhere(shows: str) -> bool:
    """Whether this mount, or a part of it, is mounted in the namespace of any process that we can see."""
    device, root, options = shows.split(" ")
    seen = set()
    for process in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError):
            if (namespace := os.readlink(f"/proc/{process}/ns/mnt")) not in seen:
                found = [mount.shows.split(" ") for _, mount in _mounts(process)]
                if any(
                    (each[0], each[2]) == (device, options) and Path(each[1]).is_relative_to(root) for each in found
                ):
                    return True
                seen.add(namespace)
    return False


def mount_options(point: str) -> list[str]:
    """Return the options of the topmost file system on `point`, if there is one."""
    found = [fields[-1] for fields in _mount_table("self") if _unescaped(fields[4]) == point]
    return [_unescaped(option) for options in found[-1:] for option in options.split(",")]


def file_system_type(path: Path) -> str:
    """`path` must be absolute and free of symbolic links."""
    types = {_unescaped(fields[4]): fields[fields.index("-", 6) + 1] for fields in _mount_table("self")}
    return next((types[str(each)] for each in (path, *path.parents) if str(each) in types), "")


def _mount_table(process: str) -> list[list[str]]:
    return [line.split(" ") for line in os.fsdecode(Path(f"/proc/{process}/mountinfo").read_bytes()).split("\n")[:-1]]


def _unescaped(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), field)


def _mounts(process: str = "self") -> Iterator[tuple[str, MountPoint]]:
    for fields in _mount_table(process):
        point = _unescaped(fields[4])
        _, source, *options = fields[fields.index("-", 6) + 1 :]
        lasting = "".join(options).partition(",")[2]  # The first is ro or rw, which a remount changes.
        yield point, MountPoint(source, f"{fields[2]} {fields[3]} {zlib.crc32(os.fsencode(lasting)):x}")


def _call(subject: Path, *arguments: int | bytes) -> int:
    result: int = _libc.syscall(*(ctypes.c_long(each) if isinstance(each, int) else each for each in arguments))
    if result < 0:
        raise _failure(subject)
    return result


@contextlib.contextmanager
def _user_namespace(users: Iterable[Iterable[int]], groups: Iterable[Iterable[int]]) -> Iterator[int]:
    """A process with threads cannot make one, so a child does, and waits until its input ends."""
    command, pipe = ["unshare", "--user", "sh", "-c", "echo; read _"], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.STDOUT, text=True) as child:
        assert child.stdout
        if complaint := child.stdout.readline().strip():
            raise OSError(errno.EPERM, complaint)
        for name, ranges in ("uid_map", users), ("gid_map", groups):
            Path(f"/proc/{child.pid}/{name}").write_text("".join(" ".join(map(str, row)) + "\n" for row in ranges))
        with open(f"/proc/{child.pid}/ns/user", "rb") as namespace:
            yield namespace.fileno()


def _failure(target: str | Path) -> OSError:
    number = ctypes.get_errno()
    return OSError(number, os.strerror(number), str(target))


@contextlib.contextmanager
def _loop_device(image: str) -> Iterator[str]:
    with open(image, "rb") as backing, open("/dev/loop-control", "rb") as control:
        settings = struct.pack("II52xI240x", backing.fileno(), 0, _LOOP_READ_ONLY | _LOOP_AUTOCLEAR)
        while True:
            with open(f"/dev/loop{fcntl.ioctl(control, _LOOP_CTL_GET_FREE)}", "rb") as device:
                try:
                    fcntl.ioctl(device, _LOOP_CONFIGURE, settings)
                except OSError as error:
                    if error.errno == errno.EBUSY:  # Another process took it first.
                        continue
                    raise
                yield device.name
                return
