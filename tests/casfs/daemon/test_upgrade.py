"""The released daemon is upgraded to this code, in use or stopped, and its state moves out of the cache."""

import contextlib
import hashlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import casfs
from casfs.cache_layout import CacheLayout
from tests.casfs.daemon.nodes import MIB, NOBODY, content, is_mounted, kill
from tests.casfs.snapshotter.pods import pod
from tests.casfs.snapshotter.pushed import push_layers
from tests.casfs.snapshotter.test_containerd import answers, reconnect
from tests.support.layers import busybox_image, busybox_layer, file, layer
from tests.support.node import Node
from tools import cri
from tools.servers import wait_until

RELEASE, OLDER_RELEASE = "0a0916f", "9748d45"
CHECKOUT = Path(casfs.__file__).parents[1]
LAUNCHER = """#!{python}
import os, sys
os.environ["PYTHONPATH"] = {code!r}
sys.path.insert(0, {code!r})
from casfs.cli import main
main()
"""


def installed(code, directory):
    """Return `directory`, which now has a `casfs` command that runs the packages in `code`."""
    (directory / "casfs").write_text(LAUNCHER.format(python=sys.executable, code=str(code)))
    (directory / "casfs").chmod(0o755)
    return directory


def checked_out(commit, directory):
    (code := directory / "code").mkdir()
    git = ["git", "-c", "safe.directory=*", "-C", CHECKOUT]
    archive = subprocess.run([*git, "archive", commit, "casfs", "indexer", "cache_tiers"], capture_output=True)
    if archive.returncode:
        pytest.fail(f"this test needs commit {commit}: run `git fetch --unshallow` ({archive.stderr.decode()})")
    subprocess.run(["tar", "-x", "-C", code], input=archive.stdout, check=True)
    subprocess.run([sys.executable, "-m", "compileall", "-q", code], check=True)
    return installed(code, code.parent)


@pytest.fixture(scope="module")
def release(make_directory):
    return checked_out(RELEASE, make_directory())


@pytest.fixture(scope="module")
def older_release(make_directory):
    return checked_out(OLDER_RELEASE, make_directory())


def released(release, node, *args):
    done = subprocess.run(
        [release / "casfs", *args], env=os.environ | node.env, capture_output=True, text=True, timeout=60, **node.user
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@contextlib.contextmanager
def released_daemon(release, node, make_directory, *options):
    """Run the release's daemon through a link, and yield a function that upgrades it to this code."""
    link = node.directory / "current"
    link.symlink_to(release)

    def upgrade():
        link.unlink()
        link.symlink_to(installed(CHECKOUT, make_directory()))
        assert node.server.environ()["PYTHONPATH"] != str(CHECKOUT)
        assert "reloaded" in node("daemon", "--reload").stderr
        assert node.server.environ()["PYTHONPATH"] == str(CHECKOUT)

    daemon = subprocess.Popen([link / "casfs", "daemon", *options], env=os.environ | node.env, **node.user)
    try:
        wait_until((node.cache / "control.sock").exists, "the daemon")
        yield upgrade
        stats = node.stats()
        assert stats["daemon"]["restarts"] == 0
        assert {kind for kind, count in stats["errors"].items() if count} <= {"disk"}  # Some tests empty the cache.
    finally:
        daemon.terminate()
        assert daemon.wait(30) == 0


@pytest.fixture(scope="module")
def store(release, make_directory):
    """Written by the release. `box` is a busybox with the files `big` and `medium`; `other` has only `big`, deeper."""
    with contextlib.closing(Node(make_directory(), None, {})) as node:
        box = layer(file("big", content("big")), file("medium", content("medium")))
        released(release, node, "index", busybox_image(node.directory / "box", box), "box")
        other = layer(file("data/big", content("big")[::-1]))
        released(release, node, "index", busybox_image(node.directory / "other", other), "other")
    subprocess.run(["chmod", "-R", "a+rX", node.store], check=True)
    return node.store


@pytest.fixture
def node(make_directory, store):
    with contextlib.closing(Node(make_directory(), store, {})) as node:
        yield node


@pytest.fixture
def user_node(make_directory, store, ordinary_user):
    with contextlib.closing(Node(make_directory(), store, {}, NOBODY)) as node:
        yield node


@pytest.fixture(params=["one file system", "the cache on its own"])
def own_disk(request, node):
    if request.param == "one file system":
        yield False
        return
    node.cache.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "tmpfs", node.cache], check=True)
    yield True
    node("shutdown", "--force")
    subprocess.run(["umount", "--lazy", node.cache], check=True)


