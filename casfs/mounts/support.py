"""What stands in the way of each mount mode on this machine, with the fix. Nothing here needs a daemon."""

import importlib.util
import os
import shlex
import shutil
import sys
from pathlib import Path

from cache_tiers.errors import Error

NEEDS_ROOT = "kernel mode needs root"


def fuse_obstacle() -> str | None:
    if importlib.util.find_spec("pyfuse3") is None:
        return (
            "mounting needs pyfuse3: `sudo apt-get install -y fuse3 libfuse3-dev pkg-config gcc python3-dev && "
            f"{shlex.quote(sys.executable)} -m pip install 'pyfuse3>=3.5'`"
        )
    try:
        os.close(os.open("/dev/fuse", os.O_RDWR))
    except FileNotFoundError:
        return "there is no /dev/fuse: run `sudo modprobe fuse`, or start this container with `--device /dev/fuse`"
    except OSError as error:
        return f"cannot open /dev/fuse ({error.strerror}): it should be a character device 10,229 with mode 0666"
    if os.geteuid() != 0 and not shutil.which("fusermount3"):
        return "mounting without root needs fusermount3: `sudo apt-get install -y fuse3`"
    return None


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
