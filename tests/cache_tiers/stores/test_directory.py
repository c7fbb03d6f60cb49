import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from cache_tiers.errors import Damaged, Error
from cache_tiers.stores.base import NoStore
from cache_tiers.stores.opener import open_store


def test_a_missing_directory_is_named_and_made_only_by_a_write(tmp_path):
    store = open_store(f"file://{tmp_path}/a%20b/store")
    for call in (store.get, store.stat, lambda key: list(store.list(""))):
        with pytest.raises(NoStore, match="a b/store does not exist"):
            call("a")
    assert os.listdir(tmp_path) == []
    store.put("a", b"1")
    assert (tmp_path / "a b/store/a").read_bytes() == b"1"


def test_a_file_is_not_a_store(tmp_path):
    (tmp_path / "file").touch()
    store = open_store(str(tmp_path / "file"))
    for call in (store.get, lambda key: store.put(key, b""), lambda key: list(store.list(""))):
        with pytest.raises(Error, match="is not a directory"):
            call("a")


def test_symlinks_are_not_followed_and_a_fifo_does_not_block(tmp_path):
    outside, inside = tmp_path / "outside", tmp_path / "store"
    outside.mkdir()
    inside.mkdir()
    (outside / "private").write_text("private")
    (inside / "folder").symlink_to(outside)
    (inside / "file").symlink_to(outside / "private")
    os.mkfifo(inside / "fifo")
    store = open_store(str(inside))
    for key in ("folder/private", "file", "fifo"):
        with pytest.raises(Damaged):
            store.get(key)
    for call in (store.delete, lambda key: store.put(key, b""), lambda key: list(store.list("folder/"))):
        with pytest.raises(Damaged):
            call("folder/private")
    store.put("file", b"new")
    assert [(path.name, path.read_text()) for path in outside.iterdir()] == [("private", "private")]
    assert list(store.list("tmp/")) == []


@pytest.mark.root
def test_what_root_writes_belongs_to_the_stores_owner(tmp_path):
    os.chown(tmp_path, 1234, 5678)
    open_store(str(tmp_path)).put("a/b/c", b"1")
    assert {(path.stat().st_uid, path.stat().st_gid) for path in tmp_path.rglob("*")} == {(1234, 5678)}


def test_deletes_remove_empty_folders_without_failing_a_write(tmp_path):
    store = open_store(str(tmp_path), retry=False)

    def churn(number):
        store.put(f"a/b/c/{number}", b"1")
        store.delete(f"a/b/c/{number}")

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(churn, range(100)))
    assert os.listdir(tmp_path / "a") == []
