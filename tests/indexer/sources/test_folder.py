import os
import socket
import stat

import pytest

from cache_tiers.errors import Error, NotFound
from indexer.entries import Kind
from tests.indexer.sources.reading import SourceOptions, describe, open_source, read_source, read_tar, run


def test_a_folder_reads_as_its_tar_does(short_path):
    root = short_path
    (root / "d").mkdir()
    for name in ("z", "a", "d/\udcff"):
        (root / name).write_bytes(os.fsencode(name) * 100_000)
    (root / "empty").touch()
    os.chown(root / "z", 12, 34)
    os.chmod(root / "z", 0o4711)
    os.link(root / "a", root / "d/link")
    os.symlink("/nowhere", root / "s")
    os.mkfifo(root / "p")
    os.mknod(root / "null", stat.S_IFCHR | 0o666, os.makedev(1, 3))
    os.setxattr(root / "z", "user.a", b"\0\xff")
    (found,) = read_source(f"path:{root}")
    assert found == read_tar(run("tar", "-c", "--format=pax", "--xattrs", "--sort=name", "-C", root, "."))
    assert [entry.target for entry, _ in found if entry.kind == Kind.HARDLINK] == [b"a"]


def test_sockets_are_skipped_and_nothing_is_a_whiteout(short_path):
    (short_path / ".wh.x").touch()
    with socket.socket(socket.AF_UNIX) as server:
        server.bind(str(short_path / "sock"))
    warnings = []
    (found,) = read_source(f"path:{short_path}", warn=warnings.append)
    assert [(entry.path, entry.kind) for entry, _ in found] == [(b"", Kind.DIRECTORY), (b".wh.x", Kind.FILE)]
    assert warnings == [f"skipping the socket 'sock' in folder {short_path}"]


@pytest.mark.parametrize("changed", [b"1", b"4321", b"123456"])
def test_a_file_that_changes_is_an_error(tmp_path, changed):
    (tmp_path / "f").write_bytes(b"1234")
    os.utime(tmp_path / "f", (1, 1))
    with open_source(f"path:{tmp_path}", SourceOptions()) as source, pytest.raises(Error, match="changed while"):
        for _, body in source.images[0].layers[0].entries(lambda count: None):
            if body:
                (tmp_path / "f").write_bytes(changed)
                body.read(100)


def test_the_name_is_the_last_component(tmp_path):
    (tmp_path / "weights").mkdir()
    assert describe(f"path:{tmp_path}/weights/") == describe("path:~/weights") == ("weights", ["any"])
    with pytest.raises(NotFound, match="not a folder"):
        describe(f"path:{tmp_path}/missing")
