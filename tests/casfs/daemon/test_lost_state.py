"""What the daemon needs is deleted, turns read-only or is taken: it recovers where it can, and says why where not."""

import hashlib
import json
import os
import shutil
import signal
import socket
import subprocess

import pytest
import requests

from casfs.cache_layout import CacheLayout
from tests.casfs.daemon.nodes import MIB, SIZES, content, is_gone, kill
from tests.support.layers import busybox_image, file, layer, oci_image
from tools.servers import free_port, wait_until
from tools.stress.volumes import read_only


def health(port):
    answer = requests.get(f"http://127.0.0.1:{port}/healthz", timeout=30)
    return answer.status_code, answer.text


def wipe(node):
    """The daemon is paused, so that the deletion is complete before it reacts. In tools/chaos, the two overlap."""
    processes = node.supervisor, node.server
    for process in processes:
        process.suspend()
    try:
        subprocess.run(["rm", "-rf", node.cache], check=True, timeout=30)
    finally:
        for process in processes:
            process.resume()


def daemon_check(node):
    return node.json("doctor", check=False)["checks"][-1]


@pytest.mark.parametrize("user", [False, True])
def test_a_cache_that_is_wiped_is_made_again_and_its_mounts_outlive_a_crash(new_node, user):
    node = new_node(user=user)
    node("warm", "a", "--all", "--pin")
    probe = node.probe(node.mount("app") / "big")
    assert probe.read("read", 0) == "right"
    node.settle()
    supervisor, fetched = node.supervisor, node.stats()["tiers"]["store"]["bytes"]
    wipe(node)
    node("warm", "a", "--all")  # The daemon may be first, as it refills a pin by itself.
    assert node.stats()["tiers"]["store"]["bytes"] > fetched
    assert node.supervisor == supervisor and "were deleted" in node.log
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
    supervisor, server = node.supervisor, node.server
    wipe(node)
    supervisor.send_signal(signal.SIGHUP)
    wait_until(lambda: is_gone(server), "the serving process to make way", 20)
    assert probe.read("read", 9 * MIB) == "right"
    assert len(node.json("mounts")) == 1


def test_a_wipe_and_a_crash_lose_no_container_mount_writable_layer_or_pin(make_node):
    node = make_node()
    node("index", busybox_image(node.directory / "box", layer(file("medium", content("medium")))), "box")
    node("index", oci_image(node.directory / "model", layer(file("big", content("big")))), "model")
    node("warm", "box", "--pin")
    live, kept = node.mount("box", "--rw"), node.mount("box", "--rw")
    for mount in live, kept:
        (mount / "notes").write_text("mine")
    node("umount", kept)
    script = "echo mine >/notes; echo up; read go; cat /notes; cat /medium /model/big | sha256sum"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    container = node.start(
        "run", "--mount", "type=image,src=model,dst=/model", "box", "--", "sh", "-c", script, **pipes
    )
    assert container.stdout.readline() == "up\n"

    server = node.server
    server.suspend()
    subprocess.run(["rm", "-rf", "--one-file-system", node.cache], timeout=30)
    kill(server)

    node("mount", "box", kept, "--rw")
    expected = hashlib.sha256(content("medium") + content("big")).hexdigest()
    assert container.communicate("go\n", timeout=30)[0].split() == ["mine", expected, "-"]
    assert [(mount / "notes").read_text() for mount in (live, kept)] == ["mine"] * 2
    assert (live / "medium").read_bytes() == content("medium")
    wait_until(lambda: sum(each["pinned"] for each in node.call("cache_list")["images"]) == 1, "the pin", 40)


@pytest.mark.parametrize("crash", [False, True])
def test_a_pin_that_was_fetched_again_after_a_wipe_mounts_in_an_outage(make_node, crash):
    node = make_node()
    node("index", oci_image(node.directory / "model", layer(file("medium", content("medium")))), "model")
    node.mount("model", "--mode", "fuse")
    node("warm", "model", "--all", "--pin")

    def kinds():
        return {path.suffix for path in node.cache.glob("data/documents/*")}

    needed = {".index", ".locations", ".erofs", ".alias"}
    assert kinds() == needed
    server = node.server
    wipe(node)
    if crash:
        kill(server)
    wait_until(lambda: kinds() == needed and any(node.cache.glob("data/files/*")), "the pin", 40)
    os.rename(node.store, node.directory / "away")
    kill(node.server)
    assert (node.mount("model", "--mode", "kernel") / "medium").read_bytes() == content("medium")


def test_a_mount_straight_after_a_wipe_works_and_the_cache_is_locked_again(node):
    node.mount("a")
    wipe(node)
    node.call("mount", id="0" * 16, store=node.store, image="app", target=str(mount := node.directory / "new"))
    assert (mount / "small").read_bytes() == content("small")
    wait_until(lambda: CacheLayout(node.cache).has_daemon() and (node.cache / "format").exists(), "the lock", 10)
    assert node.cache.stat().st_mode & 0o777 == 0o700


def test_a_users_failed_read_is_logged_after_a_wipe(new_node, proxy):
    node = new_node(user=True, read_timeout="0.2s")
    probe = node.probe(node.mount("app") / "big")
    wipe(node)
    wait_until((node.cache / "daemon.log").exists, "a new log", 10)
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


def test_a_cache_that_was_wiped_after_its_daemon_died_is_taken_up_again(node):
    node.mount("a")
    kill(node.supervisor, node.server)
    subprocess.run(["rm", "-rf", node.cache], capture_output=True)
    assert (node.mount("app") / "small").read_bytes() == content("small")


@pytest.mark.parametrize("directory", ["cache", "state"])
def test_on_a_read_only_disk_reads_outlive_a_crash_and_the_daemon_says_what_is_wrong(new_node, directory):
    port = free_port()
    node = new_node(listen=str(port))
    probes = [node.probe(node.mount("app", "--mode", mode) / "big") for mode in ("kernel", "fuse")]
    with read_only(getattr(node, directory)):
        kill(node.server)
        assert [probe.read("read", 9 * MIB) for probe in probes] == ["right"] * 2
        wait_until(lambda: "Read-only file system" in health(port)[1], "the failure to show", 10)
        finding = daemon_check(node)
        assert (health(port)[0], finding["status"]) == (503, "failed") and "Read-only" in finding["detail"]
    wait_until(lambda: health(port)[0] == 200, "the daemon to recover", 10)
    assert (node.mount("app") / "small").read_bytes() == content("small")


def test_when_no_serving_process_can_start_reads_fail_after_their_timeout(new_node):
    port = free_port()
    node = new_node(listen=str(port), read_timeout="0.1s")
    probes = [node.probe(node.mount("app", "--mode", mode) / "big") for mode in ("kernel", "fuse")]
    server = node.server
    (node.state / "pins").rename(node.directory / "pins")
    (node.state / "pins").touch()
    kill(server)
    for probe in probes:
        probe.ask("read", 9 * MIB)
    assert [probe.answer() for probe in probes] == ["EIO"] * 2
    assert health(port) == (503, "the serving process cannot start: see the daemon's log")
    (node.state / "pins").unlink()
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
