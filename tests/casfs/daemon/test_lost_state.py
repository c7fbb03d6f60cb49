"""What the daemon needs is deleted, turns read-only or is taken: it recovers where it can, and says why where not."""

import json
import os
import shutil
import signal
import socket
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import requests

from tests.casfs.daemon.nodes import MIB, SIZES, content, is_gone, is_mounted, kill
from tools.servers import free_port, wait_until
from tools.stress.volumes import read_only

STOP_DAEMONS = "import os, signal, sys\nif 'daemon' in sys.orig_argv: os.kill(os.getpid(), signal.SIGSTOP)\n"


def health(port):
    answer = requests.get(f"http://127.0.0.1:{port}/healthz", timeout=30)
    return answer.status_code, answer.text


def wipe(node, resume_holder=True):
    """The daemon is paused, so that a test meets one repair. In tools/chaos, repairs overlap the deletion."""
    holder, server = node.holder, node.server
    # To look at root's FUSE mounts, which cannot be removed anyway, `rm` would wait for the serving process.
    doomed = [node.cache] if node.user else [each for each in node.cache.iterdir() if not is_mounted(each)]
    holder.suspend()
    server.suspend()
    try:
        subprocess.run(["rm", "-rf", "--one-file-system", *doomed], capture_output=True, timeout=30)
    finally:
        server.resume()
        if resume_holder:
            holder.resume()


def daemon_check(node):
    return node.json("doctor", check=False)["checks"][-1]


@pytest.mark.parametrize("user", [False, True])
def test_a_cache_that_is_wiped_is_made_again_and_its_mounts_outlive_a_crash(new_node, user):
    node = new_node(user=user)
    node("warm", "a", "--all", "--pin")
    probe = node.probe(node.mount("app") / "big")
    assert probe.read("read", 0) == "right"
    holder = node.holder
    wipe(node)
    assert node.json("warm", "a", "--all")["fetched"] > 0
    assert node.holder == holder and "were deleted" in node.log
    node.settle()
    kill(node.server)
    assert probe.read("mmap", 20 * MIB) == "right"
    assert [each["names"] for each in node.json("cache", "ls")["images"] if each["pinned"]] == [["a:latest"]]
    assert node.stats()["daemon"]["failures"] == []


@pytest.mark.parametrize("user", [False, True])
@pytest.mark.parametrize("how", ["read", "mmap"])
def test_a_read_straight_after_a_wipe_is_answered(new_node, user, how):
    node = new_node(user=user)
    probe = node.probe(node.mount("app") / "big")
    wipe(node)
    assert probe.read(how, 9 * MIB, 30 * MIB) == "right"
    assert len(node.json("mounts")) == 1


@pytest.mark.parametrize("user", [False, True])
def test_mounts_outlive_a_reload_straight_after_a_wipe(new_node, user):
    node = new_node(user=user)
    probe = node.probe(node.mount("app") / "big")
    holder, server = node.holder, node.server
    wipe(node)
    holder.send_signal(signal.SIGHUP)
    wait_until(lambda: is_gone(server), "the serving process to make way", 20)
    assert probe.read("read", 9 * MIB) == "right"
    assert len(node.json("mounts")) == 1


def test_the_reload_command_waits_for_the_repair_of_a_wiped_cache(node):
    probe = node.probe(node.mount("app") / "big")
    holder = node.holder
    wipe(node, resume_holder=False)
    resume = threading.Timer(2, holder.resume)
    resume.start()
    done = node("daemon", "--reload", check=False)
    resume.join()
    assert "reloaded: " in done.stderr
    assert probe.read("read", 9 * MIB) == "right"


def test_a_users_failed_read_is_logged_after_a_wipe(new_node, proxy):
    node = new_node(user=True, read_timeout="0.2s")
    probe = node.probe(node.mount("app") / "big")
    wipe(node)
    wait_until((node.cache / "control.sock").exists, "the repair", 10)
    proxy.down = True
    assert probe.read("read", 9 * MIB) == "EIO"
    wait_until(lambda: "answered EIO" in node.log, "the worker's line", 10)


def test_a_log_that_is_deleted_is_begun_again(node):
    node("cache", "ls")
    (node.cache / "daemon.log").unlink()
    wait_until((node.cache / "daemon.log").exists, "a new log", 10)
    server = node.server
    wait_until(lambda: "deleted" not in os.readlink(f"/proc/{server.pid}/fd/2"), "the serving process to take it", 10)
    node.mount("app")
    wait_until(lambda: "event=mounted" in node.log, "the mount's line", 10)


