"""The EROFS image, as fsck.erofs and the kernel read it."""

import contextlib
import os
import random
import shutil
import subprocess
from pathlib import Path

import pytest

from indexer.format.entries import Content, Kind
from tests.support.trees import BYTES_BY_DIGEST, NET_RAW, READABLE_BY_1000, Built, entry
from tools.tree import tree_differences, tree_dump


@contextlib.contextmanager
def mount(kind, source, target, options):
    target.mkdir()
    subprocess.run(["mount", "-t", kind, "-o", options, source, target], check=True)
    try:
        yield target
    finally:
        subprocess.run(["umount", target], check=True)


@contextlib.contextmanager
def mounted(built, scratch):
    image, files = scratch / "image", scratch / "files"
    image.write_bytes(built.erofs)
    fsck = subprocess.run(["fsck.erofs", "--extract", image], capture_output=True, text=True)
    assert (fsck.returncode, fsck.stdout, fsck.stderr) == (0, "", "")
    files.mkdir()
    for digest in map(built.index.content_digest, range(built.index.content_count)):
        (files / digest.hex()).write_bytes(BYTES_BY_DIGEST[digest])
    options = f"ro,metacopy=on,redirect_dir=on,lowerdir={scratch / 'erofs'}::{files}"
    with mount("erofs", image, scratch / "erofs", "ro"), mount("overlay", "casfs", scratch / "root", options) as root:
        yield root


def every_kind():
    yield entry("", Kind.DIRECTORY, mtime=5)
    yield entry("empty")
    yield entry("same-a", data=b"same", mode=0o4755, uid=2**32 - 2, gid=70_000, mtime=2**33, mtime_nsec=999_999_999)
    yield entry("same-b", data=b"same", xattrs={"user.binary": bytes(range(256)), "user.empty": b""})
    yield entry("linked", data=b"linked")
    yield entry("deep/er/link", Kind.HARDLINK, target="linked")
    yield entry("char", Kind.CHAR, major=4095, minor=2**20 - 1)
    yield entry("block", Kind.BLOCK)
    yield entry("fifo", Kind.FIFO, xattrs={"security.label": b"x"})
    yield entry("private", data=b"secret", mode=0o640, xattrs={"system.posix_acl_access": READABLE_BY_1000})
    yield entry("shared", Kind.DIRECTORY, xattrs={"system.posix_acl_default": READABLE_BY_1000})
    yield entry("grep", data=Path(shutil.which("busybox")).read_bytes(), mode=0o755)
    yield entry("bin/grep", data=Path(shutil.which("busybox")).read_bytes(), mode=0o755, xattrs=CAPABLE)
    yield entry("large-xattrs", Kind.DIRECTORY, xattrs={"user.a": b"a" * 65535, "user." + "n" * 250: b"n"})
    # Some of these sort before "." and between it and "..".
    yield from (entry(b"names/" + name) for name in (b"\x01", b" ", b"-", b".-", b"...", b"\xff\xfe", b"n" * 255))
    yield from (entry(f"sizes/{size}", data=b"x" * size) for size in (1, 4095, 4096, 4097, 8192, 1 << 20))
    yield from (entry(f"links/{size}", Kind.SYMLINK, target="t" * size) for size in (1, 60, 4031, 4032, 4033, 4095))
    # These listings end on either side of the longest that fits beside its inode, and of a whole block.
    for length in (122, 123, 124, 186, 187, 188):
        yield from (entry(f"full-{length}/{letter * 246}") for letter in "abcdefghijklmno")
        yield entry(f"full-{length}/{'z' * length}")
    chance = random.Random(1)
    for number in range(1500):
        path = f"many/{chance.randrange(8) ** 3 // 20}/{number}{'n' * chance.randrange(200)}"
        kind = chance.choice([Kind.FILE, Kind.DIRECTORY, Kind.SYMLINK])
        data = b"%d" % (number % 50) if kind is Kind.FILE else b""
        yield entry(path, kind, data, target="t" * (number + 1), xattrs={"security.pad": bytes(number * 3)})


CAPABLE = {"security.capability": NET_RAW}


@pytest.fixture(scope="module")
def built():
    return Built(every_kind())


@pytest.fixture(scope="module")
def root(built, make_directory):
    with mounted(built, make_directory()) as root:
        yield root


def as_user(uid, *command):
    return subprocess.run(command, user=uid, group=uid, extra_groups=[], capture_output=True, text=True)


def test_the_mount_shows_what_the_index_does(built, root):
    assert built.warnings == []
    assert tree_differences(built.dump(), tree_dump(root)) == []


def test_directories_count_their_links_and_know_their_parents(built, root):
    for path, _, _ in os.walk(root):
        subdirectories = sum(child.is_dir(follow_symlinks=False) for child in os.scandir(path))
        inode = built.index.inode(built.index.find(os.fsencode(path[len(str(root)) :])))
        assert os.stat(path).st_nlink == inode.nlink == 2 + subdirectories
    assert built.index.inode(built.index.find(b"deep/er")).parent == built.index.find(b"deep")


def test_an_acl_grants_access(root):
    assert as_user(1000, "cat", root / "private").stdout == "secret"
    assert "Permission denied" in as_user(1001, "cat", root / "private").stderr


def test_a_file_capability_is_granted(root):
    assert as_user(1000, root / "bin/grep", "CapEff", "/proc/self/status").stdout.endswith("0000000000002000\n")
    assert as_user(1000, root / "grep", "CapEff", "/proc/self/status").stdout.endswith("0000000000000000\n")


def test_block_counts_are_true_before_and_after_a_read(short_path):
    with mounted(Built([entry("file", data=b"x" * 100_000)]), short_path) as root:
        before = (root / "file").stat().st_blocks
        assert (root / "file").read_bytes() == b"x" * 100_000
        assert before == (root / "file").stat().st_blocks == 200


def test_a_huge_file_costs_no_more_than_a_small_one(short_path):
    built = Built([entry("huge", content=Content(bytes(32), 1 << 42, b"", b""))])
    (short_path / "image").write_bytes(built.erofs)
    assert len(built.erofs) == 4096
    with mount("erofs", short_path / "image", short_path / "erofs", "ro") as erofs:
        assert (erofs / "huge").stat().st_size == 1 << 42
        assert os.getxattr(erofs / "huge", "trusted.overlay.redirect") == b"/" + b"0" * 64


def test_an_empty_image_mounts(short_path):
    with mounted(Built(), short_path) as root:
        assert list(tree_dump(root)) == ["."]


def test_overlay_attributes_in_a_layer_do_not_act(short_path):
    secret = entry("secret", data=b"secret")
    redirect = {
        "trusted.overlay.redirect": b"/" + secret.content.digest.hex().encode(),
        "trusted.overlay.metacopy": b"",
    }
    layer = [
        secret,
        entry("own", data=b"public", xattrs=redirect),
        entry("empty", xattrs=redirect),
        entry("dir", Kind.DIRECTORY, xattrs={"trusted.overlay.opaque": b"x"}),
        entry("dir/kept", xattrs={"trusted.overlay.whiteout": b""}),
        entry("zero", Kind.CHAR),
    ]
    with mounted(Built(layer), short_path) as root:
        assert sorted(os.listdir(root)) == ["dir", "empty", "own", "secret"]
        assert [(root / name).read_bytes() for name in ("own", "empty", "dir/kept")] == [b"public", b"", b""]
