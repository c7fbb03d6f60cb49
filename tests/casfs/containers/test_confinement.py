"""Capabilities, the seccomp filter and read-only volumes, under each runtime."""

import os
import shutil
import subprocess

import pytest

from cache_tiers.errors import Denied, Error
from casfs.containers import confinement
from casfs.containers.confinement import Confinement, parse_confinement
from tests.casfs.checkpoints.test_restore import PAUSE, create

# Each call has arguments that do nothing, so without a filter it succeeds or fails with another error than EPERM.
PROBE = r"""
#define _GNU_SOURCE
#include <errno.h>
#include <pthread.h>
#include <sched.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>
#define TRY(name, ...) printf("%s=%s\n", name, syscall(__VA_ARGS__) < 0 ? strerrorname_np(errno) : "ok")
static void *nothing(void *given) { return given; }
int main(void) {
    pthread_t thread;
    printf("thread=%s\n", pthread_create(&thread, 0, nothing, 0) ? "failed" : "ok");
    TRY("io_uring", SYS_io_uring_setup, 0L, 0L);
    TRY("keyctl", SYS_keyctl, -1L, 0L);
    TRY("unshare", SYS_unshare, 0L);
    TRY("clone", SYS_clone, (long)(CLONE_NEWUSER | CLONE_FS), 0L, 0L, 0L, 0L);
    TRY("clone3", SYS_clone3, 0L, 0L);
    TRY("mempolicy", SYS_get_mempolicy, 0L, 0L, 0L, 0L, 0L);
    TRY("vsock", SYS_socket, (long)AF_VSOCK, -1L, 0L);
    TRY("alg", SYS_socket, (long)AF_ALG, -1L, 0L);
    TRY("inet", SYS_socket, (long)AF_INET, (long)SOCK_STREAM, 0L);
    TRY("no_aslr", SYS_personality, 0x40000L);
}
"""
REFUSED = dict.fromkeys(["io_uring", "keyctl", "unshare", "clone", "mempolicy", "vsock", "alg", "no_aslr"], "EPERM")
DEFAULT = {"thread": "ok", "inet": "ok", "clone3": "ENOSYS"} | REFUSED
NET_RAW = 1 << 13


@pytest.fixture(scope="module")
def probe(make_directory):
    """The options that put the program at /probe."""
    program = make_directory() / "probe"
    subprocess.run(["gcc", "-static", "-pthread", "-xc", "-o", program, "-"], input=PROBE, text=True, check=True)
    return ["-v", f"{program}:/probe:ro"]


def path_with(folder, name, script):
    (folder / name).write_text(f"#!/bin/sh\n{script}\n")
    (folder / name).chmod(0o755)
    return {"PATH": f"{folder}:{os.environ['PATH']}"}


@pytest.fixture(params=["runc", "crun", "runsc"])
def run(request, node, make_directory):
    # crun refuses a host that mixes both versions of cgroups, so it gets a mount namespace without version 2's.
    unmix = 'at=/sys/fs/cgroup/unified; umount $at 2>/dev/null && mount -t tmpfs none $at; exec "$0" "$@"'
    env = path_with(make_directory(), "crun", f"exec unshare -m sh -c '{unmix}' {shutil.which('crun')} \"$@\"")
    return lambda *arguments: node("run", "--restore=never", "--runtime", request.param, *arguments, env=env)


REPORT = "/probe; echo capabilities=$(awk '/CapEff/ {print $2}' /proc/self/status)"


def answers(done):
    found = dict(line.split("=") for line in done.stdout.split())
    return int(found.pop("capabilities"), 16), found


def test_by_default_dockers_refusals_apply_and_raw_sockets_are_gone(run, probe):
    capabilities, calls = answers(run(*probe, "box", "sh", "-c", REPORT))
    assert (capabilities, calls) == (0xA80425FB & ~NET_RAW, DEFAULT)


def test_the_filter_follows_added_capabilities(run, probe):
    added = ["--cap-add", "net_raw", "--cap-add=CAP_SYS_ADMIN", "--cap-add", "SYS_NICE"]
    capabilities, calls = answers(run(*probe, *added, "box", "sh", "-c", REPORT))
    assert capabilities == 0xA80425FB | 1 << 21 | 1 << 23
    assert {name for name in DEFAULT if calls[name] != DEFAULT[name]} >= {"unshare", "clone", "mempolicy"}
    assert (calls["io_uring"], calls["keyctl"]) == ("EPERM", "EPERM")


def test_unconfined_turns_the_filter_off(node, probe):
    _, calls = answers(node("run", *probe, "--security-opt", "seccomp=unconfined", "box", "sh", "-c", REPORT))
    assert "EPERM" not in {calls[name] for name in REFUSED if name != "io_uring"}  # A sysctl may forbid io_uring.


