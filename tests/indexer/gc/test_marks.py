"""gc beside writers: one side is stopped before each of its operations in turn, while the other side acts."""

import contextlib
import itertools
import shutil
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import pytest

from cache_tiers.errors import Error
from cache_tiers.stores.directory import DirectoryStore
from indexer.format import marker, names
from indexer.gc import leases, marks
from indexer.gc.collect import collect
from tests.support.layers import file, layer, oci_image
from tests.support.maintenance import Interrupted, add_image, age, keys, noise, problems
from tools.servers import wait_until

OLD = layer(file("old", noise(0)))
SOURCES = {
    "the same image": [OLD],
    "an image on the same layer": [OLD, layer(file("new", noise(1)))],
    "the same chunks in another layer": [layer(file("moved", noise(0)))],
}


@pytest.fixture
def dead(tmp_path):
    """A store whose only image has lost its name."""
    store = DirectoryStore(tmp_path / "dead")
    add_image(store, oci_image(tmp_path / "old", OLD), "old")
    names.remove_name(store, names.ImageRef("old"))
    return store


def copies(store):
    for step in itertools.count():
        yield step, DirectoryStore(shutil.copytree(store.url, f"{store.url}-{step}"))


def assert_whole(store):
    assert names.list_names(store) == [names.ImageRef("app")]
    assert not problems(store)


@pytest.mark.parametrize(("what", "marked"), [*((what, False) for what in SOURCES), ("the same image", True)])
def test_two_passes_at_any_point_of_an_indexer(dead, tmp_path, what, marked):
    source = oci_image(tmp_path / "new", *SOURCES[what])
    if marked:
        collect(dead, grace=0)
    for step, store in copies(dead):
        stopped = Interrupted(store.url, step, lambda store=store: [collect(store, grace=0) for _ in range(2)])
        add_image(stopped, source, "app")
        if not stopped.happened:
            break
        assert_whole(store)
    assert step > 15


@pytest.mark.parametrize("what", ["the same image", "an image on the same layer"])
def test_an_indexer_at_any_point_of_a_deleting_pass(dead, tmp_path, what, monkeypatch):
    source = oci_image(tmp_path / "new", *SOURCES[what])
    collect(dead, grace=0)
    idle, resume, runs = threading.Event(), threading.Event(), []
    monkeypatch.setattr(marks, "time", types.SimpleNamespace(sleep=lambda _: (idle.set(), resume.wait())))

    def index_as_far_as_it_goes():
        runs.append(pool.submit(add_image, store, source, "app"))
        runs[-1].add_done_callback(lambda _: idle.set())
        idle.wait()

    for step, store in copies(dead):
        idle.clear()
        resume.clear()
        stopped = Interrupted(store.url, step, index_as_far_as_it_goes)
        with ThreadPoolExecutor(1) as pool:
            try:
                collect(stopped, grace=0)
            finally:
                resume.set()
        if not stopped.happened:
            break
        runs[-1].result()
        assert_whole(store)
    assert step > 20


def test_a_pass_that_dies_at_any_point_is_finished_by_the_next(dead):
    def die():
        raise Error("killed")

    collect(dead, grace=0)
    for step, store in copies(dead):
        stopped = Interrupted(store.url, step, die)
        with contextlib.suppress(Error):
            collect(stopped, grace=0)
        if not stopped.happened:
            break
        age(store, 1)
        collect(store, grace=0)
        assert keys(store) == {marks.MARKS_KEY, marker.KEY}


def test_a_pass_that_fails_keeps_its_lease_until_its_other_deletions_have_ended(dead, monkeypatch):
    collect(dead, grace=0)
    begun, released, leased = threading.Event(), threading.Event(), []
    delete = dead.delete

    def uneven_delete(key):
        if key.endswith("/erofs"):
            begun.wait(10)
            raise Error("refused")
        if key.endswith("/index"):
            begun.set()
            leased.append(not released.wait(0.3))
        delete(key)
        if key.startswith(marks.COLLECTORS):
            released.set()

    monkeypatch.setattr(dead, "delete", uneven_delete)
    with pytest.raises(Error, match="refused"):
        collect(dead, grace=0)
    assert (leased, released.is_set()) == ([True], True)


def test_a_writer_says_why_it_waits(dead):
    collect(dead, grace=0)
    dead.put(collector := marks.COLLECTORS + "a" * 32, b"")
    said = []
    with marks.writing(dead, lambda message: (said.append(message), dead.delete(collector))) as writer:
        assert writer.claim(bytes(32), keys(dead, "layers/")) == []
    assert said == ["waiting for a running gc to end; if it was killed, for up to 10 minutes"]


def test_a_killed_writer_holds_gc_back_only_until_its_lease_expires(dead):
    dead.put(marks.WRITERS + "a" * 32, marks.WRITER.encode(marks.Claims(0)))
    assert [collect(dead, grace=0).deleted.objects for _ in range(2)] == [0, 0]
    age(dead, 1)
    assert collect(dead, grace=0).deleted.images == 1


def test_one_gc_runs_at_a_time(dead):
    with leases.Lease(dead, marks.COLLECTORS).held(b""), pytest.raises(Error, match="another gc is running"):
        collect(dead)
    assert keys(dead, "gc/") == set()


def test_neither_side_acts_on_a_lease_that_has_lapsed(dead, tmp_path, monkeypatch):
    collect(dead, grace=0)
    before = keys(dead)
    monkeypatch.setattr(leases, "TRUSTED", 0)
    with pytest.raises(Error, match="lost touch"):
        collect(dead, grace=0)
    assert keys(dead) == before
    with pytest.raises(Error, match="lost touch"):
        add_image(dead, oci_image(tmp_path / "new", OLD), "app")
    assert names.list_names(dead) == []


def test_a_lease_is_renewed_while_it_is_held(dead, monkeypatch):
    monkeypatch.setattr(leases, "RENEWAL", 0.01)
    lease = leases.Lease(dead, marks.WRITERS)
    with lease.held(b"1"):
        dead.delete(lease.key)
        wait_until(lambda: keys(dead, marks.WRITERS), "a renewal", 10)
    assert keys(dead, marks.WRITERS) == set()
