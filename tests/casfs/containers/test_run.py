import contextlib
import os
import pty
import signal
import subprocess
import termios
from pathlib import Path

import psutil
import pytest

from cache_tiers.errors import Denied
from casfs.containers.runtimes import find_runtime
from tests.support.layers import busybox_image, file, layer
from tests.support.node import COMMAND
from tools import servers

both = pytest.mark.parametrize("runtime", ["runc", "runsc"])


def leftovers(node):
    mounts = [line for line in Path("/proc/mounts").read_text().splitlines() if f"{node.state}/mounts/" in line]
    return mounts + os.listdir(node.state / "mounts")


def started(node, script, *options):
    child = node.start("run", *options, "box", "--", "sh", "-c", script, stdout=subprocess.PIPE, text=True)
    assert child.stdout.readline() == "up\n"
    return child


@both
def test_the_images_config_applies(node, runtime):
    assert node("run", "--runtime", runtime, "app").stdout == "1000 /srv 1 /tmp\n"


@both
def test_root_has_its_groups_when_the_image_names_no_user(node, runtime, tmp_path):
    accounts = layer(file("etc/passwd", "root:x:0:5::/root:/bin/sh\n"), file("etc/group", "wheel:x:10:root\n"))
    node("index", busybox_image(tmp_path, accounts), "wheel")
    assert node("run", "--runtime", runtime, "wheel", "--", "id", "-G").stdout.split() == ["5", "10"]


@both
def test_the_callers_umask_does_not_reach_the_container(node, runtime, short_path):
    (short_path / "a").write_text("weights\n")
    options = ["--runtime", runtime, "-u", "app", "-w", "/new/work", "-v", f"{short_path}:/models/a"]
    script = "cat /models/a/a; umask; stat -c %a / /models /new /new/work /etc/hosts"
    done = node("run", *options, "box", "--", "sh", "-c", script, umask=0o077)
    assert done.stdout.split() == ["weights", "0022", "755", "755", "755", "755", "644"]


def test_the_images_files_are_on_the_device_of_their_directories(node):
    assert node("run", "box", "find", "/srv", "-xdev", "-type", "f").stdout.split() == ["/srv/a", "/srv/b"]
    assert len(set(node("run", "box", "--", "stat", "-c", "%d", "/", "/srv", "/srv/a").stdout.split())) == 1


def test_options_override_the_config(node):
    assert node("run", "app", "-u", "root", "-w", "/new", "-e", "A=2").stdout == "0 /new 2 /root\n"
    assert node("run", "--entrypoint", "echo", "app", "x", "-e", "--help").stdout == "x -e --help\n"


@both
def test_streams_volumes_network_and_status(node, runtime, tmp_path):
    (tmp_path / "rw").mkdir()
    script = "cat >/rw/in; touch /ro/x; echo new >/srv/a; cat /srv/a /etc/hosts; ip -o link | wc -l; exit 42"
    volumes = ["-v", f"{tmp_path}/rw:/rw", "-v", f"{tmp_path}:/ro:ro"]
    done = node("run", "--runtime", runtime, *volumes, "box", "--", "sh", "-c", script, input="fed", check=False)
    assert done.returncode == 42
    assert "Read-only file system" in done.stderr
    interfaces = len(Path("/proc/net/dev").read_text().splitlines()) - 2
    assert done.stdout == f"new\n{Path('/etc/hosts').read_text()}{interfaces}\n"
    assert (tmp_path / "rw/in").read_text() == "fed"
    assert node("run", "box", "head", "-c3", "/srv/a").stdout == "AAA"
    servers.wait_until(lambda: not leftovers(node), "the root to go")


def test_runsc_goes_on_where_a_log_ends(node, tmp_path):
    with (tmp_path / "log").open("w") as log:
        print("earlier", file=log, flush=True)
        child = node.start("run", "--runtime", "runsc", "box", "sh", "-c", "echo a; echo b >&2", stdout=log, stderr=log)
        assert child.wait(30) == 0
    assert sorted((tmp_path / "log").read_text().split()) == ["a", "b", "earlier"]


