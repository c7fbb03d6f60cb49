"""Finds a path in an image, as the kernel would in a container."""

import errno
import os
import stat

from indexer.format.index import ROOT, Index, Inode

_MAX_LINKS = 40


def failure(number: int, path: str) -> OSError:
    return OSError(number, os.strerror(number), path)


def find(index: Index, path: str, *, follow: bool = True) -> Inode:
    return index.inode(find_number(index, path, follow=follow))


def find_number(index: Index, path: str, *, follow: bool = True) -> int:
    """Symlinks and `..` stay inside the image. `follow` is about the last name only. Raises `OSError`."""
    trail, pending, links = [ROOT], os.fsencode(path).split(b"/")[::-1], 0
    while pending:
        if not stat.S_ISDIR((directory := index.inode(trail[-1])).mode):
            raise failure(errno.ENOTDIR, path)
        if (name := pending.pop()) == b"..":
            trail = trail[:-1] or trail
        elif name not in (b"", b"."):
            if (number := index.lookup(directory, name)) is None:
                raise failure(errno.ENOENT, path)
            inode = index.inode(number)
            if not (stat.S_ISLNK(inode.mode) and (follow or pending)):
                trail.append(number)
                continue
            if (links := links + 1) > _MAX_LINKS:
                raise failure(errno.ELOOP, path)
            pending += (target := index.target(inode)).split(b"/")[::-1]
            trail = trail[:1] if target.startswith(b"/") else trail
    return trail[-1]