def test_warming_brings_back_a_file_that_was_just_deleted(node):
    node("warm", "app", "--all")
    [path] = [each for each in node.cached("files") if each.stat().st_size == SIZES["medium"]]
    path.unlink()
    node.call("warm", store=node.store, image="app", everything=True, pin=False)
    assert path.read_bytes() == content("medium")


def test_a_daemon_started_while_the_old_one_takes_its_cache_back_does_not_linger(new_node):
    def daemons():
        found = psutil.process_iter(["cmdline"])
        return [
            each for each in found if (each.info["cmdline"] or [])[-3:] == ["daemon", "--cache-dir", str(node.cache)]
        ]

    node = new_node(user=True)
    node("cache", "ls")
    (node.directory / "sitecustomize.py").write_text(STOP_DAEMONS)
    holder = node.holder
    holder.suspend()
    shutil.rmtree(node.cache)
    with ThreadPoolExecutor() as pool:
        try:
            listing = pool.submit(node, "cache", "ls", env={"PYTHONPATH": str(node.directory)})
            wait_until(lambda: len(daemons()) == 2, "a second daemon", 20)
            (second,) = set(daemons()) - {holder}
        finally:
            holder.resume()
        listing.result()
    lingers = second.is_running()
    kill(second)
    assert not lingers and node.holder == holder


def test_a_cache_that_was_wiped_after_its_daemon_died_is_taken_up_again(node):
    node.mount("a")
    kill(node.holder, node.server)
    subprocess.run(["rm", "-rf", node.cache], capture_output=True)
    assert (node.mount("app") / "small").read_bytes() == content("small")


def test_on_a_read_only_cache_reads_outlive_a_crash_and_the_daemon_says_what_is_wrong(new_node):
    port = free_port()
    node = new_node(listen=str(port))
    probes = [node.probe(node.mount("app", "--mode", mode) / "big") for mode in ("kernel", "fuse")]
    with read_only(node.cache):
        kill(node.server)
        assert [probe.read("read", 9 * MIB) for probe in probes] == ["right"] * 2
        wait_until(lambda: "Read-only file system" in health(port)[1], "the failure to show", 10)
        finding = daemon_check(node)
        assert (health(port)[0], finding["status"]) == (503, "failed") and "Read-only" in finding["detail"]
    wait_until(lambda: health(port)[0] == 200, "the daemon to recover", 10)
    assert (node.mount("app") / "small").read_bytes() == content("small")


@pytest.mark.parametrize("wipes", [1, 2])
def test_the_socket_made_after_a_wipe_outlives_a_crash_on_a_read_only_cache(node, wipes):
    probe = node.probe(node.mount("app") / "big")
    for done in range(wipes):
        wipe(node)
        wait_until(lambda: "were deleted" in node.log and (node.cache / "control.sock").exists(), f"repair {done}", 10)
    node.settle()
    with read_only(node.cache):
        kill(node.server)
        assert probe.read("read", 9 * MIB) == "right"
        wait_until(lambda: "Read-only" in str(node.stats()["daemon"]["failures"]), "the failure to show", 10)


def test_when_no_serving_process_can_start_reads_fail_after_their_timeout(new_node):
    port = free_port()
    node = new_node(listen=str(port), read_timeout="0.1s")
    probes = [node.probe(node.mount("app", "--mode", mode) / "big") for mode in ("kernel", "fuse")]
    server = node.server
    (node.cache / "pins").rename(node.directory / "pins")
    (node.cache / "pins").touch()
    kill(server)
    for probe in probes:
        probe.ask("read", 9 * MIB)
    assert [probe.answer() for probe in probes] == ["EIO"] * 2
    assert health(port) == (503, "the serving process cannot start: see the daemon's log")
    (node.cache / "pins").unlink()
    wait_until(lambda: health(port)[0] == 200, "a serving process", 20)
    wait_until(lambda: all(probe.read("read", 9 * MIB) == "right" for probe in probes), "reads to work", 20)


def test_a_snapshotter_that_could_not_start_or_lost_its_socket_is_started_again(node):
    def answers():
        with socket.socket(socket.AF_UNIX) as probe:
            return probe.connect_ex(str(path)) == 0

    port, path = free_port(), node.directory / "run/snapshotter.sock"
    node("cache", "ls")
    path.mkdir(parents=True)
    settings = {"listen": port, "snapshotter": str(path), "snapshotter-root": str(node.directory / "snapshots")}
    node.config.write_text("".join(f"{key} = {json.dumps(value)}\n" for key, value in settings.items()))
    node("daemon", "--reload")
    wait_until(lambda: health(port)[0] == 503, "the failure to show", 10)
    assert f"containerd is not served: {path} is in use" in health(port)[1]
    for _ in range(2):
        shutil.rmtree(path.parent)
        wait_until(lambda: answers() and health(port)[0] == 200, "the snapshotter", 20)
