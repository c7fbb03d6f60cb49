"""The leanest way that we know to receive, check and write the bytes of a profiled start.

It has no daemon, FUSE, cache or client, signs no request, and has worked out every range before the clock starts.
Receiving, decoding, hashing and writing all happen in compiled code, outside the GIL.
"""

import os
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import get_args

from cache_tiers.digest import digest_of
from cache_tiers.fetch.spans import Part, Span, gather
from cache_tiers.packs import decode_chunk, pack_key
from cache_tiers.stores.opener import open_store
from cache_tiers.stores.transport import Transport
from indexer.format.index import INDEX
from indexer.format.metadata import EROFS, image_key, load_index
from indexer.format.metadata import Part as Document
from indexer.format.names import name_key, parse_image, resolve
from indexer.format.profiles import load_profile
from tools.bench.rig import Rig

_CONNECTIONS = 6
_RANGE = 4 << 20


class LeanFetch:
    def __init__(self, rig: Rig, directory: str, image: str, pool: ThreadPoolExecutor, scratch: Path) -> None:
        store, self._ref = open_store(directory), parse_image(image)
        self._digest = resolve(store, self._ref)
        chunks, profile = load_index(store, self._digest).chunks, load_profile(store, self._digest)
        assert profile
        places = profile.places()
        self._sizes = {chunks.digest(chunk_id): chunks.sizes[chunk_id] for chunk_id in places}
        self._spans = gather((Part(chunks.digest(each), place) for each, place in places.items()), [_RANGE] * 64)
        self._url = f"{rig.reference_link.url}/{Path(directory).relative_to(rig.buckets)}"
        self._transport = Transport(str(rig.reference_link.bundle))
        self._pool, self._scratch = pool, scratch
        list(pool.map(self._get, [name_key(self._ref)] * _CONNECTIONS))

    def _get(self, key: str, **headers: str) -> memoryview:
        response = self._transport.send("GET", f"{self._url}/{key}", headers)
        try:
            body = memoryview(response.read(int(response.headers["Content-Length"])))
            response.read(1)  # A connection is used again only once its end has been seen.
            return body
        finally:
            response.close()

    def metadata(self) -> None:
        """Fetch the name, and then all that it takes to mount the image."""

        def take(part: Document) -> None:
            data = bytes(self._get(image_key(self._digest, part)))
            if part == "index":
                digest_of(INDEX.unseal(data, part))
            elif part == "erofs":
                digest_of(data := EROFS.unseal(data, part))
            (self._scratch / part).write_bytes(data)

        self._get(name_key(self._ref))
        list(self._pool.map(take, get_args(Document)))

    def begin_chunks(self) -> list[Future[None]]:
        return [self._pool.submit(self._take_span, span) for span in self._spans]

    def _take_span(self, span: Span) -> None:
        body = self._get(pack_key(span.pack), Range=f"bytes={span.start}-{span.start + span.size - 1}")
        with (self._scratch / f"{span.pack.hex()}-{span.start}").open("wb", buffering=0) as file:
            for digest, location in span.parts:
                stored = body[location.offset - span.start :][: location.length]
                os.write(file.fileno(), decode_chunk(stored, digest, self._sizes[digest]))


@contextmanager
def lean_fetch(rig: Rig, directory: str, image: str) -> Iterator[LeanFetch]:
    """Give one that is connected, and has fetched nothing."""
    with rig.scratch() as scratch, ThreadPoolExecutor(_CONNECTIONS) as pool:
        yield LeanFetch(rig, directory, image, pool, scratch)
