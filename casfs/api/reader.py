"""Reads an image's files straight from its store, with no daemon and no cache. Every chunk is checked."""

import errno
import os
import stat
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from cache_tiers.digest import Digest
from cache_tiers.errors import Damaged, NotFound
from cache_tiers.fetch.spans import Part, Span, gather
from cache_tiers.packs import decode_chunk, pack_key
from cache_tiers.stores.base import Store
from indexer.format.index import ROOT, Index, Inode
from indexer.format.metadata import load_locations

_MAX_LINKS = 40
_READS = 12


def failure(number: int, path: str) -> OSError:
    return OSError(number, os.strerror(number), path)


class ImageReader:
    def __init__(self, store: Callable[[], Store], index: Index) -> None:
        self.index = index
        self._store = store
        self._locations = load_locations(store(), index)

    def find(self, path: str, *, follow: bool = True) -> Inode:
        """Symlinks and `..` stay inside the image, as in a container. `follow` is about the last name only."""
        index, links = self.index, 0
        trail, pending = [index.inode(ROOT)], os.fsencode(path).split(b"/")[::-1]
        while pending:
            if not stat.S_ISDIR(trail[-1].mode):
                raise failure(errno.ENOTDIR, path)
            if (name := pending.pop()) == b"..":
                trail = trail[:-1] or trail
            elif name not in (b"", b"."):
                if (number := index.lookup(trail[-1], name)) is None:
                    raise failure(errno.ENOENT, path)
                inode = index.inode(number)
                if not (stat.S_ISLNK(inode.mode) and (follow or pending)):
                    trail.append(inode)
                    continue
                if (links := links + 1) > _MAX_LINKS:
                    raise failure(errno.ELOOP, path)
                pending += (target := index.target(inode)).split(b"/")[::-1]
                trail = trail[:1] if target.startswith(b"/") else trail
        return trail[-1]

    def read(self, file: Inode, start: int, end: int) -> bytes:
        if (number := self.index.content_of(file)) is None or end <= start:
            return b""
        content = self.index.content(number)
        places = content.span(start, end - start)
        rows = content.rows[places.start : places.stop]
        try:
            chunks = self._fetch(set(rows))
        except (NotFound, Damaged):
            # A compaction or a repair may have moved them.
            self._locations = load_locations(self._store(), self.index)
            chunks = self._fetch(set(rows))
        pieces: list[bytes | memoryview] = [content.head[start:end]]
        for place, row in zip(places, rows, strict=True):
            offset = content.start(place)
            pieces.append(memoryview(chunks[self.index.chunks.digest(row)])[max(start - offset, 0) : end - offset])
        return b"".join(pieces)

    def _fetch(self, rows: set[int]) -> dict[Digest, bytes | memoryview]:
        store, table = self._store(), self.index.chunks
        sizes = {table.digest(row): table.sizes[row] for row in rows}

        def fetch(span: Span) -> dict[Digest, bytes | memoryview]:
            data = memoryview(store.get(pack_key(span.pack), span.start, span.size))
            try:
                return {
                    digest: decode_chunk(data[offset - span.start :][:length], digest, sizes[digest])
                    for digest, (_, offset, length, _) in span.parts
                }
            except Damaged as error:
                raise Damaged(f"{error} in {store.describe(pack_key(span.pack))}: run `casfs verify`") from error

        spans = gather(Part(table.digest(row), self._locations[row]) for row in rows)
        if len(spans) == 1:
            return fetch(spans[0])
        with ThreadPoolExecutor(_READS) as pool:
            return {digest: data for chunks in pool.map(fetch, spans) for digest, data in chunks.items()}
