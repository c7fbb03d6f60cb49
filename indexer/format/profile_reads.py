"""A profile's reads, and the chunks that they stand for."""

import stat
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Set
from typing import NamedTuple

from cache_tiers.locations import FileContent
from indexer.format.index import FIRST, ROOT, Index
from indexer.format.large_files import data_files


class Read(NamedTuple):
    path: bytes
    offset: int
    length: int


def file_ids_by_path(index: Index, paths: Iterable[bytes]) -> dict[bytes, int]:
    """Return the content of each path that is a file with bytes in it. Each directory is looked up once."""
    directories: dict[bytes, int | None] = {}
    found = {}
    for path in dict.fromkeys(paths):
        parent, _, name = path.rpartition(b"/")
        if parent not in directories:
            directories[parent] = index.find(parent)
        if (number := directories[parent]) is None or not stat.S_ISDIR((directory := index.inode(number)).mode):
            continue
        number = index.lookup(directory, name)
        if number is not None and (file_id := index.content_of(index.inode(number))) is not None:
            found[path] = file_id
    return found


def paths_of(index: Index, file_ids: Set[int]) -> dict[int, bytes]:
    """Return a path for each of these contents, listing only the directories that lead to them."""
    # A file's `first` is its content.
    candidates = (number for number, first in enumerate(index.inode_column(FIRST)) if first in file_ids)
    files = {file_id: number for number in candidates if (file_id := index.content_of(index.inode(number))) is not None}
    paths = {ROOT: b""}
    for number in files.values():
        unnamed = [number]
        while unnamed[-1] not in paths:
            unnamed.append(index.inode(unnamed[-1]).parent)
        for parent in reversed(unnamed[1:]):
            for name, child in index.children(index.inode(parent)):
                paths.setdefault(child, paths[parent] + b"/" + name)
    return {file_id: paths[number] for file_id, number in files.items()}


def contents_by_path(index: Index, paths: Iterable[bytes]) -> dict[bytes, FileContent]:
    return {path: index.content(file_id) for path, file_id in file_ids_by_path(index, paths).items()}


def _places(index: Index, reads: list[Read]) -> Iterator[tuple[bytes, FileContent, int]]:
    contents = contents_by_path(index, (read.path for read in reads))
    seen = set()
    for path, offset, length in reads:
        if content := contents.get(path):
            for place in content.span(offset, length):
                if (content.digest, place) not in seen:
                    seen.add((content.digest, place))
                    yield path, content, place


def compact(index: Index, reads: list[Read]) -> list[Read]:
    """Keep the first use of each chunk of each file, as a read of that whole chunk.

    A large data file that is mostly read becomes one read of all of it, as nodes download such a file whole.
    """
    chunks = list(_places(index, reads))
    read = Counter(content.digest for _, content, _ in chunks)
    data = {content.digest: content for content in map(index.content, data_files(index))}
    whole = {digest for digest, content in data.items() if 2 * read[digest] >= len(content.chunk_ids)}
    return list(
        dict.fromkeys(
            Read(path, 0, content.size)
            if content.digest in whole
            else Read(path, content.start(place), content.ends[place] - content.start(place))
            for path, content, place in chunks
        )
    )


def downloaded_whole(index: Index, chunk_ids: Set[int]) -> set[int]:
    """Return the large data files that have at least half of their chunks among `chunk_ids`."""
    chunks = {number: index.content(number).chunk_ids for number in data_files(index)}
    return {number for number, its in chunks.items() if 2 * sum(map(chunk_ids.__contains__, its)) >= len(its)}


def chunk_ids_of(index: Index, reads: list[Read], file_ids: Mapping[bytes, int] | None = None) -> list[int]:
    """Looking paths up is most of the work, so a caller that has done it passes the `file_ids`."""
    file_ids = file_ids or file_ids_by_path(index, (read.path for read in reads))
    contents = {path: index.content(file_id) for path, file_id in file_ids.items()}
    found = ((contents[path], offset, length) for path, offset, length in reads if path in contents)
    return list(dict.fromkeys(content.chunk_ids[place] for content, *part in found for place in content.span(*part)))
