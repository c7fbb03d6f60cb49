"""Readers carry on when the serving process is killed or replaced, and nothing is lost when every process dies."""

import contextlib
import errno
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

import casfs
from tests.casfs.daemon.nodes import MIB, content, fails_with, is_gone, is_mounted, kill
from tests.casfs.daemon.test_upgrade import RELEASE, checked_out, released
from tests.support.layers import file, layer, oci_image
from tests.support.node import COMMAND
from tools import old_kernel
from tools.servers import accepts, free_port, wait_until
from tools.stress.volumes import read_only


def both_modes(node, *options):
    return [node.mount("app", "--mode", mode, *options) for mode in ("kernel", "fuse")]


def ride_out(node, proxy, mounts, upsets):
    """Each upset meets open files, live mappings, and a read() and a page fault that are waiting for the store."""
    probes = [(node.probe(mount / "big"), how) for mount in mounts for how in ("read", "mmap")]
    offsets = iter(range(38 * MIB, 0, -2 * MIB))
    for upset in upsets:
        proxy.down = True
        for probe, how in probes:
            probe.ask(how, next(offsets))
        node.await_waiting(len(probes))
        upset()
        node.await_waiting(len(probes))
        assert all(probe.is_waiting() for probe, _ in probes)
        proxy.down = False
        assert [probe.answer() for probe, _ in probes] == ["right"] * len(probes)


@pytest.mark.parametrize("missing", [(), ("resend",)], ids=["resend", "journal"])
def test_readers_ride_out_kills_and_a_reload_in_both_modes(node, proxy, missing):
    """In kernel mode `big` comes through the second FUSE connection."""
    node.env |= old_kernel.without(node.directory, *missing)
    mounts = both_modes(node, "--rw")
    listing = os.scandir(mounts[1] / "many")
    names, inode, supervisor = [next(listing).name], (mounts[1] / "big").stat().st_ino, node.supervisor

    def kill_it_while_it_starts_too():
        kill(node.server)
        wait_until(lambda: not all(map(is_gone, supervisor.children())), "the next serving process")
        kill(*(each for each in supervisor.children() if not is_gone(each)))

    ride_out(node, proxy, mounts, [kill_it_while_it_starts_too, lambda: node("daemon", "--reload")])
    names += [entry.name for entry in listing]
    assert len(names) == len(set(names)) == 700
    assert (mounts[1] / "big").stat().st_ino == inode
    assert [(mount / "medium").read_bytes() == content("medium") for mount in mounts] == [True, True]
    assert node.stats()["daemon"]["restarts"] == 2
    assert node.supervisor == supervisor


@pytest.mark.parametrize("missing", [(), ("resend",)], ids=["resend", "journal"])
def test_without_root_readers_ride_out_the_daemon_and_the_worker(new_node, proxy, missing):
    node = new_node(user=True)
    node.env |= old_kernel.without(node.directory, *missing)
    mount = node.mount("app")
    upsets = [lambda: kill(node.server), lambda: node("daemon", "--reload"), lambda: kill(node.workers()[1])]
    ride_out(node, proxy, [mount], upsets)
    kill(node.supervisor, node.server)
    assert node.probe(mount / "medium").read("read", 0) == "EIO"
    node("mount", "app", node.directory / "second")
    assert not is_mounted(mount)


