"""Which of an image's files are large data, such as weights, and which of those are shards of one set."""

import itertools
import posixpath
import re
import stat
from collections import defaultdict
from collections.abc import Iterator

from indexer.format.index import DIRENT, MODE, ROOT, SIZE_HIGH, SIZE_LOW, Index

LARGE = 16 << 20
"""The size from which a file is called large, here and in the manual."""

_LIBRARY = re.compile(rb"\.(so(\.\w+)*|node)$")
_EXTENSION = re.compile(rb"\.[A-Za-z]\w*$")
# model-00001-of-00004.safetensors, or with a padded number, consolidated.00.pth
_SHARD = re.compile(rb"(.*\D|)(\d+)([-_]of[-_]\d+.*)|(.*[-_.]|)(\d{2,6})(\D*)", re.DOTALL)
_MAX_LINKS = 8


def _large_inodes(index: Index) -> list[int]:
    sizes = zip(index.inode_column(SIZE_LOW), index.inode_column(SIZE_HIGH), strict=True)
    return [number for number, (low, high) in enumerate(sizes) if low >= LARGE or high]


def data_files(index: Index) -> frozenset[int]:
    """Return the large files other than programs and libraries, which are mapped and only read in small part."""
    large = {number: index.inode(number) for number in _large_inodes(index)}
    found = set()
    for parent in {inode.parent for inode in large.values()}:
        for name, number in index.children(index.inode(parent)):
            if (inode := large.get(number)) and not is_program(name, inode.mode):
                found.add(inode.first)
    return frozenset(found)


def is_program(name: bytes, mode: int) -> bool:
    return bool(_LIBRARY.search(name) or (mode & 0o111 and not _EXTENSION.search(name)))


def _beside_large_files(index: Index) -> Iterator[tuple[bytes, bytes]]:
    """Yield the directory and name of each entry in the directories that hold a large file or a symlink.

    A program waits for this when it opens its weights, and `Index.walk` is too slow for that in a large image.
    """
    modes = index.inode_column(MODE)
    directories = {number for number, mode in enumerate(modes) if stat.S_ISDIR(mode)}
    wanted = {number for number, mode in enumerate(modes) if stat.S_ISLNK(mode)}.union(_large_inodes(index))
    entries = [number for _, _, number in DIRENT.iter_unpack(index.tables.dirents)]
    pending = [(b"", ROOT)]
    while pending:
        path, number = pending.pop()
        inode = index.inode(number)
        rows = range(inode.first, inode.first + inode.second)
        if not wanted.isdisjoint(entries[rows.start : rows.stop]):
            yield from ((path, name) for name, _ in index.children(inode))
        pending += [(path + b"/" + index.dirent(row)[0], entries[row]) for row in rows if entries[row] in directories]


def shard_sets(index: Index) -> list[list[int]]:
    """Return the contents of each set of files in one directory whose names differ only in a running number.

    Sets that cannot have a large file among them may be left out.
    """
    sets: defaultdict[tuple[bytes, ...], dict[int, bytes]] = defaultdict(dict)
    for directory, name in _beside_large_files(index):
        if match := _SHARD.fullmatch(name):
            before, number, after = (group for group in match.groups() if group is not None)
            sets[directory, before, after][int(number)] = directory + b"/" + name
    found = []
    for paths in sets.values():
        numbers = sorted(paths)
        if len(numbers) > 1 and numbers[0] <= 1 and all(b == a + 1 for a, b in itertools.pairwise(numbers)):
            found.append([file_id for number in numbers if (file_id := content_at(index, paths[number])) is not None])
    return found


def content_at(index: Index, path: bytes) -> int | None:
    """Follow links, of which a Hugging Face cache is made."""
    for _ in range(_MAX_LINKS):
        if (number := index.find(path)) is None:
            break
        if not stat.S_ISLNK((inode := index.inode(number)).mode):
            return index.content_of(inode)
        path = posixpath.normpath(posixpath.join(posixpath.dirname(path), index.target(inode)))
    return None
