"""The cache on a file system with fs-verity, which not every kernel has. tools/try-kernels runs this."""

import os

import pytest

from cache_tiers.counters import Counters
from cache_tiers.digest import digest_of
from cache_tiers.disk import recovery
from cache_tiers.disk.scrub import Scrub
from cache_tiers.disk.tier import Disk
from tests.support.tiers import Needs


def loaded(root):
    recovery.load(disk := Disk(root, 10_000_000, Needs(), Counters()))
    return disk


def test_a_file_that_was_checked_cannot_be_changed_and_can_be_evicted(tmp_path):
    disk, data = loaded(tmp_path), os.urandom(100_000)
    scrub, digest = Scrub(disk), digest_of(data)
    disk.write_file(digest, len(data), [data])
    scrub.note_synced(recovery.sync(disk))
    scrub.advance(60)
    with pytest.raises(PermissionError):
        os.truncate(disk.path(digest), 10)
    disk.touch(digest)
    recovery.save_recency(disk)

    scrub = Scrub(disk := loaded(tmp_path))
    assert not disk.suspects
    scrub.begin()
    scrub.advance(60)
    assert disk.read(digest) == data
    assert disk.evict(0) and not os.path.exists(disk.path(digest))
