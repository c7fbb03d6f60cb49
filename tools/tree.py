"""Everything that a program can learn about a directory tree, in a form that compares with `==`."""

import hashlib
import os
import stat
from collections import defaultdict
from dataclasses import dataclass, fields, replace
from pathlib import Path


@dataclass(frozen=True)
class Node:
    type: str  # the first letter of `ls -l`
    mode: int
    uid: int
    gid: int
    mtime_ns: int
    size: int | None  # of files and symlinks; a directory's depends on the file system
    content: str | None  # a file's SHA-256, or a symlink's target
    device: tuple[int, int] | None
    xattrs: dict[str, bytes]
    nlink: int | None  # not of directories, for the same reason as size
    links: tuple[str, ...] = ()  # every name of this inode, when it has several


def _describe(path: Path, status: os.stat_result) -> Node:
    kind = stat.filemode(status.st_mode)[0]
    content = os.readlink(path) if kind == "l" else None
    if kind == "-":
        with path.open("rb") as file:
            content = hashlib.file_digest(file, "sha256").hexdigest()
    names = os.listxattr(path, follow_symlinks=False)
    return Node(
        type=kind,
        mode=stat.S_IMODE(status.st_mode),
        uid=status.st_uid,
        gid=status.st_gid,
        mtime_ns=status.st_mtime_ns,
        size=status.st_size if kind in "-l" else None,
        content=content,
        device=(os.major(status.st_rdev), os.minor(status.st_rdev)) if kind in "bc" else None,
        xattrs={name: os.getxattr(path, name, follow_symlinks=False) for name in names},
        nlink=None if kind == "d" else status.st_nlink,
    )


def tree_dump(root: str | Path) -> dict[str, Node]:
    """Describe `root`, as ".", and everything under it, by relative path."""
    nodes = {}
    names_by_inode = defaultdict(list)
    pending = ["."]
    while pending:
        name = pending.pop()
        path = Path(root, name)
        status = path.lstat()
        nodes[name] = _describe(path, status)
        names_by_inode[status.st_dev, status.st_ino].append(name)
        if stat.S_ISDIR(status.st_mode):
            pending += [child if name == "." else f"{name}/{child}" for child in os.listdir(path)]
    for names in names_by_inode.values():
        if len(names) > 1:
            nodes.update({name: replace(nodes[name], links=tuple(sorted(names))) for name in names})
    return dict(sorted(nodes.items()))


def tree_differences(expected: dict[str, Node], found: dict[str, Node]) -> list[str]:
    """Return a line for each path that only one dump has, and for each field that differs."""
    lines = [f"{name!r} is missing" for name in expected.keys() - found.keys()]
    lines += [f"{name!r} is extra" for name in found.keys() - expected.keys()]
    for name in expected.keys() & found.keys():
        for field in fields(Node):
            wanted, got = getattr(expected[name], field.name), getattr(found[name], field.name)
            if wanted != got:
                lines.append(f"{name!r}: {field.name} is {got!r}, not {wanted!r}")
    return sorted(lines)
