"""Upsets to single files in the cache. Each returns False if the cache has no such file just now.

The FUSE-mode readers work through all of them. Those in kernel mode stand still, with their files open and mapped, from
the damage to a whole file until the daemon has mended it, since the kernel serves such a file unchecked.
"""

import contextlib
import os
from collections.abc import Callable
from pathlib import Path

from tools.servers import wait_until
from tools.stress.reader import expected
from tools.stress.stage import Stage
from tools.stress.volumes import flip_on_device

Harm = Callable[[Stage, Path, int, int], None]
"""Is given the file's path, a descriptor for it, and an offset in it."""


def cut(stage: Stage, path: Path, descriptor: int, offset: int) -> None:
    os.ftruncate(descriptor, offset)


def flip(stage: Stage, path: Path, descriptor: int, offset: int) -> None:
    os.pwrite(descriptor, bytes([os.pread(descriptor, 1, offset)[0] ^ 1]), offset)


def delete(stage: Stage, path: Path, descriptor: int, offset: int) -> None:
    path.unlink(missing_ok=True)


def rot(stage: Stage, path: Path, descriptor: int, offset: int) -> None:
    """`cache verify` stands in for the background check, which would take a day to come round."""
    flip_on_device(stage.site.disk, descriptor)
    stage.site.client.call("cache_verify")


def harm_file(folder: str, harm: Harm, stage: Stage) -> bool:
    # A mount's EROFS image is the kernel's to read, and the container's program is run whenever it is asked to.
    paths = [path for path in stage.cached(folder) if "erofs" not in path.name or harm is delete]
    if not (paths := [path for path in paths if folder not in ("files", "partial") or path.name in stage.files]):
        return False
    path = stage.dice.choice(paths)
    with contextlib.ExitStack() as stack:
        try:
            stack.callback(os.close, descriptor := os.open(path, os.O_RDWR))
        except FileNotFoundError:
            return False
        if not (size := os.fstat(descriptor).st_size):
            return False
        offset = 0 if harm is rot else stage.dice.randrange(size)
        name, _ = stage.files.get(path.name, ("", 0)) if folder != "chunks" else ("", 0)
        with stage.fuse.reading(1, name, offset), stage.kernel.reading(0 if name and harm is not delete else 1):
            harm(stage, path, descriptor, offset)
        if name and harm is not delete:
            _await_mending(stage, path.name, descriptor, offset)
    if name:
        stage.read(name, offset)
    return True


def _await_mending(stage: Stage, digest: str, descriptor: int, offset: int) -> None:
    name, size = stage.files[digest]

    def is_over() -> bool:
        # A partial file is not the kernel's to read, unless it has become whole meanwhile.
        if "/partial/" in os.readlink(f"/proc/self/fd/{descriptor}"):
            return True
        whole = os.fstat(descriptor).st_size == size and os.pread(descriptor, 1, offset) == expected(name, offset, 1)
        return whole and not stage.cached("damaged")

    wait_until(is_over, f"{name} to be mended")


def cut_before_mount(stage: Stage) -> bool:
    """The new mount is made at once, and its readers wait for nothing."""
    paths = [path for path in stage.cached("files") if path.name in stage.files]
    if not paths:
        return False
    path = stage.dice.choice(paths)
    name, size = stage.files[path.name]
    with contextlib.ExitStack() as stack:
        try:
            stack.callback(os.close, descriptor := os.open(path, os.O_RDWR))
        except FileNotFoundError:
            return False
        with stage.fuse.reading(1), stage.kernel_mount_renewed():
            os.ftruncate(descriptor, offset := stage.dice.randrange(size))
        stage.read(name, offset)
        _await_mending(stage, path.name, descriptor, offset)
    return True
