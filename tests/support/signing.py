"""Signing keys, and the objects that someone who can write a store would put there."""

import contextlib
import os
from typing import NamedTuple
from unittest import mock

from indexer.format import keys
from indexer.format.names import parse_image
from indexer.ingest.pipeline import index_source
from indexer.sources.base import Layer
from indexer.sources.opener import SourceOptions, open_source


class Key(NamedTuple):
    secret: str
    public: str

    @classmethod
    def new(cls):
        secret, public = keys.new_key()
        return cls(secret, keys.public_pem(public))


@contextlib.contextmanager
def holding(key=None, trust=()):
    """Within the block, this process has this signing key and trusts these keys, and has no others."""
    settings = {keys.SIGNING_KEY: key.secret if key else "", keys.TRUST: "".join(each.public for each in trust)}
    with mock.patch.dict(os.environ, settings):
        yield


class _Impostor(Layer):
    def __init__(self, real, other):
        self.label, self.size, self.diff_id, self.blob_digest = real.label, real.size, real.diff_id, real.blob_digest
        self._other = other

    def entries(self, advance):
        return self._other.entries(advance)


def forge(store, real, other, name, key=None, **options):
    """Fill a store with an image that has the digests of the source `real`, and the files of the source `other`."""
    with holding(key), open_source(real, SourceOptions()) as source, open_source(other, SourceOptions()) as files:
        [image] = source.images
        image.layers = list(map(_Impostor, image.layers, files.images[0].layers))
        index_source(store, source, parse_image(name), warn=print, **options)


def objects(store, *prefixes):
    return {info.key: store.get(info.key) for prefix in prefixes or [""] for info in store.list(prefix)}


def plant(store, forged, *prefixes):
    """Copy the forged store's files, which nothing points to yet, and its records under these prefixes."""
    for key, data in objects(forged, "packs/", "images/", *prefixes).items():
        store.put(key, data)
