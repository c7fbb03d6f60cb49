"""Small stores for gc and verify, and a way to act between any two of a store's operations."""

import itertools
import os
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from cache_tiers.stores.directory import DirectoryStore
from indexer.format import checkpoints, names, profiles
from indexer.format.checkpoint_keys import CheckpointKeys
from indexer.format.metadata import image_key, load_index, load_locations
from indexer.format.profile_reads import Read
from indexer.ingest.pipeline import index_source, store_image
from indexer.profiles.publish import add_reads, set_lineage
from indexer.repair.verify import Verifier
from indexer.sources.opener import SourceOptions, open_source

DAY = 24 * 3600


def noise(seed, size=20_000):
    return random.Random(seed).randbytes(size)


def add_image(store, source, name, **options):
    with open_source(source, SourceOptions()) as opened:
        digests, _ = index_source(store, opened, names.parse_image(name), warn=print, **options)
    [digest] = digests.values()
    return digest


def _publish_profile(store, digest, paths):
    index = load_index(store, digest)
    reads = [Read(path, 0, 1 << 20) for path in paths]
    profile, _ = add_reads(store, index, load_locations(store, index), reads, ["app", "--serve"])
    return profile


def add_profile(store, digest, name, *paths):
    _publish_profile(store, digest, paths)
    set_lineage(store, name, load_index(store, digest))


def add_checkpoint(store, digest, source, *paths):
    """Publish a checkpoint whose saved files are `source`, and whose restore reads `paths`. Return its record."""
    with open_source(source, SourceOptions()) as opened:
        files = store_image(store, opened.images[0], warn=print).index
    launch = checkpoints.Launch("runsc", ["app"], {"A": "1"}, "/", "0:0", [("/data", "/data", True)], "")
    machine = checkpoints.Machine("1.0", "x86_64", ["sse2"], [], "")
    saved = checkpoints.Checkpoint(
        digest, "app:latest", launch, machine, files.digest, files.tables.size, 1e9, id="a" * 12
    )
    record = CheckpointKeys([bytes(32)]).encrypt(saved)
    profile = _publish_profile(store, digest, paths)
    store.delete(image_key(digest, "profile"))
    checkpoints.publish_checkpoint(store, record, profiles.PROFILE.encode(profile))
    return record


def problems(store, *digests):
    """What verify finds in these images, or in all named ones."""
    with ThreadPoolExecutor(2) as pool:
        verifier = Verifier(store, pool)
        verifier.check({digest: ["image"] for digest in digests} or verifier.names(), lambda label: None)
    return verifier.problems


def keys(store, prefix=""):
    return {info.key for info in store.list(prefix)}


def age(store, days):
    """Let time pass for everything in a directory store."""
    for info in store.list(""):
        os.utime(Path(store.url, info.key), (time.time(), info.modified - days * DAY))


class Interrupted(DirectoryStore):
    """Calls `action` once, just before operation number `step`. Other operations wait meanwhile."""

    def __init__(self, path, step, action):
        super().__init__(path)
        self.happened = False
        self._steps = itertools.count(step, -1)
        self._action = action
        self._lock = threading.Lock()
        for name in ("get", "put", "delete", "stat", "list"):
            setattr(self, name, self._counted(getattr(self, name)))

    def _counted(self, operation):
        def counted(*arguments):
            with self._lock:
                if next(self._steps) == 0:
                    self.happened = True
                    self._action()
                return operation(*arguments)

        return counted
