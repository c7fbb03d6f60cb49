from concurrent.futures import ThreadPoolExecutor

from cache_tiers.stores.opener import open_store
from indexer.format import checkpoints
from indexer.format.checkpoints import Checkpoint, Launch, Machine

IMAGE = bytes(32)


def checkpoint(number, created=1.0):
    launch = Launch("runc", [str(number)], {}, "/", "", [], "")
    return Checkpoint(IMAGE, "app", launch, Machine("1", "x86_64", [], [], ""), bytes([number]) * 32, 1, created)


def test_concurrent_writers_lose_no_checkpoint(tmp_path):
    store = open_store(str(tmp_path))
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda number: checkpoints.publish_checkpoint(store, checkpoint(number), b""), range(8)))
    named = checkpoints.images_named_by(store, checkpoints.catalog_key(IMAGE))
    assert sorted(named) == [bytes([number]) * 32 for number in range(8)]


def test_the_same_launch_replaces_and_removal_leaves_nothing(tmp_path):
    store = open_store(str(tmp_path))
    for created in (1.0, 2.0):
        checkpoints.publish_checkpoint(store, checkpoint(1, created), b"")
    assert checkpoints.checkpoints_of(store, IMAGE) == [checkpoint(1, 2.0)]
    checkpoints.remove_checkpoint(store, IMAGE, checkpoint(1).id)
    assert not list(store.list(checkpoints.PREFIX))
