import errno
import os
import pickle
import random
from pathlib import Path

import fsspec
import numpy
import pytest
import safetensors.numpy
from fsspec.implementations.local import LocalFileSystem
from fsspec.tests import abstract

import casfs
from cache_tiers.stores.directory import DirectoryStore
from indexer.gc.collect import collect
from tests.support.indexing import MIB, noise
from tests.support.layers import device, directory, file, layer, oci_image, symlink
from tests.support.node import casfs as command

LARGE = noise(2 * MIB)
BYTECODE = b"\xa7\r\r\n" + bytes(4) + b"timesize\xe3" + b"bytecode" * 20
TENSORS = safetensors.numpy.save({"w": numpy.arange(6.0)})
IMAGE = "host:5000/team/app:1"
TREE = [
    file("data/large", LARGE),
    file("data/a.pyc", BYTECODE),
    file("data/empty"),
    file("data/tool", "#!", mode=0o4750),
    file("data/sub/\udcff", "not UTF-8"),
    symlink("data/up", "../../../data"),
    symlink("data/weights", "/blobs/w"),
    device("data/null", 1, 3),
    file("blobs/w", TENSORS),
    symlink("host", "/etc/passwd"),
    symlink("loop", "loop"),
    directory("empty"),
]


@pytest.fixture
def store(tmp_path):
    store = casfs.Store(tmp_path / "store")
    store.index(oci_image(tmp_path / "img", layer(*TREE)), IMAGE)
    return store


class _Filled(casfs.FileSystem):
    """fsspec's tests fill the file system that they read. Here that writes a folder, which is indexed before a read."""

    def __init__(self, home):
        super().__init__(home / "store")
        self._home, self._stale = home, True
        (home / "folder").mkdir()
        for name in ("mkdir", "makedirs", "touch", "pipe", "rm"):
            setattr(self, name, self._writing(getattr(LocalFileSystem(auto_mkdir=True), name)))

    def _writing(self, write):
        def written(path, **options):
            self._stale = True
            write(f"{self._home}/folder{path.removeprefix('app:')}", **options)

        return written

    def _locate(self, path, **options):
        if self._stale:
            casfs.Store(self._home / "store").index(f"path:{self._home}/folder", "app")
            self._readers, self._stale = {}, False
        return super()._locate(path, **options)


class TestFsspecGet(abstract.AbstractGetTests, abstract.AbstractFixtures):
    """The other abstract tests (copy, put, pipe and exclusive open) are all of writes."""

    @pytest.fixture
    def fs(self, tmp_path_factory):
        return _Filled(tmp_path_factory.mktemp("fs"))

    @pytest.fixture
    def fs_path(self):
        return "app:/work"

    @pytest.fixture(autouse=True)
    def _work(self, fs, fs_path):
        fs.mkdir(fs_path)


def test_any_range_of_a_file_is_right(store):
    files, chance = casfs.FileSystem(store), random.Random(0)
    for name, data in {"large": LARGE, "a.pyc": BYTECODE, "empty": b""}.items():
        with files.open(f"{IMAGE}:/data/{name}", block_size=1000) as opened:
            for _ in range(30):
                start, end = (chance.randint(-len(data) - 3, len(data) + 3) for _ in range(2))
                assert files.cat_file(opened.path, start, end) == data[start:end]
                opened.seek(abs(start))
                assert opened.read(20) == data[abs(start) :][:20]


def test_urls_name_an_image_and_a_path(store, monkeypatch):
    fsspec.register_implementation("casfs", casfs.FileSystem, clobber=True)
    digest = store.tag(IMAGE, "app:5000")["platforms"].popitem()[1]
    monkeypatch.setenv("CASFS_STORE", store.url)
    for url in (f"{IMAGE}:/data/weights", "app:5000/data/up/weights", f"x@{digest}:/blobs/../blobs//w"):
        with fsspec.open(f"casfs://{url}") as opened:
            assert list(safetensors.numpy.load(opened.read())["w"]) == [0, 1, 2, 3, 4, 5]
    files = pickle.loads(pickle.dumps(casfs.FileSystem(store)))
    assert files.glob("casfs://app:5000/**/w*") == ["app:5000:/blobs/w", "app:5000:/data/weights"]
    assert files.ls(f"{IMAGE}:/empty") == []
    assert files.modified(f"{IMAGE}:/blobs/w").timestamp() == pytest.approx(files.info(f"{IMAGE}:/blobs/w")["mtime"])
    assert files.isdir(f"{IMAGE}:") and not files.exists("absent:/a")


