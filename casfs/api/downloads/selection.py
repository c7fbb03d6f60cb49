"""Chooses what a downloaded folder holds. No I/O happens here."""

import fnmatch
import os
import posixpath
import stat
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from cache_tiers.digest import digest_of
from cache_tiers.errors import Damaged, NotFound
from casfs.api.paths import find_number
from indexer.format.index import Index


@dataclass
class Selection:
    """Paths are relative to the folder."""

    name: str = ""
    """The folder's name, which follows from the image and the paths chosen."""
    directories: list[str] = field(default_factory=list)
    """Parents first."""
    files: dict[int, list[str]] = field(default_factory=dict)
    """The paths of each content of the index."""
    empty_files: list[str] = field(default_factory=list)
    links: dict[str, str] = field(default_factory=dict)
    """Symlinks to directories, each with its text."""


def select(index: Index, image: str, include: Sequence[str], warn: Callable[[str], None]) -> Selection:
    """A symlink to a file becomes that file, and none leads out of the folder."""
    entries = _entries(index, image)
    paths = _matching(entries, include, image) if include else list(entries)
    chosen, left_out = Selection(), list[str]()
    # Sorted, a directory comes before all that it holds.
    kept = sorted({"", *paths, *(above for path in paths for above in _parents(path))})
    directories = {entries[path]: path for path in kept if stat.S_ISDIR(index.inode(entries[path]).mode)}
    for path in kept:
        number = entries[path]
        try:
            target = find_number(index, path) if stat.S_ISLNK(index.inode(number).mode) else number
        except OSError:
            target = number
        if number in directories:
            chosen.directories.append(path)
        elif target in directories:
            chosen.links[path] = posixpath.relpath(f"/{directories[target]}", posixpath.dirname(f"/{path}"))
        elif (content := index.content_of(inode := index.inode(target))) is not None:
            chosen.files.setdefault(content, []).append(path)
        else:
            (chosen.empty_files if stat.S_ISREG(inode.mode) else left_out).append(path)
    if left_out:
        warn(f"left out {len(left_out):,} devices, pipes or links that lead to no file, such as {left_out[0]!r}")
    part = "" if len(kept) == len(entries) else "-" + digest_of(os.fsencode("\0".join(kept))).hex()[:16]
    chosen.name = index.digest.hex() + part
    return chosen


def _entries(index: Index, image: str) -> dict[str, int]:
    entries: dict[str, int] = {}
    for absolute, number in index.walk():
        path = os.fsdecode(absolute[1:])
        is_plain = not {"", ".", ".."}.intersection(path.split("/")) and "\0" not in path
        parent = entries.get(posixpath.dirname(path))
        if entries and (
            path in entries or not is_plain or parent is None or not stat.S_ISDIR(index.inode(parent).mode)
        ):
            raise Damaged(f"{image} has an entry named {path!r}, which no indexer writes")
        entries[path] = number
    return entries


def _parents(path: str) -> list[str]:
    names = path.split("/")
    return ["/".join(names[:depth]) for depth in range(1, len(names))]


def _matching(entries: dict[str, int], include: Sequence[str], image: str) -> list[str]:
    """A pattern matches the whole path, and one that matches a directory takes all that it holds."""
    found = set()
    for pattern in include:
        plain = pattern.removeprefix("./").strip("/")
        if not (paths := [path for each in (plain, f"{plain}/*") for path in fnmatch.filter(entries, each) if path]):
            raise NotFound(f"{pattern!r} matches no file of {image}: `casfs inspect --files` lists them")
        found.update(paths)
    return list(found)
