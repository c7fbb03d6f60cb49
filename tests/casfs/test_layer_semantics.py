"""Awkward layers, through `casfs index` and a real mount in each mode. Many cases share one image, a folder each."""

import contextlib
import gzip
import hashlib
import os
import struct
import subprocess
import tarfile

import pytest
import zstandard

from tests.support.layers import (
    ARCHITECTURE,
    device,
    directory,
    fifo,
    file,
    hardlink,
    layer,
    oci_image,
    opaque,
    symlink,
    whiteout,
    write_blob,
    write_manifest,
    write_tag,
)
from tests.support.node import Node
from tests.support.reference import containerd_tree, differences_from_containerd
from tests.support.trees import NET_RAW, READABLE_BY_1000
from tools import old_kernel, servers
from tools.tree import tree_dump

OCI = "application/vnd.oci.image"
NOT_UTF8 = os.fsdecode(b"caf\xe9")
XATTRS = {"security.capability": NET_RAW, "system.posix_acl_access": READABLE_BY_1000, "user.bin": bytes(range(256))}
OVERLAY = {"trusted.overlay.redirect": b"/etc", "trusted.overlay.opaque": b"y", "trusted.other": b"1"}

BOTTOM = layer(
    directory(".", mode=0o700, uid=5),
    *(file(f"{case}/old") for case in ("opaque-first", "opaque-last", "remade/dir", "replaced/dir", "overlay")),
    *(
        entry
        for case in ("relinked", "unlinked")
        for entry in (file(f"{case}/a", "old"), hardlink(f"{case}/b", f"{case}/a"))
    ),
    symlink("linked/symlink", "nowhere"),
    hardlink("linked/again", "linked/symlink"),
    file("linked/file", "x"),
    hardlink("linked/restated", "linked/file", mode=0o600, uid=3),
    directory("merged/usr/lib", mode=0o750, gid=4),
    file("merged/usr/lib/old"),
    symlink("merged/lib", "usr/lib"),
    file("merged/lib/through"),
    directory("parents/known", mode=0o2770, uid=7, gid=8, xattrs={"user.a": b"1"}),
    directory("relisted", mode=0o700, xattrs={"user.a": b"1"}),
    file("twice/name", "first"),
    file("./twice/name", "second"),
    file("/twice//name", "last"),
    file("xattrs/file", "secret", mode=0o640, xattrs=XATTRS),
    directory("xattrs/dir", xattrs={"system.posix_acl_default": READABLE_BY_1000}),
    symlink("xattrs/symlink", "file", xattrs={"user.refused": b"1"}),
    file("xattrs/foreign", xattrs={"com.apple.quarantine": b"1"}),
    device("numbers/char", 4095, 2**20 - 1),
    device("numbers/block", 259, 70_000, block=True),
    fifo("numbers/fifo"),
    file("numbers/setuid", "x", mode=0o6755, uid=2**32 - 2, gid=2**31),
    file("numbers/precise", mtime=1_700_000_000.25),
    file("numbers/before-1970", mtime=-5),
    file(f"names/{NOT_UTF8}/{'n' * 255}", "long"),
    symlink("names/link", NOT_UTF8),
)
MIDDLE = layer(
    opaque("opaque-first"),
    file("opaque-first/new"),
    file("opaque-last/new"),
    opaque("opaque-last"),
    opaque(""),
    whiteout("remade/dir"),
    file("replaced/dir"),
    file("relinked/a", "new"),
    whiteout("unlinked/a"),
    whiteout("never-there"),
    file("merged/lib/x"),
    file("parents/known/x"),
    file("parents/unknown/x"),
    directory("relisted"),
    directory("overlay", xattrs=OVERLAY),
    file("overlay/file", "own", xattrs=OVERLAY),
)
TOP = layer(directory("remade/dir"), directory("replaced/dir"))


def sparse_layer(folder, form):
    (folder / "sparse").mkdir(exist_ok=True)
    with open(folder / "sparse" / form, "wb") as holes:
        holes.seek(1 << 20)
        holes.write(b"middle")
        holes.truncate(3 << 20)
    return subprocess.check_output(["tar", "-C", folder, "--sparse", f"--format={form}", "-c", f"sparse/{form}"])


def packaged_image(layout):
    """Layers wrapped in every odd way, with what containerd refuses or gets wrong, beside an attestation."""
    lower = layer(*(file(name, "lower") for name in ("both/before", "both/after", "both/dir/old", "link/a", "zero")))
    upper = layer(
        whiteout("both/before"),
        file("both/before", "upper"),
        file("both/after", "upper"),
        whiteout("both/after"),
        whiteout("both/dir"),
        directory("both/dir"),
        hardlink("link/b", "link/a"),
        device("zero", 0, 0),
    )
    tars = [layer(file(f"packed/{name}", name)) for name in ("members", "frames", "mislabelled", "unended", "global")]
    members, frames, mislabelled, unended, with_global = tars
    with_global = tarfile.TarInfo.create_pax_global_header({"comment": "a commit"}) + with_global
    repeated, deleting = layer(file("packed/repeated", "repeated")), layer(whiteout("packed/repeated"))
    skippable = struct.pack("<II", 0x184D2A50, 4) + b"skip"
    blobs = [
        ("+gzip", members, gzip.compress(members[:300]) + gzip.compress(members[300:])),
        ("+zstd", frames, zstandard.compress(frames[:300]) + skippable + zstandard.compress(frames[300:]) + skippable),
        ("", mislabelled, gzip.compress(mislabelled)),
    ]
    plain = [b"", unended[:1024], with_global, repeated, deleting, repeated, lower, upper]
    blobs += [("", tar, tar) for tar in (*plain, sparse_layer(layout, "gnu"), sparse_layer(layout, "pax"))]
    platform = {"architecture": ARCHITECTURE, "os": "linux"}
    diff_ids = [f"sha256:{hashlib.sha256(tar).hexdigest()}" for _, tar, _ in blobs]
    config = write_blob(
        layout, f"{OCI}.config.v1+json", {**platform, "rootfs": {"type": "layers", "diff_ids": diff_ids}}
    )
    layers = [write_blob(layout, f"{OCI}.layer.v1.tar{suffix}", blob) for suffix, _, blob in blobs]
    image = write_blob(layout, f"{OCI}.manifest.v1+json", {"schemaVersion": 2, "config": config, "layers": layers})
    attestation = write_manifest(layout, b"{}", architecture="unknown") | {
        "platform": {"architecture": "unknown", "os": "unknown"},
        "annotations": {"vnd.docker.reference.type": "attestation-manifest"},
    }
    listing = {"schemaVersion": 2, "manifests": [attestation, image | {"platform": platform}]}
    return write_tag(layout, "latest", write_blob(layout, f"{OCI}.index.v1+json", listing))


