"""The real daemon under a real containerd."""

import contextlib
import functools
import hashlib
import os
import signal
import socket
import subprocess
import time
import uuid
from collections import Counter
from typing import NamedTuple

import pytest

from cache_tiers.digest import digest_of
from cache_tiers.stores.opener import open_store
from casfs.control.client import Client
from deploy.installer.containerd_api import connect
from tests.casfs.snapshotter.pods import pod
from tests.casfs.snapshotter.pushed import push_layers
from tests.support.indexing import index_into, noise
from tests.support.layers import busybox_layer, directory, file, hardlink, layer, opaque, symlink, whiteout
from tests.support.node import Node
from tools import cri, old_kernel, servers
from tools.faults import faulty_proxy
from tools.tree import tree_differences


def index(node, image):
    name = uuid.uuid4().hex
    index_into(open_store(node.store), image.source, name)
    return name


def stats(node):
    return Client(node.cache, start=False).call("stats")


class Host(NamedTuple):
    node: Node
    containerd: cri.Cri

    def pull(self, image):
        """Return what the pull added to the counters."""
        before = Counter(stats(self.node)["snapshotter"])
        self.containerd.pull(image.reference)
        return Counter(stats(self.node)["snapshotter"]) - before


def start_daemon(node, directory):
    with (directory / "casfs.log").open("ab") as log:
        daemon = node.start("daemon", *cri.daemon_options(directory), stderr=log)
    servers.wait_until(lambda: daemon.poll() is not None or answers(directory), "the snapshotter")
    assert daemon.poll() is None, (directory / "casfs.log").read_text()
    return daemon


def answers(directory):
    with socket.socket(socket.AF_UNIX) as probe:
        return probe.connect_ex(str(cri.snapshotter_socket(directory))) == 0


def reconnect(containerd):
    """containerd backs off after losing the socket, and fails requests meanwhile."""

    def lists():
        command = containerd.command("-n", cri.NAMESPACE, "snapshots", "--snapshotter", "casfs", "ls")
        return subprocess.run(command, capture_output=True).returncode == 0

    servers.wait_until(lists, "containerd to reconnect")


def unique(*entries):
    """A layer that no other test has pulled."""
    return layer(file("id", uuid.uuid4().hex), *entries)


@pytest.fixture
def pushed(tmp_path, registry):
    return functools.partial(push_layers, tmp_path / "images", registry)


@pytest.fixture(scope="module")
def host(make_directory, registry):
    directory = make_directory()
    pause = push_layers(directory / "pause", registry, busybox_layer())
    with contextlib.closing(Node(directory)) as node:
        index(node, pause)
        start_daemon(node, directory)
        with cri.cri_containerd(directory, stats_seconds=1, sandbox_image=pause.reference) as containerd:
            yield Host(node, containerd)


@pytest.fixture(scope="module")
def overlayfs(make_directory):
    with cri.cri_containerd(make_directory(), "overlayfs") as containerd:
        yield containerd


def differences(image, expected, found):
    expected.pull(image.reference)
    return tree_differences(expected.dump(image.chain_ids[-1]), found.dump(image.chain_ids[-1]))


def test_an_indexed_image_and_its_relatives_get_overlayfs_trees(host, overlayfs, pushed):
    names = ["keep", "replaced", "deleted-by-base", "deleted-by-app", "deleted-by-fork"]
    first = unique(directory("d"), file("d/old"), *(file(name, name) for name in names), hardlink("twin", "keep"))
    second = layer(whiteout("deleted-by-base"), file("suid", "x", mode=0o4755, uid=7), symlink("link", "keep"))
    third = layer(whiteout("deleted-by-app"), file("replaced", "by app"), file("app-only"))
    app = pushed(first, second, third)
    fork = pushed(first, second, layer(whiteout("deleted-by-fork"), directory("d"), opaque("d"), file("d/new")))
    index(host.node, app)

    assert host.pull(fork) == {"lazy": 2, "unindexed": 1}
    assert host.pull(app) == {"lazy": 1}
    servers.wait_until(lambda: app.reference in host.node("cache", "ls", "--json").stdout, "the pull's prefetch", 20)
    assert fork.downloaded_by(host.containerd) == [False, False, True]
    assert app.downloaded_by(host.containerd) == [False] * 3
    assert differences(app, overlayfs, host.containerd) == []
    assert differences(fork, overlayfs, host.containerd) == []