def test_a_reload_follows_a_link_to_a_new_release_and_refuses_a_broken_one(node):
    def release(version, broken=False):
        root = node.directory / version
        shutil.copytree(Path(casfs.__file__).parent, root / "casfs")
        (root / "casfs/__init__.py").write_text(f"__version__ = {version!r}\n")
        if broken:
            (root / "casfs/daemon/server.py").write_text("import what_is_not_installed\n")
        script = f"import os, sys\nos.environ['PYTHONPATH'] = {str(root)!r}\nsys.path.insert(0, {str(root)!r})\n"
        (root / "run").write_text(f"#!{sys.executable}\n{script}from casfs.cli import main\nmain()\n")
        (root / "run").chmod(0o755)
        current.unlink(missing_ok=True)
        current.symlink_to(root)

    current = node.directory / "current"
    release("1.0")
    daemon = subprocess.Popen([current / "run", "daemon"], env=os.environ | node.env)
    try:
        wait_until((node.state / "control.sock").exists, "the daemon")
        probe = node.probe(node.mount("app") / "big")
        release("2.0", broken=True)
        server = node.server
        assert "what_is_not_installed" in node.refused("daemon", "--reload")
        assert node.server == server
        release("3.0")
        assert "now casfs 3.0" in node("daemon", "--reload").stderr
        assert probe.read("mmap", 9 * MIB) == "right"
    finally:
        daemon.terminate()
        assert daemon.wait(30) == 0


def test_a_reload_applies_settings_and_bad_ones_leave_the_daemon_serving(node):
    port = free_port()
    node.config.write_text(f"listen = {port}\n")
    probe = node.probe(node.mount("app") / "big")
    server = node.server
    assert "set `cache-size` in" in node.refused("daemon", "--reload", "--cache-size", "77M")
    node.config.write_text('shared-cache = "memcached://127.0.0.1"\n')
    assert "not reloaded" in node.refused("daemon", "--reload")
    assert node.server == server
    with socket.create_server(("127.0.0.1", 0)) as taken:
        node.config.write_text(f'cache-size = "77M"\nlisten = {taken.getsockname()[1]}\n')
        assert "Address already in use" in node.refused("daemon", "--reload")
    assert node.stats()["cache"]["limit"] == 77_000_000
    assert accepts(port)
    assert probe.read("read", 9 * MIB) == "right"


def test_while_no_serving_process_can_start_reads_wait_and_commands_say_so(node):
    probe = node.probe(node.mount("app") / "big")
    (node.state / "pins").rmdir()
    (node.state / "pins").touch()
    (node.state / "control.sock").rename(node.directory / "socket")
    kill(*node.supervisor.children())
    probe.ask("read", 9 * MIB)
    wait_until((node.state / "control.sock").exists, "the socket to be made again")
    assert "keeps stopping" in node.refused("mounts")
    assert probe.is_waiting()
    (node.state / "pins").unlink()
    assert probe.answer() == "right"


def test_a_stale_record_does_not_claim_a_mount_that_got_its_device_number_or_place(new_node):
    node, other = new_node(), new_node()
    other("warm", "a")
    gone = [node.mount("a"), node.mount("a")]
    kill(node.supervisor, node.server)
    subprocess.run(["umount", *gone], check=True)
    elsewhere = other.mount("a")
    other("mount", "a", gone[1])
    node("cache", "ls")
    assert is_mounted(elsewhere) and is_mounted(gone[1])


def test_after_every_process_has_died_stale_mounts_go_and_writable_layers_stay(node):
    mounts = both_modes(node, "--rw")
    for mount in mounts:
        (mount / "notes").write_text(mount.name)
    kill(node.supervisor, node.server)
    fails_with(errno.ENOTCONN, (mounts[0] / "big").read_bytes)
    node("mount", "app", mounts[0], "--rw")
    assert not is_mounted(mounts[1])
    node("mount", "app", mounts[1], "--rw")
    assert [(mount / "notes").read_text() for mount in mounts] == [mount.name for mount in mounts]
    assert (mounts[0] / "medium").read_bytes() == content("medium")

    kill(node.supervisor)
    assert (mounts[1] / "small").read_bytes() == content("small")
    kill(node.server)
    node("shutdown")
    assert not any(map(is_mounted, [*mounts, node.state / "fuse"]))
    assert len(list(node.state.glob("layers/*/upper/notes"))) == 2


