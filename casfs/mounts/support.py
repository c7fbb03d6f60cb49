"""What stands in the way of kernel mode on this machine, with the fix. Nothing here needs a daemon."""

import os
from pathlib import Path

from cache_tiers.errors import Error

NEEDS_ROOT = "kernel mode needs root"


def kernel_mode_obstacle(scratch_dir: Path) -> str | None:
    """Mount an empty image in kernel mode, under `scratch_dir`."""
    if os.geteuid() != 0:
        return NEEDS_ROOT
    import tempfile

    from cache_tiers.packs import Location
    from casfs import syscalls
    from casfs.mounts import stacks
    from indexer.build.image import build_image
    from indexer.format.metadata import EROFS

    nowhere: dict[bytes, Location] = {}
    built = build_image(
        [], platform="any", config=b"{}", diff_ids=[], locate=nowhere.__getitem__, warn=lambda message: None
    )
    with tempfile.TemporaryDirectory(dir=scratch_dir) as name:
        image, data, meta, target = (Path(name, part) for part in ("image", "data", "meta", "target"))
        image.write_bytes(EROFS.unseal(built.erofs_data, "an empty image"))
        data.mkdir()
        target.mkdir()
        try:
            stacks.mount_kernel(str(image), [data], meta, target, stacks.UNTRUSTED)
        except Error as error:
            return str(error)
        syscalls.detach(target)
    return None
