"""What changed between two images, and what a node that holds the first must fetch for the second."""

import stat
from collections.abc import Iterator
from typing import Literal, NamedTuple

from indexer.format.index import Index


class Change(NamedTuple):
    kind: Literal["added", "removed", "changed"]
    path: bytes
    size: int
    fields: tuple[str, ...] = ()


def _content(index: Index, file_id: int) -> object:
    """The chunks count too, since a forged index can give other chunks for the same file digest."""
    content = index.content(file_id)
    return content.digest, content.head, [index.chunks.digest(chunk_id) for chunk_id in content.chunk_ids]


def _facts(index: Index, number: int) -> dict[str, object]:
    inode = index.inode(number)
    file_id = index.content_of(inode)
    return {
        "type": stat.S_IFMT(inode.mode),
        "content": None if file_id is None else (inode.size, _content(index, file_id)),
        "target": index.target(inode) if stat.S_ISLNK(inode.mode) else None,
        "device": (inode.first, inode.second) if stat.S_ISCHR(inode.mode) or stat.S_ISBLK(inode.mode) else None,
        "mode": stat.S_IMODE(inode.mode),
        "owner": (inode.uid, inode.gid),
        "links": None if stat.S_ISDIR(inode.mode) else inode.nlink,
        "xattrs": index.xattrs(inode),
        "mtime": (inode.mtime, inode.mtime_nsec),
    }


def changes(old: Index, new: Index) -> Iterator[Change]:
    """Yield the entries that differ, in path order."""
    before, after = dict(old.walk()), dict(new.walk())
    for path in sorted(before.keys() | after.keys(), key=lambda path: path.split(b"/")):
        if path not in after:
            yield Change("removed", path, old.inode(before[path]).size)
        elif path not in before:
            yield Change("added", path, new.inode(after[path]).size)
        else:
            was, now = _facts(old, before[path]), _facts(new, after[path])
            if fields := tuple(field for field in now if was[field] != now[field]):
                yield Change("changed", path, new.inode(after[path]).size, ("type",) if "type" in fields else fields)


def new_chunks(old: Index, new: Index) -> set[int]:
    """Return the IDs of the chunks that only `new` has."""
    held = set(map(old.chunks.digest, range(len(old.chunks))))
    return {chunk_id for chunk_id in range(len(new.chunks)) if new.chunks.digest(chunk_id) not in held}