def test_a_runtimes_refusal_is_passed_on(node, tmp_path):
    (tmp_path / "crun").write_text("#!/bin/sh\necho cgroups in hybrid mode >&2; exit 1\n")
    (tmp_path / "crun").chmod(0o755)
    done = node("run", "--runtime", "crun", "app", check=False, env={"PATH": f"{tmp_path}:{os.environ['PATH']}"})
    assert "cgroups in hybrid mode" in done.stderr
    assert "crun could not start the container" in done.stderr


def test_a_container_is_confined(node):
    script = (
        "grep CapEff /proc/self/status; mount -t tmpfs x /tmp; mknod /none c 60 0; head -c1 /none; wc -c </proc/keys"
    )
    done = node("run", "box", "sh", "-c", script)
    assert done.stdout.split() == ["CapEff:", "00000000a80405fb", "0"]
    assert "mount: permission denied" in done.stderr
    assert "/none: Operation not permitted" in done.stderr


@pytest.mark.parametrize(("command", "status"), [("absent", 127), ("/srv/a", 126)])
def test_a_bad_command_exits_as_in_a_shell(node, command, status):
    done = node("run", "box", command, check=False)
    assert (done.returncode, len(done.stderr.splitlines())) == (status, 1)
    assert command in done.stderr


def test_a_daemon_in_another_mount_namespace_is_named(node):
    node("cache", "ls")
    command = ["unshare", "-m", "--propagation", "private", *COMMAND, "run", "box", "true"]
    done = subprocess.run(command, env=os.environ | node.env, capture_output=True, text=True, timeout=30)
    assert done.returncode == 1 and "in another mount namespace" in done.stderr
    servers.wait_until(lambda: not leftovers(node), "the root to go")


def test_the_cause_of_a_failed_read_is_given(make_node):
    node = make_node()
    node("index", busybox_image(node.directory / "box"), "box")
    for pack in Path(node.store).glob("packs/*/*"):
        pack.write_bytes(bytes(pack.stat().st_size))
    done = node("run", "box", "true", check=False)
    assert done.returncode and "a read of box:latest failed" in done.stderr and "casfs verify" in done.stderr


def test_root_is_asked_for_by_name(monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    with pytest.raises(Denied, match="needs root"):
        find_runtime(None)


@both
def test_signals_reach_the_container(node, runtime):
    child = started(node, "trap 'exit 9' TERM; echo up; while :; do sleep 0.05; done", "--runtime", runtime)
    child.terminate()
    assert child.wait(20) == 9


@both
def test_a_program_with_no_handler_ends_though_it_is_pid_1(node, runtime):
    child = started(node, "echo up; exec sleep 100", "--runtime", runtime)
    child.terminate()
    assert child.wait(20) == 128 + signal.SIGTERM


@both
def test_a_killed_client_leaves_nothing(node, runtime):
    child = started(node, "echo up; sleep 100", "--runtime", runtime)
    processes = psutil.Process(child.pid).children(recursive=True)
    child.kill()
    assert child.stdout.read() == ""
    servers.wait_until(lambda: not leftovers(node), "the root to go")
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            assert process.status() == psutil.STATUS_ZOMBIE


@both
def test_the_terminal_is_passed_through(node, runtime):
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(ours, (31, 101))
    modes = termios.tcgetattr(ours)
    script = "echo up; read line; test -t 0 && echo got $line $(stty size)"
    child = node.start(
        "run", "--runtime", runtime, "box", "sh", "-c", script, stdin=theirs, stdout=theirs, stderr=theirs
    )
    os.close(theirs)
    with open(ours, "r+b", buffering=0) as terminal:
        assert terminal.readline().strip() == b"up"
        terminal.write(b"typed\n")
        while not (line := terminal.readline()).startswith(b"got"):
            assert line.strip() in (b"typed", b"")
        assert line.strip() == b"got typed 31 101"
        assert child.wait(20) == 0
        assert termios.tcgetattr(ours) == modes


@pytest.mark.parametrize(
    ("option", "status"), [("--mount=src=box", 2), ("-v/tmp", 2), ("-e=1", 2), ("-wsrv", 2), ("-v/absent:/a", 1)]
)
def test_a_malformed_option_is_bad_usage(node, option, status):
    assert node("run", option, "box", "true", check=False).returncode == status
