"""The free space and inodes of the cache's file system, and the floor that the cache leaves to others."""

import math
import os
from pathlib import Path
from typing import NamedTuple

_DEFAULT_SHARE = 0.2
"""kubelet removes images when less than 15% is free, and evicts pods below 10%, or below 5% of the inodes."""
_MOST_WITHOUT_KUBELET = 20 * 10**9


class Room(NamedTuple):
    """What is free above the floor. A shortage is negative. It is infinite if the file system reports no size."""

    bytes: float = math.inf
    inodes: float = math.inf


def footprint(size: int) -> int:
    """Return the space that a file takes: whole blocks, and a directory entry."""
    return -(-size // 4096) * 4096 + 128


def default_min_free(path: Path, beside_kubelet: bool) -> int:
    """Without a kubelet the default is capped, so that a workstation's large and well filled disk still caches."""
    space = os.statvfs(path)
    share = int(space.f_blocks * space.f_frsize * _DEFAULT_SHARE)
    return share if beside_kubelet else min(share, _MOST_WITHOUT_KUBELET)


def room_above(path: Path, min_free: int) -> Room:
    """The floor of the inodes is the same share of them as `min_free` is of the bytes. Raises `OSError`."""
    space = os.statvfs(path)
    if not (size := space.f_blocks * space.f_frsize):
        return Room()
    inodes = space.f_favail - space.f_files * min_free // size if space.f_files else math.inf
    return Room(space.f_bavail * space.f_frsize - min_free, inodes)
