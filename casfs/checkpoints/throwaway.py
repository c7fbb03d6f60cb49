"""Views of a container's writable volumes that keep a trial restore's writes away from the real ones."""

import contextlib
import os
import stat
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from casfs import syscalls
from casfs.containers.namespaces import make_private
from casfs.containers.request import Volume
from casfs.control.client import ContainerRoot
from casfs.trees import copy_tree


@contextlib.contextmanager
def throwaway_views(
    volumes: Sequence[Volume], root: ContainerRoot, warn: Callable[[str], None]
) -> Iterator[dict[str, str]]:
    """Yield the view's path for the source of each writable volume."""
    sources = sorted({volume.source for volume in volumes if not volume.read_only})
    if not sources:
        yield {}
        return
    points = sorted(syscalls.mount_points())
    # The daemon knows this name, and detaches what is mounted there if this process dies.
    (folder := root.directory / "views").mkdir(mode=0o700)
    syscalls.mount(folder, folder, "", syscalls.BIND)
    try:
        make_private(folder)
        views = {source: folder / str(number) for number, source in enumerate(sources)}
        for source, view in views.items():
            view.mkdir() if os.path.isdir(source) else view.touch()
            # An overlay shows one file system, so each that is mounted inside the volume needs its own.
            inner = [point for point in points if point != source and Path(point).is_relative_to(source)]
            for number, point in enumerate([source, *inner]):
                if (target := view / os.path.relpath(point, source)).exists():
                    _cover(point, target, view.with_suffix(f".{number}"), warn)
        yield {source: str(view) for source, view in views.items()}
    finally:
        syscalls.detach(folder)


def _cover(source: str, target: Path, scratch: Path, warn: Callable[[str], None]) -> None:
    if os.path.isfile(source):
        copy_tree(Path(source), scratch)
        syscalls.mount(scratch, target, "", syscalls.BIND)
    elif not os.path.isdir(source):  # A socket or a device holds nothing that could be copied.
        syscalls.mount(source, target, "", syscalls.BIND)
    else:
        try:
            _overlay(source, target, scratch)
        except OSError as error:
            warn(f"the trial restore has {source} read-only, as no overlay can be put on it: {error.strerror}")
            syscalls.mount(source, target, "", syscalls.BIND)
            syscalls.mount("", target, "", syscalls.REMOUNT | syscalls.BIND | syscalls.RDONLY)


def _overlay(source: str, target: Path, scratch: Path) -> None:
    scratch.mkdir()
    if scratch.is_relative_to(source):  # The kernel refuses an upper layer that lies inside the lower.
        syscalls.mount("tmpfs", scratch, "tmpfs", 0)
    upper, work, status = scratch / "upper", scratch / "work", os.stat(source)
    upper.mkdir()
    work.mkdir()
    os.chown(upper, status.st_uid, status.st_gid)
    upper.chmod(stat.S_IMODE(status.st_mode))
    with contextlib.ExitStack() as opened:
        # By descriptor, since commas and colons in a path would be taken for the options' own.
        options = ["redirect_dir=on"]
        for name, path in [("lowerdir", Path(source)), ("upperdir", upper), ("workdir", work)]:
            opened.callback(os.close, descriptor := os.open(path, os.O_PATH))
            options.append(f"{name}=/proc/self/fd/{descriptor}")
        syscalls.mount("overlay", target, "overlay", 0, ",".join(options))
