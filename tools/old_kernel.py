"""Takes features of this kernel away from casfs, so that tests and the benchmark meet what older kernels give it."""

import errno
import os
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from casfs import syscalls
from casfs.fuse import device


def _refusing(number: int) -> Callable[..., NoReturn]:
    def refuse(*arguments: object) -> NoReturn:
        raise OSError(number, os.strerror(number))

    return refuse


def _mount_image_on_a_level(image: str, target: Path, kind: str, loop: bool = False) -> None:
    """As in Linux 6.12.63, where an image that is mounted from its file is as deep as an overlay."""
    _mount_image(image, target, kind, loop)
    if not loop:
        (overlay := target.with_name("level")).mkdir()
        syscalls.mount("level", overlay, "overlay", syscalls.RDONLY, f"lowerdir={target}:{overlay}")
        syscalls.detach(target)
        syscalls.mount(overlay, target, "", syscalls.BIND)
        syscalls.detach(overlay)


_mount_image = syscalls.mount_image
_WITHOUT = {
    "erofs": (syscalls, "mount_image", _refusing(errno.ENODEV)),
    "flat-images": (syscalls, "mount_image", _mount_image_on_a_level),
    "id-maps": (syscalls, "bind_mapped", _refusing(errno.EINVAL)),
    "resend": (device, "resend", lambda descriptor: False),
}


def take_away(*features: str) -> None:
    for feature in features:
        setattr(*_WITHOUT[feature])


def without(directory: Path, *features: str) -> dict[str, str]:
    """Return the environment in which casfs lacks `features`."""
    (site := directory / "old-kernel").mkdir(exist_ok=True)
    (site / "sitecustomize.py").write_text(f"from tools.old_kernel import take_away\ntake_away(*{features!r})\n")
    return {"PYTHONPATH": f"{site}:{Path(__file__).parents[1]}"}
