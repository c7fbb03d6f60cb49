import os

import pytest

from cache_tiers.stores.directory import DirectoryStore


@pytest.fixture
def pack_reads(monkeypatch):
    """The size of each piece that this process reads from the packs of a directory store."""
    sizes, stream = [], DirectoryStore.stream

    def counted(self, key, *args):
        for piece in stream(self, key, *args):
            sizes.extend([len(piece)] * key.startswith("packs/"))
            yield piece

    monkeypatch.setattr(DirectoryStore, "stream", counted)
    return sizes


@pytest.fixture(autouse=True)
def _no_fsync(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