@pytest.fixture(scope="module")
def layout(make_directory):
    oci_image(layout := make_directory(), BOTTOM, MIDDLE, TOP)
    return layout


@pytest.fixture(scope="module")
def reference(make_directory, layout):
    with servers.containerd(make_directory()) as containerd:
        return containerd_tree(containerd, layout)


@pytest.fixture(scope="module")
def indexed(make_directory, layout):
    with contextlib.closing(Node(make_directory())) as node:
        node("index", packaged_image(make_directory()), "packaged")
        yield node, node("index", f"oci:{layout}:latest", "merged").stderr


@pytest.fixture(scope="module", params=["kernel", "fuse", "fuse without resend"])
def mount(request, make_directory, indexed):
    mode, _, missing = request.param.partition(" without ")
    with contextlib.closing(Node(make_directory(), indexed[0].store)) as node:
        node.env |= old_kernel.without(node.directory, *missing.split())
        yield lambda image: node.mount(image, "--mode", mode)


@pytest.fixture(scope="module")
def merged(mount):
    return mount("merged")


@pytest.fixture(scope="module")
def packaged(mount):
    return mount("packaged")


def texts(folder):
    return {path.name: path.read_text() if path.is_file() else os.listdir(path) for path in folder.iterdir()}


def test_the_tree_is_containerds(merged, reference):
    assert differences_from_containerd(reference, tree_dump(merged)) == []


def test_what_is_hidden_stays_hidden(merged):
    assert texts(merged / "opaque-first") == texts(merged / "opaque-last") == {"new": ""}
    assert texts(merged / "remade") == texts(merged / "replaced") == {"dir": []}
    assert texts(merged / "relinked") == {"a": "new", "b": "old"}
    assert texts(merged / "unlinked") == {"b": "old"}
    assert texts(merged / "twice") == {"name": "last"}
    assert texts(merged / "overlay") == {"old": "", "file": "own"}


def test_xattrs_are_kept_and_acls_decide_access(merged):
    assert tree_dump(merged / "xattrs")["file"].xattrs == XATTRS
    for uid, text in ((1000, b"secret"), (1001, b"")):
        reader = subprocess.run(
            ["cat", merged / "xattrs/file"], user=uid, group=uid, extra_groups=[], capture_output=True
        )
        assert reader.stdout == text


def test_counts_are_true(merged):
    assert (merged / "unlinked/b").stat().st_nlink == 1
    assert (merged / "merged").stat().st_nlink == 4
    assert (merged / "linked/again").lstat().st_size == len("nowhere")


def test_each_oddity_is_warned_about_once(indexed):
    for oddity in ("symlink became a directory", "trusted.* xattr", "opaque marker in the root", "user.* xattr"):
        assert indexed[1].count(oddity) == 1


def test_a_whiteout_touches_lower_layers_only(packaged):
    assert texts(packaged / "both") == {"before": "upper", "after": "upper", "dir": []}


def test_a_hard_link_reaches_a_lower_layer(packaged):
    assert texts(packaged / "link") == {"a": "lower", "b": "lower"}
    assert (packaged / "link/a").samefile(packaged / "link/b")


def test_a_zero_device_deletes_nothing(packaged):
    assert (packaged / "zero").read_text() == "lower"


def test_every_wrapping_is_read_whole(packaged):
    names = ("members", "frames", "mislabelled", "unended", "global", "repeated")
    assert texts(packaged / "packed") == {name: name for name in names}
    assert sorted(os.listdir(packaged)) == ["both", "link", "packed", "sparse", "zero"]


@pytest.mark.parametrize("form", ["gnu", "pax"])
def test_a_sparse_file_has_its_full_content(packaged, form):
    path = packaged / "sparse" / form
    assert path.stat().st_blocks * 512 == 3 << 20
    assert path.read_bytes() == (bytes(1 << 20) + b"middle").ljust(3 << 20, b"\0")


WHOLE = layer(file("a", "a"), file("b", "b" * 2000))


@pytest.mark.parametrize(
    "broken",
    [WHOLE[:1024] + b"c" + WHOLE[1025:], WHOLE[:1200], WHOLE[:2000], layer(file("a"), file("a/b"))],
    ids=["a bad checksum", "cut in a header", "cut in a file", "a file under a file"],
)
def test_a_broken_layer_is_refused_by_name(node, tmp_path, broken):
    assert "layer 2" in node.refused("index", oci_image(tmp_path, TOP, broken), "broken")
    assert "broken" not in node("images").stdout
