"""A profile's reads: turning them into chunks, and carrying them over to another build."""

import re
import stat
import struct
from collections import Counter
from collections.abc import Iterable, Iterator, Set
from typing import NamedTuple

from cache_tiers.locations import FileContent
from indexer.format.index import Index
from indexer.format.large_files import data_files

# A changed file up to this size is taken whole: guessing where its parts went would save little.
_WHOLE = 4 << 20
_BYTECODE = re.compile(rb"(.*/)__pycache__/([^/.]+)\.[^/]+\.pyc")
_VERSION = re.compile(rb"\d+(?:\.\d+)+|(?<=[-.])[0-9a-f]{8,}")


class Read(NamedTuple):
    path: bytes
    offset: int
    length: int


def content_rows(index: Index, paths: Iterable[bytes]) -> dict[bytes, int]:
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
        if number is not None and (row := index.content_of(index.inode(number))) is not None:
            found[path] = row
    return found


def _contents(index: Index, reads: list[Read]) -> dict[bytes, FileContent]:
    return {path: index.content(row) for path, row in content_rows(index, (read.path for read in reads)).items()}


def _places(index: Index, reads: list[Read]) -> Iterator[tuple[bytes, FileContent, int]]:
    contents = _contents(index, reads)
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
    whole = {digest for digest, content in data.items() if 2 * read[digest] >= len(content.rows)}
    return list(
        dict.fromkeys(
            Read(path, 0, content.size)
            if content.digest in whole
            else Read(path, content.start(place), content.ends[place] - content.start(place))
            for path, content, place in chunks
        )
    )


def downloaded_whole(index: Index, rows: Set[int]) -> set[int]:
    """Return the large data files that have at least half of their chunks among `rows`."""
    chunks = {number: index.content(number).rows for number in data_files(index)}
    return {number for number, its in chunks.items() if 2 * sum(map(rows.__contains__, its)) >= len(its)}


def chunk_rows(index: Index, reads: list[Read]) -> list[int]:
    return list(dict.fromkeys(content.rows[place] for _, content, place in _places(index, reads)))


def carry_over(old: Index, reads: list[Read], new: Index) -> list[Read]:
    """Return the reads that the same start should make in a new build."""
    before = _contents(old, reads)
    paths = _renamed(new, list(before))
    after = _contents(new, [Read(path, 0, 0) for path in paths.values()])
    starts: dict[bytes, dict[bytes, int]] = {}
    carried = []
    for path, offset, length in reads:
        if path not in paths or not (now := after.get(paths[path])):
            continue
        was = before[path]
        if now.digest == was.digest:
            carried.append(Read(paths[path], offset, length))
        elif now.size <= _WHOLE:
            carried.append(Read(paths[path], 0, now.size))
        else:
            if path not in starts:
                starts[path] = {new.chunks.digest(row): now.start(place) for place, row in enumerate(now.rows)}
            # Follow a chunk that has only moved; for one that changed, take the same share of the way in.
            for place in was.span(offset, length):
                moved = starts[path].get(old.chunks.digest(was.rows[place]))
                start = was.start(place) * now.size // was.size if moved is None else moved
                carried.append(Read(paths[path], start, was.ends[place] - was.start(place)))
        carried += _stale_source(new, paths[path], now)
    return compact(new, carried)


def _stale_source(index: Index, path: bytes, content: FileContent) -> list[Read]:
    """Python reads a module's source too when its `.pyc` names another mtime or size, which varies between builds."""
    if not content.head or not (match := _BYTECODE.fullmatch(path)):
        return []
    source = match[1] + match[2] + b".py"
    if (number := index.find(source)) is None:
        return []
    inode = index.inode(number)
    flags, mtime, size = struct.unpack("<4xIII", content.head)
    # A `.pyc` that holds a hash instead may be checked against its source, which means reading that.
    stale = flags & 2 if flags & 1 else (mtime, size) != (inode.mtime & 0xFFFFFFFF, inode.size & 0xFFFFFFFF)
    return [Read(source, 0, inode.size)] if stale else []


def _renamed(index: Index, paths: list[bytes]) -> dict[bytes, bytes]:
    """Map each path to itself or, when it is gone, to one that differs only in a version number or a build hash."""
    present = content_rows(index, paths)
    found = {path: path for path in present}
    if gone := {_VERSION.sub(b"*", path): path for path in paths if path not in present}:
        for path, _ in index.walk():
            if old := gone.get(_VERSION.sub(b"*", path)):
                found[old] = path
    return found
