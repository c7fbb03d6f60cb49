"""Reads ranges of an image's files from the chunk cache and the store, with no daemon. Every chunk is checked."""

import contextlib
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor

from cache_tiers.digest import Digest
from cache_tiers.errors import Damaged, NotFound
from cache_tiers.fetch.spans import Part, Span, gather
from cache_tiers.packs import decode_chunk, pack_key
from cache_tiers.stores.base import Store
from casfs.api.chunk_cache import ChunkCache
from indexer.format.index import Index, Inode
from indexer.format.metadata import load_locations

_READS = 12
_GAP = 32 << 10
"""The most unwanted bytes that one request spans. It is small, as requests run side by side anyway."""

Chunks = dict[Digest, bytes | memoryview]


class ImageReader:
    def __init__(self, store: Callable[[], Store], index: Index, cache: ChunkCache) -> None:
        self.index = index
        self._store = store
        self._cache = cache
        self._locations = load_locations(store(), index)

    def chunk_bounds(self, file: Inode, start: int, end: int) -> tuple[int, int]:
        """Widen a range of a file to the edges of the chunks that it touches."""
        if (number := self.index.content_of(file)) is None:
            return start, end
        content = self.index.content(number)
        if not (places := content.span(start, end - start)):
            return start, end
        return min(content.start(places.start), start), content.ends[places.stop - 1]

    def read(self, file: Inode, start: int, end: int) -> bytes:
        if (number := self.index.content_of(file)) is None or end <= start:
            return b""
        content = self.index.content(number)
        places = content.span(start, end - start)
        chunk_ids = content.chunk_ids[places.start : places.stop]
        try:
            chunks = self._chunks(set(chunk_ids))
        except (NotFound, Damaged):
            # A compaction or a repair may have moved them.
            self._locations = load_locations(self._store(), self.index)
            chunks = self._chunks(set(chunk_ids))
        pieces: list[bytes | memoryview] = [content.head[start:end]]
        for place, chunk_id in zip(places, chunk_ids, strict=True):
            offset = content.start(place)
            pieces.append(memoryview(chunks[self.index.chunks.digest(chunk_id)])[max(start - offset, 0) : end - offset])
        return b"".join(pieces)

    def _chunks(self, chunk_ids: set[int]) -> Chunks:
        table = self.index.chunks
        sizes = {table.digest(chunk_id): table.sizes[chunk_id] for chunk_id in chunk_ids}
        chunks = self._cached(sizes, sizes)
        parts = (Part(table.digest(chunk_id), self._locations[chunk_id]) for chunk_id in chunk_ids)
        spans = gather((part for part in parts if part.digest not in chunks), gap=_GAP)
        if len(spans) <= 1:
            return chunks | (self._fetch_once(spans[0], sizes) if spans else {})
        with ThreadPoolExecutor(_READS) as pool:
            for fetched in pool.map(lambda span: self._fetch_once(span, sizes), spans):
                chunks |= fetched
        return chunks

    def _cached(self, digests: Iterable[Digest], sizes: dict[Digest, int]) -> Chunks:
        """A damaged chunk is a miss, and is replaced once it has been fetched."""
        chunks: Chunks = {}
        for digest in digests:
            if stored := self._cache.get(digest):
                with contextlib.suppress(Damaged):
                    chunks[digest] = decode_chunk(stored, digest, sizes[digest])
        return chunks

    def _fetch_once(self, span: Span, sizes: dict[Digest, int]) -> Chunks:
        """Fetch the chunks of a span that no other reader has fetched meanwhile."""
        with self._cache.fetching(span):
            chunks = self._cached((part.digest for part in span.parts), sizes)
            for rest in gather((part for part in span.parts if part.digest not in chunks), gap=_GAP):
                chunks |= self._fetch(rest, sizes)
        return chunks

    def _fetch(self, span: Span, sizes: dict[Digest, int]) -> Chunks:
        store, key = self._store(), pack_key(span.pack)
        data = memoryview(store.get(key, span.start, span.size))
        stored = {digest: data[place.offset - span.start :][: place.length] for digest, place in span.parts}
        try:
            chunks: Chunks = {digest: decode_chunk(each, digest, sizes[digest]) for digest, each in stored.items()}
        except Damaged as error:
            raise Damaged(f"{error} in {store.describe(key)}: run `casfs verify`") from error
        self._cache.put(stored)
        return chunks
