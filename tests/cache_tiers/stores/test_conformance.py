"""What every store promises."""

import random
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from cache_tiers.errors import Damaged, Error, NotFound
from cache_tiers.stores.base import PIECE

DATA = random.Random(1).randbytes(3 * PIECE + 17)


def test_reads(reader_and_writer):
    store, writer = reader_and_writer
    writer.put("packs/a", DATA)
    assert store.get("packs/a") == DATA
    for start, length in [(0, 1), (5, 0), (1, PIECE), (PIECE - 1, PIECE + 2), (len(DATA) - 1, 1), (0, len(DATA))]:
        assert store.get("packs/a", start, length) == DATA[start : start + length]
    assert store.get("packs/a", 1000) == DATA[1000:]
    pieces = list(store.stream("packs/a"))
    assert len(pieces) > 1 and all(pieces) and b"".join(pieces) == DATA
    info = store.stat("packs/a")
    assert (info.key, info.size) == ("packs/a", len(DATA))
    assert abs(info.modified - time.time()) < 120


def test_a_range_past_the_end_is_damage_and_never_short_data(reader_and_writer):
    store, writer = reader_and_writer
    writer.put("a", b"0123456789")
    for start, length in [(5, 6), (10, 1), (500, 5)]:
        with pytest.raises(Damaged):
            store.get("a", start, length)


def test_empty_objects_and_odd_keys(reader_and_writer):
    store, writer = reader_and_writer
    for key in ["empty", "names/h~~5000~a/v1.0", "a%2Fb/c d+e", "x?y#z&=", "é/日本"]:
        data = b"" if key == "empty" else key.encode()
        writer.put(key, data)
        assert (store.get(key), store.stat(key).size) == (data, len(data))
        assert key in [info.key for info in writer.list("")]


def test_a_missing_key(reader_and_writer):
    store, writer = reader_and_writer
    writer.put("a/b", b"1")
    for _ in range(2):
        for call in (store.get, store.stat, lambda key: store.get(key, 3, 4)):
            with pytest.raises(NotFound, match="a/c"):
                call("a/c")
        assert store.get("a/b") == b"1"


def test_no_key_leaves_the_store(reader_and_writer):
    store, writer = reader_and_writer
    for key in ["../x", "a/../../x", "/etc/passwd", "a//b", "a/.", "..", "", "a\0b", "a/"]:
        for call in (store.get, store.stat, writer.delete, lambda key: writer.put(key, b"")):
            with pytest.raises(Error, match="not a key"):
                call(key)


def test_many_threads_and_abandoned_streams(reader_and_writer):
    store, writer = reader_and_writer
    writer.put("a", DATA)

    def read(start):
        abandoned = store.stream("a")
        next(abandoned)
        abandoned.close()
        return store.get("a", start, 1000) == DATA[start : start + 1000]

    with ThreadPoolExecutor(64) as pool:
        assert all(pool.map(read, range(64)))


def test_listing_and_deleting(store):
    for key in ["a/b/c", "a/d", "ab/e", "f"]:
        store.put(key, key.encode())
    assert {(info.key, info.size) for info in store.list("a/")} == {("a/b/c", 5), ("a/d", 3)}
    assert list(store.list("none/")) == []
    for key in ["a/b/c", "a/b/c", "never/there"]:
        store.delete(key)
    assert sorted(info.key for info in store.list("")) == ["a/d", "ab/e", "f"]
    with pytest.raises(NotFound):
        store.get("a/b/c")


def test_a_put_replaces_the_object_whole(store):
    versions = [bytes([number]) * (50_000 + number) for number in range(8)]
    store.put("a", versions[0])

    def write_then_read(data):
        store.put("a", data)
        return store.get("a")

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(write_then_read, versions * 2)) <= set(versions)
    assert [info.key for info in store.list("")] == ["a"]
