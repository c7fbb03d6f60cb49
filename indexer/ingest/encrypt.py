"""Stores a checkpoint's files, encrypted. `indexer.format.encrypted_files` describes the result."""

import collections
import contextlib
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from blake3 import blake3

from cache_tiers.digest import Digest, digest_of
from cache_tiers.packs import Location, decode_chunk
from cache_tiers.stores.base import Store
from indexer.build.image import build_image
from indexer.format import platforms
from indexer.format.encrypted_files import outer_config
from indexer.format.encryption import Cipher, new_key
from indexer.format.entries import CHUNK_REF, Content, Entry, Kind
from indexer.format.index import Index
from indexer.format.metadata import ImageDocuments, decode_erofs, load_chunks, load_erofs, load_index, load_locations
from indexer.gc.marks import Writer
from indexer.ingest import publish
from indexer.ingest.chunking import cut_file
from indexer.ingest.encoding import encode_batch
from indexer.ingest.layers import Built, ImageIngest
from indexer.ingest.summary import Progress
from indexer.repair.pack_check import PackChecker
from indexer.sources.base import Warn
from indexer.sources.folder import CONFIG, folder_source

_THREADS = 12
_BATCH_CHUNKS = 16
_BATCHES_AHEAD = 6


class PlainFiles(NamedTuple):
    tree: Index
    erofs: bytes
    read: Callable[[range], list[bytes]]
    """Returns the chunks with these IDs. Any thread may call it."""


class EncryptedFiles(NamedTuple):
    digest: Digest
    key: bytes
    bytes_added: int


def files_in_folder(folder: Path, warn: Warn) -> PlainFiles:
    """The folder must not change until its files are stored."""
    entries, places = [], dict[Digest, tuple[bytes, int]]()
    for entry, body in folder_source(folder, warn, private=True).images[0].layers[0].entries(lambda count: None):
        entries.append(entry)
        if body is not None:
            entry.content = cut_file(body, entry.size, lambda digest, chunk: None)
            offset = len(entry.content.head)
            for digest, size in entry.content.chunks():
                places.setdefault(digest, (entry.path, offset))
                offset += size
    documents = _build(entries, CONFIG, lambda chunk: Location(b"", 0, 0), warn)
    tree = Index.decode(documents.index_data, documents.digest)

    def read(chunk_id: int) -> bytes:
        path, offset = places[tree.chunks.digest(chunk_id)]
        with open(folder / os.fsdecode(path), "rb") as file:
            return os.pread(file.fileno(), tree.chunks.sizes[chunk_id], offset)

    return PlainFiles(tree, decode_erofs(documents.erofs_data, tree), lambda chunk_ids: list(map(read, chunk_ids)))


def files_in_store(store: Store, image: Digest) -> PlainFiles:
    tree = load_index(store, image)
    chunks, locations = tree.chunks, load_locations(store, tree)

    def read(chunk_ids: range) -> list[bytes]:
        stored: dict[int, bytes] = {}
        for pack in {locations[chunk_id].pack for chunk_id in chunk_ids}:
            stored |= load_chunks(
                store,
                chunks,
                {chunk_id: locations[chunk_id] for chunk_id in chunk_ids if locations[chunk_id].pack == pack},
            )
        return [
            decode_chunk(stored[chunk_id], chunks.digest(chunk_id), chunks.sizes[chunk_id]) for chunk_id in chunk_ids
        ]

    return PlainFiles(tree, load_erofs(store, tree), read)


def store_encrypted(store: Store, writer: Writer, files: PlainFiles, images: Iterable[Digest]) -> EncryptedFiles:
    """Chunks that these `images` hold are not stored again.

    No other image is searched. A writer of the store could add one with guesses at a secret, and see which is shared.
    """
    key = new_key()
    with contextlib.ExitStack() as stack:
        pool = ThreadPoolExecutor(_THREADS, thread_name_prefix="encrypt")
        stack.callback(pool.shutdown, wait=False, cancel_futures=True)
        ingest = _EncryptingIngest(store, pool, PackChecker(store, pool, writer.marked_packs), Progress())
        built = ingest.encrypt(files, Cipher(key), images)
        added = built.summary.bytes_added + publish.publish_built(store, pool, writer, built, None)
    return EncryptedFiles(built.index.digest, key, added)


def _build(entries: list[Entry], config: bytes, locate: Callable[[Digest], Location], warn: Warn) -> ImageDocuments:
    return build_image([entries], platform=platforms.ANY, config=config, diff_ids=[], locate=locate, warn=warn)


class _EncryptingIngest(ImageIngest):
    def encrypt(self, files: PlainFiles, cipher: Cipher, images: Iterable[Digest]) -> Built:
        """Every pack is in the store when this returns."""
        for image in images:
            self._finder.load(image)
        digests = map(files.tree.chunks.digest, range(len(files.tree.chunks)))
        shared = {digest: location for digest in digests if (location := self._finder.find(digest))}
        self.places.update(shared)
        whole, refs, size = blake3(), bytearray(), 0
        for digest, chunk in _outer_chunks(self._pool, files, cipher, shared):
            if digest not in shared:
                self._writer.add_encoded([(digest, chunk)])
            whole.update(chunk)
            refs += CHUNK_REF.pack(digest, len(chunk))
            size += len(chunk)
        self._writer.flush()
        content = Content(whole.digest(), size, b"", bytes(refs)) if size else None
        entry = Entry(b"encrypted", Kind.FILE, 0o600, size=size, content=content)
        config = outer_config(cipher, files.tree, files.erofs)
        return self._finish(_build([entry], config, self.places.__getitem__, lambda warning: None), [])


def _outer_chunks(
    pool: Executor, files: PlainFiles, cipher: Cipher, shared: dict[Digest, Location]
) -> Iterator[tuple[Digest, bytes]]:
    def convert(chunk_ids: range) -> list[tuple[Digest, bytes]]:
        chunks = dict(zip(map(files.tree.chunks.digest, chunk_ids), files.read(chunk_ids), strict=True))
        encoded = encode_batch([(digest, chunk) for digest, chunk in chunks.items() if digest not in shared])
        chunks |= {digest: cipher.encrypt(stored, digest) for digest, stored in encoded}
        return [(digest if digest in shared else digest_of(chunk), chunk) for digest, chunk in chunks.items()]

    chunk_ids = range(len(files.tree.chunks))
    coming = collections.deque[Future[list[tuple[Digest, bytes]]]]()
    for first in chunk_ids[::_BATCH_CHUNKS]:
        coming.append(pool.submit(convert, chunk_ids[first : first + _BATCH_CHUNKS]))
        if len(coming) > _BATCHES_AHEAD:
            yield from coming.popleft().result()
    for batch in coming:
        yield from batch.result()
