"""The service over its socket, and under a real containerd, with folders in place of the daemon."""

import shutil
import socket
import stat
import threading

import grpc
import pytest

from cache_tiers.errors import Error
from casfs.rpc import client
from casfs.rpc.protos import snapshots_pb2
from casfs.snapshotter import server
from casfs.snapshotter.server import serve
from casfs.snapshotter.snapshots import TARGET_LABEL
from tests.casfs.snapshotter.folders import chain
from tests.casfs.snapshotter.pushed import push_layers
from tests.support.layers import file, layer
from tools import cri


def call(path, method, **fields):
    with grpc.insecure_channel(f"unix:{path}") as channel:
        return client.call(channel, snapshots_pb2, f"Snapshots.{method}", **fields)


@pytest.fixture
def served(short_path, images):
    with serve(cri.snapshotter_socket(short_path), cri.snapshotter_root(short_path), images):
        yield cri.snapshotter_socket(short_path)


def test_failures_have_the_status_that_containerd_expects(served, images):
    call(served, "Prepare", key="a")
    images.failure = ZeroDivisionError("a bug")
    for status, method, fields in [
        ("NOT_FOUND", "Stat", {"key": "b"}),
        ("ALREADY_EXISTS", "View", {"key": "a"}),
        ("INVALID_ARGUMENT", "List", {"filters": ["=="]}),
        ("INTERNAL", "Prepare", {"key": "b", "labels": {TARGET_LABEL: chain("b")}}),
    ]:
        with pytest.raises(Error) as failure:
            call(served, method, **fields)
        assert failure.value.__cause__.code().name == status


def test_a_waiting_pull_holds_up_no_other_request(served, images):
    asked, answer = threading.Event(), threading.Event()
    images.find = lambda *_: asked.set() or not answer.wait()
    slow = threading.Thread(
        target=call, args=(served, "Prepare"), kwargs={"key": "a", "labels": {TARGET_LABEL: chain("a")}}
    )
    slow.start()
    try:
        assert asked.wait(10)
        assert call(served, "Prepare", key="b").mounts[0].type == "bind"
    finally:
        answer.set()
        slow.join()


def test_only_its_user_can_connect_or_enter(served, short_path):
    assert stat.S_IMODE(served.stat().st_mode) == 0o600
    assert stat.S_IMODE(cri.snapshotter_root(short_path).stat().st_mode) == 0o700


def test_a_root_has_one_server(served, short_path, images, monkeypatch):
    monkeypatch.setattr(server, "HANDOVER_SECONDS", 0)
    second = serve(short_path / "other.sock", cri.snapshotter_root(short_path), images)
    with pytest.raises(Error, match="another casfs daemon"), second:
        pass


def test_bad_paths_are_refused_and_a_stale_socket_is_not(short_path, images):
    (short_path / "file").write_text("kept")
    (short_path / "overlayfs").mkdir()
    (short_path / "overlayfs/metadata.db").touch()
    with socket.create_server(str(short_path / "taken"), family=socket.AF_UNIX):
        for name, root, message in [
            ("taken", "root", "is in use"),
            ("file", "root", "is in use"),
            ("s" * 108, "root", "a shorter one"),
            ("free", "a:b", "overlay cannot mount"),
            ("free", "file", "cannot start the snapshotter"),
            ("free", "overlayfs", "containerd's own snapshotter"),
        ]:
            with pytest.raises(Error, match=message), serve(short_path / name, short_path / root, images):
                pass
    assert (short_path / "file").read_text() == "kept"
    with serve(short_path / "taken", short_path / "root", images):
        assert call(short_path / "taken", "List") == []


def test_a_long_list_comes_whole(served):
    for number in range(101):
        call(served, "View", key=str(number))
    assert [info.name for batch in call(served, "List") for info in batch.info] == [str(n) for n in range(100, -1, -1)]


def test_containerd_runs_more_layers_than_a_page_can_name(served, short_path, images, registry):
    image = push_layers(short_path / "image", registry, *(layer(file(f"layer{n}", "here")) for n in range(64)))
    shutil.copy(shutil.which("busybox"), images.add(image.chain_ids[0]))
    with cri.cri_containerd(short_path) as containerd:
        containerd.pull(image.reference)
        assert containerd.run(image.reference, "/busybox", "cat", "/layer1", "/layer63") == "herehere"
        containerd.snapshots("label", image.chain_ids[0], "containerd.io/snapshot/note=seen")
        assert len(containerd.snapshots("view", "--target", "/target", "look", image.chain_ids[-1])) > 4096
    assert images.counts == {"lazy": 1, "unindexed": 63}
    [labelled] = call(served, "List", filters=['labels."containerd.io/snapshot/note"==seen'])[0].info
    assert labelled.labels[TARGET_LABEL] == image.chain_ids[0]
