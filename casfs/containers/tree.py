"""A container's files as seen from the host. Symlinks resolve as they would inside, so none leads out."""

import contextlib
import errno
import os
import stat
from collections.abc import Sequence

from cache_tiers.errors import Error
from casfs.containers.request import Volume

MAX_LINKS = 40
MAX_TEXT = 16 << 20


class Tree:
    def __init__(self, root: str, volumes: Sequence[Volume] = ()) -> None:
        self._root = root
        self._volumes: dict[str, Volume] = {}
        for volume in sorted(volumes, key=lambda volume: volume.target):
            target = self.resolve(volume.target) or volume.target
            self._volumes[target] = volume._replace(target=target)

    @property
    def volumes(self) -> list[Volume]:
        """Their targets are where they lie: a runtime follows the image's symlinks, such as /var/run."""
        return list(self._volumes.values())

    def find(self, path: str) -> str | None:
        """Return the host's path for `path`, or None when the container has no such file."""
        found = self._on_host(resolved.split("/")[1:]) if (resolved := self.resolve(path)) else None
        return found if found and os.path.lexists(found) else None

    def volume_of(self, resolved: str) -> Volume | None:
        while resolved and resolved not in self._volumes:
            resolved = resolved.rpartition("/")[0]
        return self._volumes.get(resolved)

    def resolve(self, path: str) -> str | None:
        """Return the container's path with no symlink in it, whether or not it exists. A loop gives None."""
        pending = path.split("/")[::-1]
        walked: list[str] = []
        links = 0
        while pending:
            name = pending.pop()
            if name == "..":
                del walked[-1:]
            elif name not in ("", "."):
                walked.append(name)
                if (target := _link_target(self._on_host(walked))) is None:
                    continue
                if (links := links + 1) > MAX_LINKS:
                    return None
                walked = [] if target.startswith("/") else walked[:-1]
                pending += target.split("/")[::-1]
        return "/" + "/".join(walked)

    def lines(self, path: str) -> list[str]:
        """A missing file has no lines."""
        if (found := self.find(path)) is None:
            return []
        status = os.lstat(found)
        # Opening a device or a FIFO that an image put here would act on the host, or never return.
        if not stat.S_ISREG(status.st_mode) or status.st_size > MAX_TEXT:
            raise Error(f"the container's {path} is not a plain file of at most {MAX_TEXT >> 20} MiB: fix the image")
        with open(found, encoding="utf-8-sig", errors="replace") as file:
            return file.read().splitlines()

    def read_ahead(self, path: str) -> None:
        """Have the kernel begin to read a file of the image, and do not wait. On an empty node that is a round trip."""
        with contextlib.suppress(OSError):  # Whatever needs the file will report the failure.
            resolved = self.resolve(path)
            if resolved and not self.volume_of(resolved) and os.path.isfile(found := self._root + resolved):
                with open(found, "rb", buffering=0) as file:
                    os.posix_fadvise(file.fileno(), 0, 1, os.POSIX_FADV_WILLNEED)

    def _on_host(self, names: list[str]) -> str:
        for depth in range(len(names), 0, -1):
            if volume := self._volumes.get("/" + "/".join(names[:depth])):
                return os.path.join(volume.source, *names[depth:])
        return os.path.join(self._root, *names)


def _link_target(path: str) -> str | None:
    try:
        return os.readlink(path)
    except OSError as error:
        if error.errno in (errno.EINVAL, errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG):
            return None
        raise
