import os
import socket
import stat

import pytest

from cache_tiers.errors import Error, NotFound
from indexer.format.entries import Kind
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
    short_path.chmod(0o755)
    (short_path / ".wh.x").touch()
    with socket.socket(socket.AF_UNIX) as server:
        server.bind(str(short_path / "sock"))
    warnings = []
    (found,) = read_source(f"path:{short_path}", warn=warnings.append)
    assert [(entry.path, entry.kind) for entry, _ in found] == [(b"", Kind.DIRECTORY), (b".wh.x", Kind.FILE)]
    assert warnings == [f"skipping the socket 'sock' in folder {short_path}"]


def test_what_other_users_cannot_read_is_named_once(short_path):
    short_path.chmod(0o755)
    (short_path / "closed").mkdir(0o744)
    (short_path / "model.safetensors").touch(0o600)
    (short_path / "open").touch(0o644)
    warnings = []
    read_source(f"path:{short_path}", warn=warnings.append)
    assert [warning.partition(" in folder")[0] for warning in warnings] == [
        "only the owner or group can read 'closed' and 1 more"
    ]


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


def read_folder(path, **options):
    """Return what each path holds (bytes, or a kind and a link's target), and the warnings."""
    warnings = []
    (found,) = read_source(f"path:{path}", warn=warnings.append, **options)
    held = {entry.path.decode(): data or (entry.kind, entry.target) for entry, data in found if entry.path}
    return held, warnings


@pytest.fixture
def hub_cache(tmp_path):
    """As huggingface_hub lays it out: a snapshot is links to blobs."""
    model = tmp_path / "hub/models--org--name"
    (model / "blobs").mkdir(parents=True)
    (model / "snapshots/c1/sub").mkdir(parents=True)
    (model / "blobs/aa").write_bytes(b"weights")
    (model / "blobs/bb").write_bytes(b"config")
    (model / "snapshots/c1/model.bin").symlink_to("../../blobs/aa")
    (model / "snapshots/c1/sub/config.json").symlink_to("../../../blobs/bb")
    return model


def test_links_to_data_outside_are_refused_unless_the_user_chooses(hub_cache):
    with pytest.raises(Error, match=r"'model.bin' leads out of the folder.*--dereference.*--no-dereference"):
        read_folder(hub_cache / "snapshots/c1")
    held, warnings = read_folder(hub_cache / "snapshots/c1", dereference=False)
    assert (held["model.bin"], warnings) == ((Kind.SYMLINK, b"../../blobs/aa"), [])
    held, warnings = read_folder(hub_cache / "snapshots/c1", dereference=True)
    assert held == {"model.bin": b"weights", "sub": (Kind.DIRECTORY, b""), "sub/config.json": b"config"}
    assert not warnings


def test_a_whole_cache_keeps_its_links_inside_and_each_blob_is_read_once(hub_cache):
    assert read_folder(hub_cache)[1] == []
    held, _ = read_folder(hub_cache, dereference=True)
    assert (held["blobs/aa"], held["snapshots/c1/model.bin"]) == (b"weights", (Kind.HARDLINK, b"blobs/aa"))


def test_an_absolute_link_leaves_unless_the_folder_has_its_target(tmp_path):
    tmp_path.chmod(0o755)
    (tmp_path / "busybox").touch()
    (tmp_path / "sh").symlink_to("/busybox")
    assert read_folder(tmp_path)[1] == []
    (tmp_path / "mtab").symlink_to("/proc/mounts")
    (tmp_path / "nowhere").symlink_to("../absent")
    assert "('mtab' and 1 more)" in read_folder(tmp_path)[1][0]
    (tmp_path / "by-host-path").symlink_to(tmp_path / "busybox")
    with pytest.raises(Error, match="'by-host-path' leads out"):
        read_folder(tmp_path)


def test_links_to_folders_are_followed_and_those_that_dangle_or_loop_stay(tmp_path):
    for folder in "root", "a", "b":
        (tmp_path / folder).mkdir()
    (tmp_path / "b/file").write_bytes(b"data")
    kept = {"root/dangling": "gone", "root/dot": ".", "root/self": "self", "root/up": "..", "b/back": "../a"}
    for link, target in (kept | {"root/a": "../a", "a/b": "../b"}).items():
        (tmp_path / link).symlink_to(target)
    held, (warning,) = read_folder(tmp_path / "root", dereference=True)
    links = {path: what[1] for path, what in held.items() if what[0] is Kind.SYMLINK}
    assert links == {"a/b/back": b"../a", "dangling": b"gone", "dot": b".", "self": b"self", "up": b".."}
    assert held["a/b/file"] == b"data"
    assert "dangle or loop ('a/b/back' and 4 more)" in warning


def test_a_link_to_the_store_is_refused(tmp_path):
    for folder in "root", "data/store":
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "root/link").symlink_to("../data")
    with pytest.raises(Error, match="would index itself"):
        read_folder(tmp_path / "root", dereference=True, store=str(tmp_path / "data/store"))