def wipe(node):
    subprocess.run(["find", node.cache, "-mindepth", "1", "-delete"], capture_output=True, timeout=30)


def change(mount):
    """Make each kind of change that an overlay stores in its own way."""
    (mount / "note").write_text("kept")
    os.link(mount / "note", mount / "again")
    os.chown(mount / "note", 12, 34)
    os.setxattr(mount / "note", "user.colour", b"red")
    (mount / "medium").unlink()
    shutil.rmtree(mount / "bin")
    (mount / "bin").mkdir()


def check_changes(mount):
    note = (mount / "note").stat()
    assert ((mount / "note").read_text(), note.st_uid, note.st_gid, note.st_nlink) == ("kept", 12, 34, 2)
    assert os.getxattr(mount / "note", "user.colour") == b"red"
    assert not (mount / "medium").exists() and not os.listdir(mount / "bin")


def pinned(node):
    return [each["names"] for each in node.json("cache", "ls")["images"] if each["pinned"]]


def test_a_container_and_open_files_go_on_through_the_upgrade(release, node, make_directory, own_disk):
    script = "exec 3</big; echo up >/log; cat /log; read go; tail -c 4096 <&3 | cmp - /tail && cat /log /medium | wc -c"
    (tail := node.directory / "tail").write_bytes(content("big")[-4096:])
    command = [release / "casfs", "run", "-v", f"{tail}:/tail", "box", "--", "sh", "-c", script]
    with released_daemon(release, node, make_directory) as upgrade:
        mounts = [node.directory / mode for mode in ("kernel", "fuse")]
        for mount in mounts:
            released(release, node, "mount", "box", mount, "--mode", mount.name, "--rw")
            change(mount)
        released(release, node, "warm", "other", "--pin")
        probes = [node.probe(mount / "big") for mount in mounts]
        assert [probe.read("read", 0) for probe in probes] == ["right"] * 2
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen(command, env=os.environ | node.env, **pipes) as container:
            assert container.stdout.readline() == "up\n"

            upgrade()

            assert pinned(node) == [["other:latest"]] and len(node.json("mounts")) == 3
            if not own_disk:
                wipe(node)
            offsets = iter(range(30 * MIB, 0, -6 * MIB))
            assert [probe.read(how, next(offsets)) for probe in probes for how in ("read", "mmap")] == ["right"] * 4
            assert container.communicate("go\n", timeout=30)[0] == f"{3 + 3 * MIB}\n"
        assert container.returncode == 0
        for probe in probes:
            probe.process.kill()
            probe.process.wait()
        for mount in mounts:
            (mount / "later").write_text("after the upgrade")
            assert node.json("umount", mount)["kept"].startswith(f"{node.cache}-state/")
        wait_until(lambda: not (node.cache / "mounts").exists(), "the old mounts' folder to go", 10)
        assert not os.listdir(node.state / "mounts")

        wipe(node)

        for mount in mounts:
            node("mount", "box", mount, "--rw")
            check_changes(mount)
            assert (mount / "later").read_text() == "after the upgrade"
        assert node("run", "box", "--", "echo", "hello").stdout == "hello\n"


def test_a_pod_goes_on_through_the_upgrade_and_a_wipe(release, make_node, make_directory, registry):
    node, host = make_node(), make_directory()
    node.cache.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "tmpfs", node.cache], check=True)
    image = push_layers(node.directory / "images", registry, busybox_layer(), layer(file("big", content("big"))))
    released(release, node, "index", image.archive, "app")
    with contextlib.ExitStack() as stack:
        upgrade = stack.enter_context(released_daemon(release, node, make_directory, *cri.daemon_options(host)))
        wait_until(lambda: answers(host), "the snapshotter")
        containerd = stack.enter_context(cri.cri_containerd(host, sandbox_image=image.reference))
        containerd.pull(image.reference)
        with pod(containerd, image.reference, user="0") as execute:
            upgrade()
            wipe(node)
            assert execute("sha256sum", "/big").split()[0] == hashlib.sha256(content("big")).hexdigest()
            targets = [Path(each["target"]) for each in node.json("mounts")]
            assert len(targets) == 2 and all(each.is_relative_to(node.state) and is_mounted(each) for each in targets)
            reconnect(containerd)
        containerd.collect_garbage()
        wait_until(lambda: not os.listdir(node.state / "mounts"), "the pod's mounts to go", 30)


