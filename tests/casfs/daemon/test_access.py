"""Who may do what."""

import json
import os
import shutil
import urllib.error
import urllib.request

import psutil
import pytest

from tests.casfs.daemon.nodes import is_mounted
from tools.servers import free_port, wait_until


def check_setuid_is_ignored(run, mount):
    """The program runs first, so that its pages come by faults. A failure shows how it ended and if a byte is wrong."""
    done = run(mount / "bin/id", "-u")
    compared = run("cmp", mount / "bin/id", shutil.which("id"))
    assert (done.returncode, done.stdout, compared.returncode) == (0, "65534\n", 0), f"{done}\n{compared}"


def test_an_ordinary_user_gets_from_roots_mounts_only_what_the_image_allows(node, ordinary_user):
    def run(*command):
        return node.run(*command, **ordinary_user)

    def denied(*command):
        return "Permission denied" in run(*command).stderr

    node("warm", "app", "--all")
    for options in (["--mode", "kernel"], ["--mode", "fuse"], ["--rw"]):
        mount = node.mount("app", *options)
        assert (mount / "secret").read_text() == "for root alone"
        assert run("wc", "-c", mount / "small").stdout.startswith("5000 ")
        assert denied("cat", mount / "secret") and denied("cat", mount / "link") and denied("ls", mount / "private")
        check_setuid_is_ignored(run, mount)
        assert denied("head", "-c1", mount / "zero")
        assert run("touch", mount / "new").returncode

    assert denied("cat", node.cached("files")[0]) and denied("ls", node.state / "fuse")
    assert "belongs to user 0" in node.refused("shutdown", "--force", **ordinary_user)
    assert "belongs to user 0" in node.refused("umount", mount, **ordinary_user)

    # Each guard holds by itself, should an administrator open the one before it.
    node.cache.chmod(0o755)
    node.state.chmod(0o755)
    assert all(denied("ls", node.cache / "data" / name) for name in ("files", "segments", "documents"))
    assert all(denied("ls", node.state / name) for name in ("fuse", "layers", "mounts"))
    assert "Permission denied" in node.ask_as(ordinary_user, "shutdown").stderr
    (node.state / "control.sock").chmod(0o666)
    assert json.loads(node.ask_as(ordinary_user, "shutdown").stdout)["kind"] == "Denied"
    assert len(node.call("mounts")) == 3


def test_an_ordinary_user_mounts_through_fusermount3_and_keeps_it_private(new_node):
    node = new_node(user=True)
    mount = node.directory / "mnt"
    assert "in fuse mode (kernel mode needs root)" in node("mount", "app", mount).stdout
    probe = node.probe(mount / "medium")
    assert probe.read("mmap", 0, 3 << 20) == "right"
    check_setuid_is_ignored(node.run, mount)
    assert node.run("head", "-c1", mount / "zero").returncode

    other = {**node.user, "user": 65533, "group": 65533}
    assert node.run("ls", mount, **other).returncode and node.run("ls", node.cache, **other).returncode
    assert "belongs to user 65534" in node.refused("mounts", user=0)

    assert "--rw needs root" in node.refused("mount", "app", node.directory / "rw", "--rw")
    assert "kernel mode needs root" in node.refused("mount", "app", node.directory / "k", "--mode", "kernel")
    assert "needs root" in node.refused("run", "app", "--", "true")
    assert "is busy" in node.refused("umount", mount)
    probe.process.kill()
    probe.process.wait()
    node("umount", mount)
    assert not is_mounted(mount)
    wait_until(lambda: not node.workers(), "the worker to end with its mount", 20)


def test_the_http_port_is_on_loopback_counts_reads_and_changes_nothing(new_node):
    node = new_node(listen=str(port := free_port()))
    mount = node.mount("app")
    assert node.probe(mount / "big").read("read", 9 << 20) == "right"
    listening = [each.laddr for each in node.supervisor.net_connections() if each.status == psutil.CONN_LISTEN]
    assert listening == [("127.0.0.1", port)]

    def get(path, method="GET"):
        with urllib.request.urlopen(urllib.request.Request(f"http://127.0.0.1:{port}{path}", method=method)) as reply:
            return reply.read().decode()

    served, printed = json.loads(get("/stats")), node.json("stats")
    assert served.keys() == printed.keys() and served["tiers"]["store"]["hits"] == printed["tiers"]["store"]["hits"] > 0
    (image,) = served["images"]
    assert 4096 <= image["resident"] < image["size"]
    assert "casfs_" in get("/metrics") and get("/healthz")
    for method in ("POST", "PUT", "DELETE"):
        with pytest.raises(urllib.error.HTTPError) as caught:
            get("/stats", method)
        with caught.value as refusal:  # It holds the connection open.
            assert refusal.code in (405, 501)
    assert os.path.ismount(mount)


def test_a_users_daemon_starts_beside_the_snapshots_of_roots(new_node, make_directory):
    (snapshots := make_directory() / "snapshots").mkdir(mode=0o700)
    node = new_node(user=True, snapshotter_root=str(snapshots))
    assert node.json("cache", "ls")["images"] == []
