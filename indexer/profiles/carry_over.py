"""Predicts what a new build will read at start-up, from what the last one read."""

import re
import struct

from cache_tiers.locations import FileContent
from indexer.format.index import Index
from indexer.format.profile_reads import Read, compact, contents_by_path, file_ids_by_path

# A changed file up to this size is taken whole: guessing where its parts went would save little.
_WHOLE = 4 << 20
_BYTECODE = re.compile(rb"(.*/)__pycache__/([^/.]+)\.[^/]+\.pyc")
_VERSION = re.compile(rb"\d+(?:\.\d+)+|(?<=[-.])[0-9a-f]{8,}")


def carry_over(old: Index, reads: list[Read], new: Index) -> list[Read]:
    """Return the reads that the same start should make in a new build."""
    before = contents_by_path(old, (read.path for read in reads))
    paths = _renamed(new, list(before))
    after = contents_by_path(new, paths.values())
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
                starts[path] = {
                    new.chunks.digest(chunk_id): now.start(place) for place, chunk_id in enumerate(now.chunk_ids)
                }
            # Follow a chunk that has only moved; for one that changed, take the same share of the way in.
            for place in was.span(offset, length):
                moved = starts[path].get(old.chunks.digest(was.chunk_ids[place]))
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
    present = file_ids_by_path(index, paths)
    found = {path: path for path in present}
    if gone := {_VERSION.sub(b"*", path): path for path in paths if path not in present}:
        for path, _ in index.walk():
            if old := gone.get(_VERSION.sub(b"*", path)):
                found[old] = path
    return found
