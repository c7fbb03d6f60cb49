"""How containerd is to mount a snapshot."""

from pathlib import Path
from typing import NamedTuple

# With metacopy, a chmod would leave a file without data in the writable layer. With either feature, an attribute in an
# ordinary layer could point the kernel at files that the layer has no right to. Distributions differ in their defaults.
_OVERLAY = ["index=off", "metacopy=off", "redirect_dir=nofollow"]
# A lazy tree is on a file system of its own. This gives all layers one device, and directories lasting inode numbers.
_OVERLAY += ["xino=on"]


class MountSpec(NamedTuple):
    type: str
    source: str
    options: list[str]


def plan_mount(folder: Path, lower: list[Path], writable: bool) -> MountSpec:
    """`folder` is the snapshot's own, and `lower` lists the trees beneath it from the top down."""
    if not lower:
        return MountSpec("bind", str(folder / "fs"), ["rw" if writable else "ro", "rbind"])
    if len(lower) == 1 and not writable:
        return MountSpec("bind", str(lower[0]), ["ro", "rbind"])
    upper = [f"workdir={folder / 'work'}", f"upperdir={folder / 'fs'}"] if writable else []
    return MountSpec("overlay", "overlay", [*_OVERLAY, *upper, "lowerdir=" + ":".join(map(str, lower))])
