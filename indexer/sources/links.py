"""What becomes of the symlinks in a folder that is indexed."""

import errno
import os
from collections.abc import Sequence
from pathlib import PurePosixPath

from cache_tiers.errors import Error
from indexer.format import limits

# An absolute link into these means the container's own file, as `etc/mtab` and a virtual environment's Python do.
_SYSTEM_FOLDERS = (
    b"/bin",
    b"/dev",
    b"/etc",
    b"/lib",
    b"/lib64",
    b"/proc",
    b"/run",
    b"/sbin",
    b"/sys",
    b"/usr",
    b"/var/run",
)


class Links:
    """Keeps every link as it is written. Use a new instance for each walk of a folder."""

    follows = False

    def __init__(self) -> None:
        self._count = 0
        self._first = b""

    def resolve(self, path: bytes, location: bytes, trail: Sequence[bytes]) -> bytes | None:
        """Return where the file lies that takes the place of the link at `path`, or None to keep the link.

        `location` is the link on this machine, and `trail` holds the links that were followed on the way to it.
        """
        return None

    def warning(self, label: str) -> str | None:
        return None

    def _note(self, path: bytes) -> None:
        self._count += 1
        self._first = self._first or path

    def _noted(self) -> str:
        return limits.quoted(self._first) + (f" and {self._count - 1:,} more" if self._count > 1 else "")


class CheckedLinks(Links):
    """Keeps every link, but refuses one that leads to data outside the folder, which the image would lack."""

    def resolve(self, path: bytes, location: bytes, trail: Sequence[bytes]) -> None:
        target = os.readlink(location)
        if os.path.isabs(target):
            # In a root file system, such a link means the folder's own file.
            leaves = not os.path.lexists(location.removesuffix(path) + target)
        else:
            leaves = os.path.normpath(os.path.join(os.path.dirname(path), target)).split(b"/")[0] == b".."
        if leaves and os.path.exists(location) and not any(_is_inside(target, each) for each in _SYSTEM_FOLDERS):
            raise Error(
                f"the link {limits.quoted(path)} leads out of the folder, so the image would lack its file: "
                "add --dereference to store the file, or --no-dereference to store the link"
            )
        if leaves:
            self._note(path)

    def warning(self, label: str) -> str | None:
        if not self._count:
            return None
        return f"links lead out of {label} ({self._noted()}), so they work only where their targets exist"


class FollowedLinks(Links):
    """Replaces each link with what it leads to. One that dangles, or that would make the walk endless, is kept."""

    follows = True

    def __init__(self, store: str | None) -> None:
        super().__init__()
        self._store = store

    def resolve(self, path: bytes, location: bytes, trail: Sequence[bytes]) -> bytes | None:
        try:
            target = os.path.realpath(location, strict=True)
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP):
                raise
            self._note(path)
            return None
        if any(_is_inside(link, target) for link in (*trail, location)):
            self._note(path)
            return None
        if self._store and _is_inside(os.fsencode(self._store), target):
            raise Error(
                f"the link {limits.quoted(path)} leads to the store {self._store}, which would index itself: "
                "give a --store elsewhere"
            )
        return target

    def warning(self, label: str) -> str | None:
        return f"links in {label} dangle or loop ({self._noted()}), and stay links" if self._count else None


def _is_inside(location: bytes, folder: bytes) -> bool:
    return PurePosixPath(os.fsdecode(location)).is_relative_to(os.fsdecode(folder))