@pytest.mark.parametrize(
    ("path", "mode", "number"),
    [
        ("host", "rb", errno.ENOENT),
        ("loop", "rb", errno.ELOOP),
        ("data", "rb", errno.EISDIR),
        ("data/empty/x", "rb", errno.ENOTDIR),
        ("data/null", "rb", errno.EINVAL),
        ("data/empty", "wb", errno.EROFS),
    ],
)
def test_a_wrong_path_fails_as_on_a_mount(store, path, mode, number):
    with pytest.raises(OSError) as caught:
        casfs.FileSystem(store).open(f"{IMAGE}:/{path}", mode)
    assert (caught.value.errno, caught.value.filename) == (number, f"{IMAGE}:/{path}")


def test_an_open_image_follows_a_compaction_and_refuses_damage(store, tmp_path):
    store.index(oci_image(tmp_path / "img", layer(file("w", TENSORS))), IMAGE)
    files = casfs.FileSystem(store)
    assert files.size(f"{IMAGE}:/w") == len(TENSORS)
    assert [collect(DirectoryStore(store.url), grace=0).deleted.packs for _ in range(2)] == [0, 1]
    assert files.cat_file(f"{IMAGE}:/w") == TENSORS
    [pack] = Path(store.url).glob("packs/*/*")
    pack.write_bytes(pack.read_bytes()[:-1] + b"?")
    with pytest.raises(casfs.Damaged, match="casfs verify"):
        casfs.FileSystem(store, cache=False).cat_file(f"{IMAGE}:/w")
    with pytest.raises(casfs.NotFound, match="does not exist"):
        casfs.FileSystem(tmp_path / "mistyped").exists(f"{IMAGE}:/w")


@pytest.mark.slow
def test_cat_and_cp(store, tmp_path):
    def run(*args, **options):
        return command(*args, "--store", store.url, cwd=tmp_path, **options)

    assert run("cat", IMAGE, "data/large", text=False).stdout == LARGE
    run("cp", f"{IMAGE}:data/weights", "one")
    assert (tmp_path / "one").read_bytes() == TENSORS
    assert "no directory new" in run("cp", f"{IMAGE}:/data/empty", "new/", check=False).stderr
    assert "left out" in run("cp", f"{IMAGE}:/data", ".").stderr
    data = tmp_path / "data"
    assert sorted(os.listdir(data)) == ["a.pyc", "empty", "large", "sub", "tool", "up", "weights"]
    assert (data / "sub/\udcff").read_text() == "not UTF-8"
    assert ((data / "tool").stat().st_mode, os.readlink(data / "weights")) == (0o100750, "/blobs/w")
    (data / "sub").rename(tmp_path / "outside")
    (data / "sub").symlink_to(tmp_path / "outside")
    assert "is a symlink" in run("cp", f"{IMAGE}:/data", ".", check=False).stderr


def test_a_forked_process_reads_through_a_store_of_its_own(store, monkeypatch):
    files, readers, stream = casfs.FileSystem(store, cache=False), [], DirectoryStore.stream
    monkeypatch.setattr(DirectoryStore, "stream", lambda self, *args: readers.append(self) or stream(self, *args))
    files.cat_file(f"{IMAGE}:/blobs/w")
    parent = readers[-1]
    monkeypatch.setattr(os, "getpid", lambda: -1)
    assert files.cat_file(f"{IMAGE}:/blobs/w") == TENSORS
    assert readers[-1] is not parent


def test_a_pickle_keeps_its_store(store, monkeypatch):
    monkeypatch.setenv("CASFS_STORE", store.url)
    pickled = pickle.dumps(casfs.FileSystem())
    monkeypatch.setenv("CASFS_STORE", f"{store.url}-other")
    assert pickle.loads(pickled).cat_file(f"{IMAGE}:/blobs/w") == TENSORS
    assert pickle.loads(pickle.dumps(casfs.Store("s3://bucket/a"))).url == "s3://bucket/a"


def test_a_pickled_copy_reads_the_same_image_after_the_tag_moves(store, tmp_path):
    files = casfs.FileSystem(store)
    files.ls(f"{IMAGE}:/data")
    pickled = pickle.dumps(files)
    store.index(oci_image(tmp_path / "next", layer(file("blobs/w", "next"))), IMAGE)
    with pickle.loads(pickled).open(f"{IMAGE}:/blobs/w") as opened:
        assert opened.read() == TENSORS