@pytest.mark.skipif(os.uname().machine != "x86_64", reason="the program is in x86 assembly")
def test_a_32_bit_program_runs_under_the_same_filter(node, tmp_path):
    unshare_and_exit = "_start: mov $310, %eax; xor %ebx, %ebx; int $0x80; mov %eax, %ebx; mov $1, %eax; int $0x80"
    build = ["gcc", "-m32", "-static", "-nostdlib", "-xassembler", "-o", tmp_path / "program", "-"]
    subprocess.run(build, input=f".globl _start; {unshare_and_exit}\n", text=True, check=True)
    assert node("run", "-v", f"{tmp_path}:/v", "box", "/v/program", check=False).returncode == 255  # -EPERM


@pytest.mark.parametrize("runtime", ["runc", "runsc"])
def test_a_checkpoint_keeps_its_confinement_and_restores_only_with_the_same(node, probe, runtime):
    arguments = ["--runtime", runtime, *probe, "box", "sh", "-c", f"{PAUSE}; {REPORT}"]
    create(node, *arguments)
    assert answers(node("run", "--restore", "always", *arguments)) == (0xA80425FB & ~NET_RAW, DEFAULT)
    other = ["--cap-drop", "CHOWN", "--security-opt", "seccomp=unconfined"]
    assert "other settings (capabilities, seccomp)" in node.refused("run", "--restore", "always", *other, *arguments)


@pytest.fixture
def nested(short_path):
    """A folder with a file system mounted below it."""
    (below := short_path / "a b\\é/below").mkdir(parents=True)
    subprocess.run(["mount", "-t", "tmpfs", "tmpfs", below], check=True)
    (below / "kept").write_text("kept")
    yield below.parent
    subprocess.run(["umount", "--lazy", below], check=True)


def test_a_read_only_volume_covers_the_mounts_below_it(run, nested):
    volumes = ["-v", f"{nested}:/ro:ro", "-v", f"{nested}:/rw", "-v", f"{nested}:/ro2:ro", "-v", f"{nested}:/ro2/below"]
    done = run(*volumes, "box", "sh", "-c", "touch /ro/below/a /rw/below/b /ro2/below/c; cat /ro/below/kept")
    assert (done.stdout, done.stderr) == ("kept", "touch: /ro/below/a: Read-only file system\n")
    assert (sorted(os.listdir(nested / "below")), (nested / "c").exists()) == (["b", "kept"], True)


@pytest.mark.parametrize("runtime", ["runc", "runsc"])
def test_the_mounts_below_are_still_read_only_after_a_restore(node, nested, runtime):
    arguments = [
        "--runtime",
        runtime,
        "-v",
        f"{nested}:/v:ro",
        "box",
        "sh",
        "-c",
        f"{PAUSE}; touch /v/below/a; ls /v/*",
    ]
    create(node, *arguments)
    assert node("run", "--restore", "always", *arguments).stdout == "kept\n"


def test_a_runtime_that_would_ignore_that_is_refused(node, nested, tmp_path):
    script = f'[ "$1" = --version ] && exec echo runc version 1.0.3\nexec {shutil.which("runc")} "$@"'
    env = path_with(tmp_path, "runc", script)
    assert f"would leave {nested}/below writable" in node.refused(
        "run", "-v", f"{nested}:/v:ro", "box", "true", env=env
    )
    assert node("run", "-v", f"{nested}/below:/v:ro", "box", "cat", "/v/kept", env=env).stdout == "kept"


def test_all_means_what_it_does_in_docker(monkeypatch):
    monkeypatch.setattr(confinement, "_bounding_set", lambda: {"KILL", "BPF", "CHOWN"})
    assert parse_confinement(["all"], ["kill"], []).capabilities == {"BPF", "CHOWN"}
    assert parse_confinement(["KILL, bpf"], ["ALL"], []).capabilities == {"KILL", "BPF"}
    assert parse_confinement(["KILL"], ["KILL"], ["seccomp:unconfined", "seccomp=builtin"]) == Confinement()
    with pytest.raises(Denied, match="SYS_TIME: casfs itself runs without"):
        parse_confinement(["SYS_TIME"], [], [])


@pytest.mark.parametrize(
    ("options", "words"),
    [((["NET_ROW"], [], []), "--cap-add 'NET_ROW' is not"), (([], [], ["seccomp=my.json"]), "no --security-opt")],
)
def test_an_unknown_capability_or_option_is_refused_by_name(options, words):
    with pytest.raises(Error, match=words):
        parse_confinement(*options)
