import os
import subprocess
import sys
from pathlib import Path

import diskcache
import pytest

import casfs
from tests.support.indexing import MIB, noise
from tests.support.layers import file, layer, oci_image
from tools import servers
from tools.faults import faulty_proxy

DATA = noise(16 * MIB)
PATH = "data:/table"


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    home = tmp_path_factory.mktemp("data")
    store = casfs.Store(home / "store")
    store.index(oci_image(home / "source", layer(file("table", DATA)), compression=None), "data")
    return store


@pytest.fixture
def chunks():
    return Path(os.environ["CASFS_DOWNLOAD_DIR"], "chunks-v1")


def test_a_reader_that_jumps_fetches_only_the_chunks_that_it_touches(store, pack_reads):
    with casfs.FileSystem(store, cache=False).open(PATH) as opened:
        assert opened.read(8) == DATA[:8]
        assert sum(pack_reads) <= MIB // 2
        for start in range(MIB, len(DATA), 4 * MIB):  # As for one column of a table with four row groups.
            opened.seek(start)
            assert opened.read(MIB // 2) == DATA[start:][: MIB // 2]
    assert sum(pack_reads) < 4 * MIB


def test_small_sequential_reads_take_few_requests_and_nothing_twice(store, pack_reads, monkeypatch):
    files, requests = casfs.FileSystem(store, cache=False), []
    get = type(store._store).get
    monkeypatch.setattr(type(store._store), "get", lambda *args: requests.append(args) or get(*args))
    with files.open(PATH) as opened:
        assert b"".join(iter(lambda: opened.read(10_000), b"")) == DATA
    assert (sum(pack_reads), len(requests) < 25) == (len(DATA), True)


def test_a_second_reader_fetches_nothing(store, pack_reads):
    casfs.FileSystem(store).cat_file(PATH)
    pack_reads.clear()
    assert (casfs.FileSystem(store).cat_file(PATH), pack_reads) == (DATA, [])


def test_four_processes_fetch_a_file_once(store, minio, s3_store):
    store.copy("data", s3_store)
    script = f"import casfs, sys; f = casfs.FileSystem({s3_store!r}); f.ls('data:'); print(flush=True); input()\n"
    script += f"sys.stdout.buffer.write(f.cat_file({PATH!r}))"
    with faulty_proxy(minio.port) as proxy:
        options = {"env": os.environ | servers.S3(proxy.port).env, "stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        started = [subprocess.Popen([sys.executable, "-c", script], bufsize=0, **options) for _ in range(4)]
        assert [each.stdout.readline() for each in started] == [b"\n"] * 4
        for each in started:
            each.stdin.write(b"\n")
        assert [each.communicate(timeout=60)[0] == DATA for each in started] == [True] * 4
        assert proxy.bytes_sent <= len(DATA) * 1.02


class _Makes:
    def __init__(self, path):
        self._path = path

    def __reduce__(self):
        return os.mkdir, (self._path,)


def test_wrong_bytes_and_pickles_in_the_cache_are_misses(store, chunks, tmp_path, pack_reads):
    casfs.FileSystem(store).cat_file(PATH, 0, 2 * MIB)
    with diskcache.Cache(chunks) as cache:
        first, second, *_ = cache
        cache[first], cache[second] = bytes(len(cache[first])), _Makes(tmp_path / "unpickled")
    for fetches in True, False:
        pack_reads.clear()
        assert casfs.FileSystem(store).cat_file(PATH, 0, 2 * MIB) == DATA[: 2 * MIB]
        assert bool(pack_reads) == fetches
    assert not (tmp_path / "unpickled").exists()


def test_a_damaged_database_is_made_anew(store, chunks, pack_reads):
    chunks.mkdir(parents=True)
    (chunks / "cache.db").write_bytes(noise(8192))
    assert casfs.FileSystem(store).cat_file(PATH, 0, MIB) == DATA[:MIB]
    pack_reads.clear()
    assert (casfs.FileSystem(store).cat_file(PATH, 0, MIB), pack_reads) == (DATA[:MIB], [])


def test_reads_go_on_where_there_can_be_no_cache(store, monkeypatch, caplog):
    monkeypatch.setenv("CASFS_DOWNLOAD_DIR", "/dev/null/cache")
    assert casfs.FileSystem(store).cat_file(PATH, 0, MIB) == DATA[:MIB]
    assert caplog.text.count("set CASFS_DOWNLOAD_DIR") == 1


def test_the_cache_is_bounded(store, chunks, monkeypatch):
    monkeypatch.setenv("CASFS_CHUNK_CACHE_SIZE", "4MiB")
    assert casfs.FileSystem(store).cat_file(PATH) == DATA
    assert MIB < sum(path.stat().st_size for path in chunks.rglob("*.val")) <= 4 * MIB
