"""Snapshots for containers in user namespaces: every owner is mapped, and none twice."""

import contextlib
import hashlib
import os
import struct
import subprocess
from pathlib import Path

import grpc
import pytest

from cache_tiers.errors import Error
from casfs.rpc import client
from casfs.rpc.protos import snapshots_pb2
from casfs.snapshotter.snapshots import ID_LABELS, TARGET_LABEL, Snapshots
from tests.casfs.snapshotter.folders import chain
from tests.casfs.snapshotter.test_containerd import answers, start_daemon
from tests.casfs.snapshotter.test_snapshots import option, ordinary_layer
from tests.support.layers import directory, file, layer, oci_image
from tools import cri, old_kernel, servers


def labels(users, groups):
    return dict(zip(ID_LABELS, (users, groups), strict=True))


def owner(path):
    status = os.lstat(path)
    return status.st_uid, status.st_gid


def acl(user, group):
    rules = [(1, 6, -1), (2, 4, user), (4, 4, -1), (8, 4, group), (16, 4, -1), (32, 0, -1)]
    return struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *rule) for rule in rules)


def capability(root):
    return struct.pack("<6I", 0x03000001, 1 << 10, 0, 0, 0, root)


POD = labels("0:100000:1000,1000:500000:10", "0:200000:65536")
LAYER = layer(
    directory("home", uid=1001, gid=7),
    file("home/notes", "lazy", uid=1001, gid=7, mode=0o600),
    file("shared", mode=0o640, xattrs={"system.posix_acl_access": acl(5, 6)}),
    file("ping", mode=0o755, xattrs={"security.capability": capability(9)}),
)


@pytest.fixture
def snapshots(tmp_path, images):
    return Snapshots(tmp_path, images)


@pytest.mark.root
def test_containerd_maps_ordinary_layers_unless_it_has_chowned_them(snapshots):
    ordinary_layer(snapshots, "pulled")
    mount = snapshots.prepare("pod", "pulled", POD)
    assert (option(mount, "uidmap"), option(mount, "gidmap")) == tuple(POD.values())
    assert owner(option(mount, "upperdir")) == (100000, 200000)

    os.chown(ordinary_layer(snapshots, "chowned", "pulled"), 100000, 200000)
    mount = snapshots.prepare("pod without the capability", "chowned", POD)
    assert "idmap" not in str(mount.options)
    assert owner(option(mount, "upperdir")) == (100000, 200000)


def test_an_image_cannot_ask_for_its_layers_to_be_mapped(snapshots):
    ordinary_layer(snapshots, "base")
    mount = snapshots.prepare("layer", "base", POD | {TARGET_LABEL: chain("unindexed")})
    assert "idmap" not in str(mount.options)
    assert owner(option(mount, "upperdir")) == (os.geteuid(), os.getegid())


@pytest.mark.parametrize("users", ["", "0:1", "0:-1:5", "0:1:0", "1:100:5", "0:4294967290:10", "0:1:2,lowerdir=/"])
def test_a_bad_map_is_refused_and_leaves_nothing(snapshots, tmp_path, users):
    with pytest.raises(Error, match="is not an ID map"):
        snapshots.prepare("pod", "", labels(users, "0:1:2"))
    assert os.listdir(tmp_path / "snapshots") == []


def call(directory, method, **fields):
    with grpc.insecure_channel(f"unix:{cri.snapshotter_socket(directory)}") as channel:
        return client.call(channel, snapshots_pb2, f"Snapshots.{method}", **fields)


@contextlib.contextmanager
def container(directory, key, parent, labels):
    (mount,) = call(directory, "Prepare", key=key, parent=parent, labels=labels).mounts
    (root := directory / key).mkdir()
    subprocess.run(["mount", "-t", mount.type, "-o", ",".join(mount.options), mount.source, root], check=True)
    yield root
    subprocess.run(["umount", root], check=True)
    call(directory, "Remove", key=key)


def serve_layer(node, *missing):
    """Start a snapshotter that lacks these features of the kernel, and has `LAYER` as the lazy snapshot `lazy`."""
    node("index", oci_image(node.directory / "image", LAYER), "app")
    node.env |= old_kernel.without(node.directory, *missing)
    start_daemon(node, node.directory)
    with pytest.raises(Error, match="served from the casfs store"):
        call(
            node.directory, "Prepare", key="lazy", labels={TARGET_LABEL: f"sha256:{hashlib.sha256(LAYER).hexdigest()}"}
        )


@pytest.mark.parametrize(("missing", "mode"), [((), "kernel"), (("id-maps",), "fuse")])
def test_each_container_of_a_lazy_image_has_its_own_owners(node, missing, mode):
    serve_layer(node, *missing)
    with (
        container(node.directory, "pod", "lazy", POD) as pod,
        container(node.directory, "other", "lazy", labels("0:300000:65536", "0:300000:65536")) as other,
        container(node.directory, "host", "lazy", {}) as host,
    ):
        assert sorted(mount["mode"] for mount in node.call("mounts")) == [mode, mode, "kernel"]
        node("daemon", "--reload")
        servers.wait_until(lambda: answers(node.directory), "the snapshotter")
        assert [owner(root / "home/notes") for root in (pod, other, host)] == [
            (500001, 200007),
            (301001, 300007),
            (1001, 7),
        ]
        assert owner(pod) == (100000, 200000)
        assert {path.stat().st_dev for path in pod.rglob("*")} == {pod.stat().st_dev}
        assert os.getxattr(pod / "shared", "system.posix_acl_access") == acl(100005, 200006)
        assert os.getxattr(pod / "ping", "security.capability") == capability(100009)
        with (pod / "home/notes").open("a") as notes:
            notes.write(", copied up")
        assert (pod / "home/notes").read_text() == "lazy, copied up"
        assert owner(pod / "home/notes") == owner(pod / "home") == (500001, 200007)
    assert ("user namespace gets FUSE mode" in (node.directory / "casfs.log").read_text()) == bool(missing)
    (finding,) = (each for each in node.json("doctor")["checks"] if each["check"] == "userns")
    assert finding["status"] == ("warning" if missing else "ok")


def test_ordinary_layers_over_a_lazy_one_are_mapped_alike(node):
    serve_layer(node)
    (mount,) = call(node.directory, "Prepare", key="unpacking", parent="lazy").mounts
    (added := Path(option(mount, "upperdir"), "added")).write_text("ordinary")
    os.chown(added, 3, 4)
    call(node.directory, "Commit", name="top", key="unpacking")
    with container(node.directory, "pod", "top", POD) as pod:
        assert (owner(pod / "added"), owner(pod / "home")) == ((100003, 200004), (500001, 200007))
        assert (pod / "added").read_text() == "ordinary"
        assert {path.stat().st_dev for path in pod.rglob("*")} == {pod.stat().st_dev}
    call(node.directory, "Cleanup")
    assert os.listdir(cri.snapshotter_root(node.directory) / "mapped") == []
    assert (added.read_text(), owner(added)) == ("ordinary", (3, 4))


def test_where_an_image_file_takes_a_stacking_level_a_loop_device_is_used(node):
    serve_layer(node, "flat-images")
    with container(node.directory, "pod", "lazy", {}) as pod:
        assert (pod / "home/notes").read_text() == "lazy"
        assert [mount["mode"] for mount in node.call("mounts")] == ["kernel"]
        backing = [path.read_text() for path in Path("/sys/block").glob("loop*/loop/backing_file")]
        assert any(name.startswith(str(node.cache)) for name in backing)