@pytest.fixture
def service(node):
    """Starts the daemon as systemd does: it keeps the descriptor that it is sent, and hands that to the next run."""
    address, stored = node.directory / "notify", {}

    def start(*options, casfs=COMMAND):
        environment = os.environ | node.env | {"NOTIFY_SOCKET": str(address)}
        environment |= {"LISTEN_FDS": str(len(stored)), "LISTEN_FDNAMES": ":".join(stored)}
        script = (
            "".join(f"exec {place}<&{number}; " for place, number in enumerate(stored.values(), 3))
            + 'LISTEN_PID=$$ exec "$@"'
        )
        command = ["bash", "-c", script, "bash", *casfs, "daemon", *options]
        daemon = psutil.Popen(command, env=environment, pass_fds=list(stored.values()))
        stack.callback(lambda: daemon.poll() is None and kill(*daemon.children(), daemon))
        while (notice := socket.recv_fds(listener, 4096, 1))[0] != b"READY=1":
            assert not notice[0].startswith(b"FDSTOREREMOVE"), "the daemon gave up a FUSE connection"
            stored.update((notice[0].decode().rpartition("=")[2], number) for number in notice[1])
        return daemon

    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as listener, contextlib.ExitStack() as stack:
        stack.callback(lambda: [os.close(number) for number in stored.values()])
        listener.bind(str(address))
        listener.settimeout(30)
        yield start


@pytest.mark.parametrize("missing", [(), ("resend",)], ids=["resend", "journal"])
def test_readers_ride_out_a_restart_of_the_service_and_commands_wait_for_it(node, proxy, service, missing):
    node.env |= old_kernel.without(node.directory, *missing)
    daemons = [service()]

    def restart():
        daemons[-1].terminate()
        assert daemons[-1].wait(30) == 0
        command = node.start("mount", "a", node.directory / "meanwhile")
        assert "--force" in node.refused("shutdown")
        daemons.append(service())
        assert command.wait(30) == 0

    def kill_and_restart():
        kill(daemons[-1], node.server)
        daemons.append(service())

    mounts = both_modes(node)
    node.call("warm", store=node.store, image="a", everything=True, pin=False)
    ride_out(node, proxy, mounts, [restart, kill_and_restart])
    assert node.supervisor_pid == daemons[-1].pid
    node("shutdown", "--force")


def test_a_restart_of_the_service_upgrades_the_release_under_readers(service, node, make_directory):
    release = checked_out(RELEASE, make_directory())
    daemon = service(casfs=[release / "casfs"])
    node.store = str(node.directory / "store")
    node.env["CASFS_STORE"] = node.store
    released(release, node, "index", oci_image(node.directory / "app", layer(file("big", content("big")))), "app")
    probes = [node.probe(mount / "big") for mount in both_modes(node, "--rw")]
    daemon.terminate()
    assert daemon.wait(30) == 0
    for probe in probes:
        probe.ask("read", 30 * MIB)
    service()
    assert [probe.answer() for probe in probes] == ["right"] * 2
    assert is_mounted(f"{node.cache}-state/fuse") and not is_mounted(node.cache / "fuse")
    node("shutdown", "--force")


def test_a_restart_of_the_service_serves_the_mounts_whatever_else_fails(node, service):
    def restart(*options):
        daemons[-1].terminate()
        assert daemons[-1].wait(30) == 0
        probe.ask("read", 8 * len(daemons) * MIB)
        daemons.append(service(*options))
        assert probe.answer() == "right"

    daemons = [service()]
    probe = node.probe(node.mount("app") / "big")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        restart("--listen", str(port), "--shared-cache", "memcached://:secret@127.0.0.1")
        warnings = " ".join(node.stats()["daemon"]["warnings"])
        assert "shared cache" in warnings and f"listen on {port}" in warnings and "secret" not in warnings
    wait_until(lambda: accepts(port), "the daemon to take the port", 10)
    with read_only(node.cache), read_only(node.state):
        restart("--listen", "no port")
    assert len(node.json("mounts")) == 1
    node("shutdown", "--force")