def test_a_cold_upgrade_moves_layers_and_pins_and_the_release_then_refuses_the_cache(release, node, own_disk):
    released(release, node, "mount", "box", mount := node.directory / "mnt", "--rw")
    released(release, node, "warm", "other", "--pin")
    change(mount)
    kill(node.supervisor, node.server)

    assert pinned(node) == [["other:latest"]] and not is_mounted(mount)
    wait_until(lambda: not list(node.cache.glob("layers/*")), "the layer to be copied", 10)
    node("shutdown")
    with pytest.raises(AssertionError, match=r"newer format \(casfs cache 2\)"):
        released(release, node, "cache", "ls")
    wipe(node)
    node("mount", "box", mount, "--rw")
    check_changes(mount)
    assert len(list(node.state.glob("pins/*.pin"))) == 1


def test_a_layer_that_does_not_fit_in_the_state_directory_stays_usable_until_it_does(release, node):
    released(release, node, "mount", "box", mount := node.directory / "mnt", "--rw")
    (mount / "notes").write_bytes(content("medium"))
    released(release, node, "shutdown", "--force")
    (state := Path(f"{node.cache}-state")).mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", state], check=True)

    node("cache", "ls")
    wait_until(lambda: "a writable layer stays in the cache" in node.log, "the warning", 10)
    node("mount", "box", mount, "--rw")
    assert (mount / "notes").read_bytes() == content("medium")
    subprocess.run(["mount", "-o", "remount,size=10m", state], check=True)
    assert Path(node.json("umount", mount)["kept"]).parents[2] == state
    assert [path.read_bytes() for path in node.directory.glob("*/layers/*/upper/notes")] == [content("medium")]


def test_a_supervisor_whose_files_were_replaced_in_place_upgrades_after_a_crash(release, node, make_directory):
    (code := node.directory / "code").symlink_to(release / "code")
    released(installed(code, make_directory()), node, "mount", "box", mount := node.directory / "old")
    probe = node.probe(mount / "big")
    code.unlink()
    code.symlink_to(CHECKOUT)
    kill(node.server)
    assert probe.read("read", 30 * MIB) == "right"
    assert node.state != node.cache and len(node.json("mounts")) == 1


def test_a_reload_goes_neither_from_an_older_release_nor_back(release, older_release, node, make_directory):
    def reload(before, after):
        (link := make_directory() / "current").symlink_to(before)
        with subprocess.Popen([link / "casfs", "daemon"], env=os.environ | node.env) as daemon:
            try:
                wait_until(lambda: CacheLayout(node.cache).pid.exists() and node.call("ping"), "the daemon")
                server = node.server
                link.unlink()
                link.symlink_to(after)
                complaint = node.refused("daemon", "--reload")
                assert node.server == server
            finally:
                daemon.terminate()
        return complaint

    this = installed(CHECKOUT, make_directory())
    assert "run `casfs shutdown`, and start this release" in reload(older_release, this)
    node("cache", "ls")
    node("shutdown")
    assert "go back to a release" in reload(this, release)


def test_without_root_the_released_worker_reads_from_the_new_daemon(release, user_node, make_directory):
    node = user_node
    with released_daemon(release, node, make_directory) as upgrade:
        released(release, node, "mount", "box", mount := node.directory / "old")
        probe, workers = node.probe(mount / "big"), node.workers()
        assert probe.read("read", 0) == "right"

        upgrade()

        assert [probe.read("read", 30 * MIB), probe.read("mmap", 20 * MIB)] == ["right"] * 2
        assert node.workers() == workers
        assert node.probe(node.mount("box") / "big").read("read", 0, 40 * MIB) == "right"


def test_a_released_worker_restarts_from_files_that_were_replaced_in_place(release, user_node, make_directory):
    node, code = user_node, user_node.directory / "code"
    code.symlink_to(release / "code")
    released(installed(code, make_directory()), node, "mount", "box", mount := node.directory / "old")
    probe = node.probe(mount / "big")
    code.unlink()
    code.symlink_to(CHECKOUT)
    for offset, process in ((30 * MIB, node.workers()[1]), (20 * MIB, node.server)):
        kill(process)
        assert probe.read("read", offset) == "right"
    node("daemon", "--reload")
    assert probe.read("mmap", 10 * MIB) == "right"


def test_this_command_inspects_and_stops_the_released_daemon(release, node, make_directory):
    with released_daemon(release, node, make_directory):
        assert "box" in node("mount", "box", node.directory / "mnt").stdout
        assert "box" in node("stats").stdout
    released(release, node, "mount", "box", node.directory / "mnt")
    node("shutdown", "--force")
    assert not is_mounted(node.directory / "mnt") and not (node.cache / "daemon.pid").exists()