def test_an_indexed_image_is_lazy_above_a_base_that_was_unpacked(host, overlayfs, pushed):
    base = unique(file("deleted"), file("kept", "kept"))
    assert host.pull(pushed(base)) == {"unindexed": 1}
    app = pushed(base, layer(whiteout("deleted")))
    index(host.node, app)
    time.sleep(1)  # or this pull would pass for the rest of that one
    assert host.pull(app) == {"lazy": 1}
    assert app.downloaded_by(host.containerd) == [True, False]
    assert differences(app, overlayfs, host.containerd) == []


def test_a_base_is_lazy_only_from_a_repository_that_is_known_to_hold_it(host, pushed):
    base = unique()
    name = index(host.node, pushed(base, unique()))
    assert host.pull(stranger := pushed(base, unique(), repository="stranger")) == {"not_allowed": 2}
    assert stranger.downloaded_by(host.containerd) == [True, True]

    promoted = pushed(unique(), repository="promoted")
    host.node("index", promoted.archive, name, "--repository", promoted.reference)
    assert host.pull(promoted) == {"lazy": 1}


def check_one_device(node, containerd, pushed):
    """`du -x` counts every file in a container, and in a read-only view, of a lazy image and of a layer over it."""
    base = busybox_layer(), unique(directory("usr"), directory("usr/lib"), file("usr/lib/a", noise(1 << 20)))
    app, fork = pushed(*base), pushed(*base, layer(directory("usr"), file("usr/b", noise(1 << 20))))
    index(node, app)
    for image, megabytes in (app, 1), (fork, 2):
        containerd.pull(image.reference)
        script = "du -xk /usr | tail -1; find /usr | xargs stat -c %d | sort -u | wc -l"
        size, _, devices = containerd.run(image.reference, "sh", "-c", script).split()
        assert (int(size) // 1024, devices) == (megabytes, "1")
        (point := node.directory / uuid.uuid4().hex).mkdir()
        with connect(containerd.socket) as unleased, unleased.leased() as api, contextlib.ExitStack() as stack:
            api.call("Snapshots.View", snapshotter="casfs", key=point.name, parent=image.chain_ids[-1])
            subprocess.run(containerd.snapshots("mounts", point, point.name), shell=True, check=True)
            stack.callback(subprocess.run, ["umount", point], check=True)
            assert int(subprocess.check_output(["du", "-xsk", point / "usr"]).split()[0]) // 1024 == megabytes
            assert len({path.lstat().st_dev for path in point.rglob("*")}) == 1


def test_files_are_on_the_device_of_their_directories(host, pushed):
    check_one_device(*host, pushed)


def test_a_kernel_without_erofs_gets_the_same_trees_through_fuse(make_node, short_path, overlayfs, pushed):
    node = make_node()
    layers = busybox_layer(), unique(file("deleted"), file("suid", "x", mode=0o4755, uid=7), file("motd", "hello"))
    app, fork = pushed(*layers, unique()), pushed(*layers, layer(whiteout("deleted")))
    index(node, app)
    node.env |= old_kernel.without(short_path, "erofs", "resend")
    start_daemon(node, short_path)
    with cri.cri_containerd(short_path) as containerd:
        for image in app, fork:
            containerd.pull(image.reference)
            assert differences(image, overlayfs, containerd) == []
            assert containerd.run(image.reference, "sh", "-c", "echo ' again' >>/motd; cat /motd") == "hello again\n"
        assert fork.downloaded_by(containerd) == [False, False, True]
        with containerd.tree(app.chain_ids[-1]):
            assert {mount["mode"] for mount in Client(node.cache, start=False).call("mounts")} == {"fuse"}
        check_one_device(node, containerd, pushed)


def test_overlay_attributes_reach_no_other_image(host, pushed):
    secret = b"another image's"
    other = pushed(unique(file("secret", secret)))
    base = unique(directory("d"), file("d/own", "own"))
    for image in other, pushed(base):
        index(host.node, image)
        host.pull(image)
    with host.containerd.tree(other.chain_ids[-1]) as tree:
        assert (tree / "secret").read_bytes() == secret

    redirect = f"/{digest_of(secret).hex()}".encode()
    stub = {"trusted.overlay.metacopy": b"", "trusted.overlay.redirect": redirect}
    image = pushed(base, unique(file("stub", bytes(len(secret))), directory("moved")))
    host.pull(image)
    # Newer releases of containerd drop these attributes as they unpack, so the test sets them itself.
    [stub_path] = cri.snapshotter_root(host.containerd.directory).glob("snapshots/*/fs/stub")
    for name, value in stub.items():
        os.setxattr(stub_path, name, value)
    os.setxattr(stub_path.with_name("moved"), "trusted.overlay.redirect", b"/d")
    with host.containerd.tree(image.chain_ids[-1]) as tree:
        for path in "stub", "moved/own":
            with contextlib.suppress(PermissionError, FileNotFoundError):
                assert (tree / path).read_bytes() == bytes(len(secret))
        (tree / "d/own").chmod(0o600)
        [copied] = cri.snapshotter_root(host.containerd.directory).glob("snapshots/*/fs/d/own")
        assert copied.read_text() == "own"


def test_a_pod_runs_as_kubelet_would_start_it(host, pushed):
    image = pushed(busybox_layer(), unique(file("private", "for app", mode=0o600, uid=1000)))
    index(host.node, image)
    host.pull(image)
    with pod(host.containerd, image.reference, user="app") as execute:
        assert execute("sh", "-c", "echo ' and more' >> /private; id -u; cat /private") == "1000\nfor app and more\n"
        assert len(set(execute("stat", "-c", "%d", "/", "/bin", "/bin/busybox", "/private").split())) == 1
    assert image.downloaded_by(host.containerd) == [False, False]


def test_a_lazy_tree_that_something_else_unmounted_is_mounted_again(host, pushed):
    image = pushed(unique(file("early", "one"), file("late", "two")))
    index(host.node, image)
    host.pull(image)
    key, point = uuid.uuid4().hex, host.node.directory / uuid.uuid4().hex

    def mount(name):
        (point / name).mkdir(parents=True)
        subprocess.run(host.containerd.snapshots("mounts", point / name, key), shell=True, check=True)
        stack.callback(subprocess.run, ["umount", point / name], check=True)
        return point / name

    def unmount_the_tree():
        [tree] = {each["target"] for each in host.node.call("mounts")} - others
        subprocess.run(["umount", "--lazy", tree], check=True)

    others = {each["target"] for each in host.node.call("mounts")}
    with contextlib.ExitStack() as stack:
        host.containerd.snapshots("prepare", key, image.chain_ids[-1])
        stack.callback(host.containerd.snapshots, "rm", key)
        running = mount("running")
        unmount_the_tree()
        assert (mount("second") / "early").read_text() == "one"
        unmount_the_tree()
        os.kill(stats(host.node)["daemon"]["pid"], signal.SIGKILL)
        assert (running / "late").read_text() == "two"
        servers.wait_until(lambda: answers(host.node.directory), "the snapshotter")
        reconnect(host.containerd)
        assert (mount("third") / "late").read_text() == "two"


def test_a_store_that_has_gone_is_not_taken_for_an_unindexed_image(host, pushed):
    os.rename(host.node.store, away := host.node.directory / "away")
    try:
        assert host.pull(pushed(unique())) == {"store_unreachable": 1}
    finally:
        away.rename(host.node.store)


def test_an_image_that_gc_took_runs_once_it_is_indexed_again(host, pushed):
    base = unique(file("motd", "hello"))
    app, prefix = pushed(base, unique()), pushed(base)
    name = index(host.node, app)
    assert host.pull(prefix) == {"lazy": 1}
    host.node("rm", name)
    for _ in "mark", "sweep":
        host.node("gc", "--grace", "0s")
    with pytest.raises(RuntimeError, match="index its image again"):
        host.containerd.dump(prefix.chain_ids[0])
    index(host.node, prefix)
    assert "motd" in host.containerd.dump(prefix.chain_ids[0])


def test_two_namespaces_come_and_go_apart(make_node, short_path, pushed):
    node = make_node()
    image = pushed(busybox_layer(), unique(file("motd", "hello")))
    index(node, image)
    start_daemon(node, short_path)
    snapshots = cri.snapshotter_root(short_path) / "snapshots"
    with cri.cri_containerd(short_path) as containerd:
        containerd.pull(image.reference)
        rpull = ["image", "rpull", "--plain-http", "--snapshotter", "casfs", image.reference]
        containerd.ctr("-n", "second", *rpull, program="ctr-remote")
        assert containerd.run(image.reference, "cat", "/motd") == "hello"

        containerd.remove(image.reference)
        servers.wait_until(lambda: len(os.listdir(snapshots)) == 2, "the first namespace's layers to go")
        assert containerd.run(image.reference, "cat", "/motd", namespace="second") == "hello"
        assert image.downloaded_by(containerd) == [False, False]

        containerd.ctr("-n", "second", "image", "rm", "--sync", image.reference)
        servers.wait_until(lambda: not os.listdir(snapshots), "the last layers to go")
    assert [mount for each in stats(node)["images"] for mount in each["mounts"]] == []


def test_kubelet_is_told_where_images_lie_and_what_they_take(host, pushed):
    image = pushed(unique(file("data", bytes(16 << 20))))
    host.pull(image)
    servers.wait_until(lambda: host.containerd.image_filesystem()[1] > 16 << 20, "CRI to count the layer")
    path, used = host.containerd.image_filesystem()
    assert path == cri.snapshotter_root(host.containerd.directory)
    assert used < 24 << 20


def test_a_container_outlives_containerd_and_the_daemon(make_node, short_path, pushed):
    node = make_node()
    # Too far apart for one fetch to bring both.
    data = {name: os.urandom(5 << 20) for name in ("a", "m", "z")}
    image = pushed(busybox_layer(), unique(*(file(name, content) for name, content in data.items())))
    index(node, image)
    start_daemon(node, short_path)
    name = uuid.uuid4().hex

    with contextlib.ExitStack() as running:
        containerd = running.enter_context(cri.cri_containerd(short_path))
        containerd.pull(image.reference)
        containerd.run(image.reference, "sh", "-c", "echo written > /note; exec sleep 120", detached_as=name)

        def inside(*command):
            flags = ["--exec-id", uuid.uuid4().hex, "--fifo-dir", short_path / "fifo"]
            return containerd.ctr("-n", cri.NAMESPACE, "task", "exec", *flags, name, *command)

        def reads(path):
            return inside("sha256sum", path).split()[0] == hashlib.sha256(data[path]).hexdigest()

        try:
            os.kill(stats(node)["daemon"]["pid"], signal.SIGKILL)
            assert reads("a")
            node("daemon", "--reload")
            assert reads("m")
            running.close()
            running.enter_context(cri.cri_containerd(short_path))
            assert reads("z")
            assert inside("cat", "/note") == "written\n"
            assert containerd.images() == [image.reference]
            assert containerd.run(image.reference, "ls", "/z") == "/z\n"
        finally:
            containerd.ctr("-n", cri.NAMESPACE, "task", "rm", "--force", name)

        # As after a reboot: the daemon and its mounts have gone, and the stopped container starts with what it wrote.
        node("shutdown", "--force")
        start_daemon(node, short_path)
        reconnect(containerd)
        containerd.ctr("-n", cri.NAMESPACE, "task", "start", "--detach", "--null-io", name)
        running.callback(containerd.ctr, "-n", cri.NAMESPACE, "task", "rm", "--force", name)
        assert reads("a")


def test_pulls_are_ordinary_with_the_store_down_or_lazy_loading_off(make_node, short_path, pushed, minio, s3_store):
    node = make_node(s3_store)
    first, second = (pushed(unique(), unique(), busybox_layer()) for _ in range(2))
    for image in first, second:
        index(node, image)
    with faulty_proxy(minio.port) as proxy:
        node.env["AWS_ENDPOINT_URL"] = proxy.url
        start_daemon(node, short_path)
        with cri.cri_containerd(short_path) as containerd:
            host = Host(node, containerd)
            proxy.down = True
            assert host.pull(first) == {"store_unreachable": 3}
            assert containerd.run(first.reference, "echo", "ran") == "ran\n"

            proxy.down = False
            node.config.write_text("lazy = false\n")
            node("daemon", "--reload")
            reconnect(containerd)
            assert host.pull(second) == {"disabled": 3}
            assert second.downloaded_by(containerd) == [True] * 3
    log = (short_path / "casfs.log").read_text() + node.log
    assert log.count("ordinary pull") == 2
