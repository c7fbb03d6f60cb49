"""Indexing in the test's own process, into a store that notes each request, and reading the result back."""

import random

from cache_tiers.packs import decode_chunk, pack_key
from cache_tiers.stores.directory import DirectoryStore
from indexer.format.metadata import load_index, load_locations
from indexer.format.names import parse_image, resolve
from indexer.ingest.pipeline import index_source
from indexer.sources.opener import SourceOptions, open_source

MIB = 1 << 20


def noise(size, seed=0):
    """Bytes that do not compress."""
    return random.Random(seed).randbytes(size)


class WatchedStore(DirectoryStore):
    """`before_put(key)` runs ahead of each write, and may raise."""

    def __init__(self, path):
        super().__init__(path)
        self.requests = []
        self.before_put = lambda key: None

    def stream(self, key, start=0, length=None):
        self.requests.append(("get", key))
        return super().stream(key, start, length)

    def put(self, key, data):
        self.before_put(key)
        super().put(key, data)
        self.requests.append(("put", key))

    def stat(self, key):
        self.requests.append(("stat", key))
        return super().stat(key)

    def list(self, prefix):
        self.requests.append(("list", prefix))
        return super().list(prefix)

    def under(self, prefix):
        """Return the keys stored under a prefix."""
        return [info.key for info in super().list(prefix)]

    def asked(self, verb):
        return [key for made, key in self.requests if made == verb]


def index_into(store, source, name="app", **options):
    """Return the index digest and the summary."""
    with open_source(source, SourceOptions()) as opened:
        digests, summary = index_source(store, opened, parse_image(name), warn=print, **options)
    [digest] = digests.values()
    return digest, summary


def load_image(store, name="app", platform=None):
    index = load_index(store, resolve(store, parse_image(name), platform))
    return index, load_locations(store, index)


def read_files(store, index, locations):
    """Return the bytes of every file that is not empty, by path, with each chunk checked."""

    def chunk(chunk_id):
        pack, offset, length, _ = locations[chunk_id]
        return decode_chunk(
            store.get(pack_key(pack), offset, length), index.chunks.digest(chunk_id), index.chunks.sizes[chunk_id]
        )

    file_ids = {path.decode()[1:]: index.content_of(index.inode(number)) for path, number in index.walk()}
    contents = {path: index.content(file_id) for path, file_id in file_ids.items() if file_id is not None}
    return {path: content.head + b"".join(map(chunk, content.chunk_ids)) for path, content in contents.items()}


def files_of(store, name="app", platform=None):
    return read_files(store, *load_image(store, name, platform))
