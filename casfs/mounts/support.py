"""What stands in the way of kernel mode on this machine, found by trying it. Nothing here needs a daemon."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from cache_tiers.errors import Error
from casfs import syscalls
from casfs.id_maps import IdMap
from casfs.mounts import stacks

NEEDS_ROOT = "kernel mode needs root"

_SOME_IDS = IdMap(((0, 100_000, 65536),), ((0, 100_000, 65536),))


def kernel_mode_obstacle(scratch_dir: Path, mapped: bool = False) -> str | None:
    """Mount an empty image as for a container, which is in a user namespace if `mapped`."""
    if os.geteuid() != 0:
        return NEEDS_ROOT
    from cache_tiers.packs import Location
    from indexer.build.image import build_image
    from indexer.format.metadata import EROFS

    nowhere: dict[bytes, Location] = {}
    built = build_image(
        [], platform="any", config=b"{}", diff_ids=[], locate=nowhere.__getitem__, warn=lambda message: None
    )
    with _folders(scratch_dir, 3) as (data, meta, target):
        (image := data.with_name("image")).write_bytes(EROFS.unseal(built.erofs_data, "an empty image"))
        try:
            stacks.mount_kernel(str(image), [data], meta, target, stacks.UNTRUSTED, _SOME_IDS if mapped else None, True)
        except Error as error:
            return str(error)
    return None


def writable_layer_obstacle(scratch_dir: Path, mapped: bool = False) -> str | None:
    """Put a writable layer on an ordinary folder, whose IDs are mapped if `mapped`. Either mode needs this."""
    with _folders(scratch_dir, 3) as (lower, layer, target):
        try:
            if mapped:
                syscalls.bind_mapped(lower, lower, _SOME_IDS.users, _SOME_IDS.groups)
            stacks.mount_writable(lower, layer, target, stacks.UNTRUSTED, disposable=True)
        except (Error, OSError) as error:
            return str(error)
    return None


@contextlib.contextmanager
def _folders(parent: Path, count: int) -> Iterator[list[Path]]:
    with tempfile.TemporaryDirectory(dir=parent) as name, contextlib.ExitStack() as stack:
        folders = [Path(name, str(number)) for number in range(count)]
        for folder in folders:
            folder.mkdir()
            stack.callback(syscalls.detach, folder)
        yield folders
