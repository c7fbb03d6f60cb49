"""An outage is never taken for the store's answer, whatever it looks like."""

import errno
import os
import shutil
import stat

import pytest

from cache_tiers.errors import NotFound, Unavailable
from cache_tiers.stores.base import NoStore
from cache_tiers.stores.opener import open_store

PAGES = [
    b"<!DOCTYPE html>\n<html><body><h1>Back soon</h1><br></body></html>",
    b"\xef\xbb\xbf\r\n<html><body>Please log in</body></html>",
]


@pytest.mark.parametrize("page", PAGES)
@pytest.mark.parametrize("url", ["{server}", "s3://bucket", "az://bucket", "gs://bucket"])
def test_a_web_page_sent_with_200(mocked, url, page):
    headers = {"Content-Type": "text/html; charset=utf-8", "Last-Modified": "Mon, 01 Jan 2024 00:00:00 GMT"}
    store = mocked(lambda request: (200, page, headers), url)
    calls = [store.get, store.get, store.stat, lambda key: store.get(key, 3, 5), lambda key: store.get(key, 900, 5)]
    if url != "{server}":
        calls += [store.delete, lambda key: store.put(key, b"1"), lambda key: next(store.list(key))]
    for call in calls:
        with pytest.raises(Unavailable, match=r"web page|is incomplete"):
            call("a")


@pytest.mark.parametrize("url", ["{server}", "s3://bucket"])
def test_an_object_that_is_only_labelled_as_html_is_read(mocked, url):
    data = b'{"tag": "index.html"}' * 50
    headers = {"Content-Type": "text/html", "Last-Modified": "Mon, 01 Jan 2024 00:00:00 GMT"}
    store = mocked(lambda request: (200, data, headers), url)
    assert (store.get("a"), store.get("a", 3, 400), store.stat("a").size) == (data, data[3:403], len(data))


@pytest.mark.parametrize("left", [None, [], ["lost+found", ".keep"]])
def test_a_share_that_is_not_mounted(tmp_path, left):
    path = tmp_path / "store"
    open_store(str(path)).put("names/a", b"1")
    store = open_store(str(path), retry=False)
    assert store.get("names/a") == b"1"
    path.rename(tmp_path / "away")
    if left is not None:
        path.mkdir()
        for name in left:
            (path / name).mkdir()
    for call in (store.get, store.stat, store.delete, lambda key: store.put(key, b""), lambda _: list(store.list(""))):
        with pytest.raises(Unavailable, match="check that its share is mounted"):
            call("names/a")
    with pytest.raises(NoStore):
        open_store(str(path)).get("names/a")
    shutil.rmtree(path, ignore_errors=True)
    (tmp_path / "away").rename(path)
    store.delete("names/a")
    with pytest.raises(NotFound) as caught:
        store.get("names/a")
    assert type(caught.value) is NotFound


def test_a_share_that_goes_during_a_listing(tmp_path, monkeypatch):
    path = tmp_path / "store"
    for key in ("names/a/1", "names/b/1"):
        open_store(str(path)).put(key, b"1")
    listdir = os.listdir

    def list_then_unmount(folder):
        if (names := listdir(folder)) == ["1"]:
            path.rename(tmp_path / "away")
            path.mkdir()
        return names

    monkeypatch.setattr(os, "listdir", list_then_unmount)
    with pytest.raises(Unavailable):
        next(open_store(str(path), retry=False).list("names/"))


@pytest.mark.parametrize("number", [errno.EINVAL, errno.ENOTSUP, errno.EIO])
def test_a_file_system_that_cannot_sync_a_directory(tmp_path, monkeypatch, number):
    def fsync(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(number, os.strerror(number))

    monkeypatch.setattr(os, "fsync", fsync)
    store = open_store(str(tmp_path), retry=False)
    if number == errno.EIO:
        with pytest.raises(Unavailable, match="Input/output error"):
            store.put("a/b", b"1")
        return
    store.put("a/b", b"1")
    assert store.get("a/b") == b"1"
    store.delete("a/b")
    assert not store.exists("a/b")
