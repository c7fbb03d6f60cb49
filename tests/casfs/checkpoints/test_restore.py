"""Real checkpoints, under runc with criu and under runsc."""

import contextlib
import functools
import json
import os
import shutil
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import requests

from cache_tiers.digest import parse_digest
from cache_tiers.packs import pack_key
from cache_tiers.stores.opener import open_store
from indexer.format.metadata import load_index, load_locations
from tests.support.indexing import MIB, noise
from tests.support.layers import busybox_image, directory, file, layer
from tests.support.node import CHECKPOINT_KEY, Node
from tests.support.plain_text import files_showing, objects_showing
from tools import servers

PAUSE = "touch /tmp/ready; while [ -e /run/casfs/checkpointing ]; do sleep 0.05; done"
PROGRAM = f"""
born=$(cat /proc/sys/kernel/random/uuid 2>/dev/null || head -c16 /dev/urandom | md5sum | cut -c-32)
echo $born >/written; rm /srv/gone; rm -r /srv/old; mkdir /srv/old; echo new >/srv/old/new
exec 3>>/log; echo before >&3
mkfifo /tmp/fifo; exec 4<>/tmp/fifo; (read word <&4; echo child $word) &
{PAUSE}
echo after >&3; echo woke >&4; wait
[ $born = $(cat /written) ] && echo $born
input=$(timeout 1 cat)
echo $(find /srv -type f | sort) $(cat /log) $(ls /run/casfs 2>/dev/null) $(cat /data/shared) $input
exit ${{input:+7}}
"""


@pytest.fixture(scope="module")
def creator(make_directory):
    with contextlib.closing(Node(make_directory())) as node:
        files = layer(
            directory("srv"), directory("srv/old"), *(file(f"srv/{name}") for name in ("gone", "kept", "old/x"))
        )
        node("index", busybox_image(node.directory / "image", files, config={"Cmd": ["sh", "-c", PROGRAM]}), "app")
        (node.directory / "data").mkdir()
        (node.directory / "data/shared").write_text("volume")
        yield node


@pytest.fixture(scope="module")
def saved_under(creator):
    """Return a runtime's checkpoint of `app`, and the arguments that match it."""

    @functools.cache
    def save(runtime):
        arguments = ["--runtime", runtime, "-v", f"{creator.directory}/data:/data", "-e", "TOKEN=hush", "app"]
        return create(creator, *arguments), arguments

    return save


@pytest.fixture
def saved(saved_under, request):
    return saved_under(getattr(request, "param", "runc"))


each_runtime = pytest.mark.parametrize("saved", ["runc", "runsc"], indirect=True)


def create(node, *arguments):
    return json.loads(node("checkpoint", "create", "--json", "--ready-file", "/tmp/ready", *arguments).stdout)


def run(node, *arguments, **options):
    done = node("run", *arguments, check=False, input="input", **options)
    assert done.returncode == 7, done.stderr
    return done.stdout.splitlines(), done.stderr


@each_runtime
def test_many_restores_on_an_empty_node_go_on_where_the_first_stopped(creator, saved, make_node):
    checkpoint, arguments = saved
    node = make_node(store=creator.store)
    with ThreadPoolExecutor(3) as pool:
        runs = list(pool.map(lambda _: run(node, *arguments), range(3)))
    for (child, born, files), messages in runs:
        assert f"restored checkpoint {checkpoint['id']}" in messages
        assert (child, born) == ("child woke", runs[0][0][1])
        assert files == "/srv/kept /srv/old/new before after environ restored volume input"
    (_, born, files), messages = run(node, "--restore", "never", *arguments)
    assert born != runs[0][0][1]
    assert (files, messages) == ("/srv/kept /srv/old/new before after volume input", "")
    servers.wait_until(lambda: not os.listdir(node.state / "mounts"), "the mounts to go")


def test_a_mismatch_is_explained_without_its_secrets(creator, saved):
    checkpoint, arguments = saved
    _, messages = run(creator, *arguments, "-e", "TOKEN=other")
    assert messages == f"casfs: booting, as checkpoint {checkpoint['id']} has another environment (TOKEN)\n"
    assert "has another command" in creator.refused("run", "--restore", "always", *arguments, "true")
    assert "hush" not in creator("checkpoint", "ls", "--json").stdout


def test_the_first_checkpoint_makes_a_key_and_only_its_holders_restore(creator, make_node, tmp_path):
    first, second = (make_node(tmp_path / "store", env={"CASFS_CHECKPOINT_KEY": ""}) for _ in range(2))
    creator("copy", "app", first.store)
    key, secret = first.state / "checkpoint.key", b"kept-from-the-store"
    script = f": {secret.decode()}; echo $TOKEN >/$TOKEN; {PAUSE}; cat /$TOKEN"
    arguments = [f"-eTOKEN={secret.decode()}", "app", "sh", "-c", script]
    done = first("checkpoint", "create", "--ready-file=/tmp/ready", *arguments)
    assert f"made the checkpoint key {key}: to restore on another node" in done.stderr
    made = done.stdout.split()[1]
    assert first("run", *arguments).stderr == f"casfs: restored checkpoint {made}\n"
    assert not objects_showing(open_store(first.store), secret)

    why = (
        f"casfs: booting, as checkpoint {made} cannot be used, since this node has no checkpoint key in {second.state}"
    )
    assert second("run", *arguments).stderr.startswith(why)
    assert [(each["id"], each["command"]) for each in second.json("checkpoint", "ls")] == [(made, None)]
    assert (
        "encrypted with another key"
        in second("run", *arguments, env={"CASFS_CHECKPOINT_KEY": str(CHECKPOINT_KEY)}).stderr
    )
    # gc, verify and copy have no use for the key.
    second("copy", "--checkpoints", "app", copied := tmp_path / "copied")
    for command in ("gc", "--grace=0"), ("gc", "--grace=0"), ("verify",):
        second(*command, "--store", copied)
    second.config.write_text(f'checkpoint-key = "{key}"')
    assert second("run", "--store", copied, "--restore=always", *arguments).stdout == f"{secret.decode()}\n"

    assert files_showing(first.cache / "data", secret)
    first("checkpoint", "rm", made)
    assert not files_showing(first.cache / "data", secret)
    assert not os.listdir(first.state / "keyring")


def test_a_named_key_file_is_never_made_up(creator, tmp_path):
    create = ["checkpoint", "create", "--ready-file=/tmp/ready", "app"]
    missing = {"CASFS_CHECKPOINT_KEY": str(tmp_path / "typo")}
    assert f"no checkpoint key in {tmp_path}/typo" in creator.refused(*create, env=missing)


def test_a_rebuilt_image_says_why_it_boots(creator, tmp_path):
    old, new = (
        creator.json("index", busybox_image(tmp_path / tag, layer(file("build", tag))), f"built:{tag}")["digest"][7:19]
        for tag in "12"
    )
    command = ["sh", "-c", PAUSE]
    made = create(creator, "built:1", *command)
    why = f"the checkpoint of this name has another image ({old}, not {new})"
    assert creator("run", "built:2", *command).stderr == f"casfs: booting, as {why}\n"
    assert why in creator.refused("run", "--restore", "always", "built:2", *command)
    creator("checkpoint", "rm", made["id"])
    assert creator("run", "built:2", *command).stderr == ""


def test_an_ignored_variable_may_differ(creator, saved):
    checkpoint, arguments = saved
    assert (
        f"restored checkpoint {checkpoint['id']}"
        in run(creator, *arguments, "-e", "TOKEN=x", "--ignore-env", "A, T*")[1]
    )


@pytest.mark.parametrize("runtime", ["runc", "runsc"])
def test_a_restore_never_answers_from_a_stale_volume(creator, tmp_path, runtime):
    (tmp_path / "model").write_text("old")
    (tmp_path / "question").write_text("first")
    script = f"model=$(cat /w/model); echo up >>/w/log; {PAUSE}; echo $model $(cat /w/question); echo down >>/w/log"
    arguments = ["--runtime", runtime, "-v", f"{tmp_path}:/w", "app", "sh", "-c", script]
    made = create(creator, "--ignore-env", "A", "-e", "A=1", *arguments)
    assert (made["inputs"], (tmp_path / "log").read_text()) == (["/w/model"], "up\n")
    (tmp_path / "question").write_text("second")
    (tmp_path / "new").touch()
    assert creator("run", "--restore", "always", "-e", "A=2", *arguments).stdout == "old second\n"
    (tmp_path / "model").write_text("new")
    done = creator("run", *arguments)
    assert done.stdout == "new second\n"
    assert done.stderr == f"casfs: booting, as checkpoint {made['id']} had read /w/model, which has changed\n"


def test_the_trial_changes_no_volume_and_the_first_work_sees_what_it_wrote(creator, short_path):
    folder, single = short_path / "a,b", short_path / "single"
    (folder / "inner").mkdir(parents=True)
    subprocess.run(["mount", "-t", "tmpfs", "tmpfs", folder / "inner"], check=True)
    kept = [folder / "kept", folder / "inner/kept", single]
    for path in kept:
        path.write_text("kept")
    script = f"{PAUSE}; rm /w/kept /w/inner/kept && echo lost >/single && touch /w/answer; sleep 100"
    volumes = ["-v", f"{folder}:/w", "-v", f"{single}:/single"]
    create(creator, "--first-work", f"test -e {folder}/answer", "--timeout=30", *volumes, "app", "sh", "-c", script)
    assert [path.read_text() for path in kept] == ["kept"] * 3
    assert not (folder / "answer").exists()
    servers.wait_until(lambda: not os.listdir(creator.state / "mounts"), "the mounts to go")


def test_a_volume_that_is_a_casfs_mount_matches_by_its_digest(creator, tmp_path):
    for name in ("old", "new"):
        creator("index", busybox_image(tmp_path / name, layer(file("model", name))), name)
    point = creator.mount("old")
    arguments = ["-v", f"{point}:/w", "app", "sh", "-c", f"model=$(cat /w/model); {PAUSE}; echo $model"]
    assert create(creator, *arguments)["inputs"] == ["/w"]
    for name, message in [("old", "restored checkpoint"), ("new", "had read /w, which has changed")]:
        creator("umount", point)
        creator("mount", name, point)
        done = creator("run", *arguments)
        assert (done.stdout, message in done.stderr) == (f"{name}\n", True)
    creator("umount", point)


def test_zeros_and_copies_of_a_volumes_files_are_neither_stored_nor_fetched_twice(creator, make_node, tmp_path):
    (tmp_path / "weights").write_bytes(noise(16 * MIB))
    creator("index", f"path:{tmp_path}", "weights")
    script = "(cat /m/weights; head -c 16m /dev/zero) | dd bs=32M iflag=fullblock 2>/dev/null | (head -c1 >/dev/null; "
    arguments = ["--mount=type=image,src=weights,dst=/m", "app", "sh", "-c", f"{script}{PAUSE}; echo up; sleep 100)"]
    made = create(creator, *arguments)
    assert (made["size"] > 16 * MIB, made["bytes_added"] < 3 * MIB) == (True, True), made
    node = make_node(store=creator.store)
    assert node.start("run", "--restore", "always", *arguments, stdout=subprocess.PIPE).stdout.readline() == b"up\n"
    node.settle()
    assert 16 * MIB < node.stats()["tiers"]["store"]["bytes"] < 22 * MIB


def test_another_runtime_version_boots(creator, saved, tmp_path):
    checkpoint, arguments = saved
    name = checkpoint["runtime"]
    newer = f'#!/bin/sh\n[ "$1" = --version ] && exec echo {name} version 99\nexec {shutil.which(name)} "$@"\n'
    (tmp_path / name).write_text(newer)
    (tmp_path / name).chmod(0o755)
    _, messages = run(creator, *arguments, env={"PATH": f"{tmp_path}:{os.environ['PATH']}"})
    assert "another runtime version" in messages
    assert f"{name} 99" in messages


@each_runtime
def test_a_damaged_checkpoint_boots_with_its_input_intact(creator, saved, make_node, tmp_path):
    checkpoint, arguments = saved
    store = open_store(str(shutil.copytree(creator.store, tmp_path / "store")))
    index = load_index(store, parse_digest(checkpoint["files"]))
    largest = max(range(len(index.chunks)), key=index.chunks.sizes.__getitem__)
    location = load_locations(store, index)[largest]
    with Path(store.url, pack_key(location.pack)).open("r+b") as pack:
        pack.seek(location.offset + location.length // 2)
        pack.write(b"damage")
    node = make_node(store=store.url)
    (_, _, files), messages = run(node, *arguments)
    assert files == "/srv/kept /srv/old/new before after volume input"
    assert f"casfs: booting, as checkpoint {checkpoint['id']} did not restore" in messages
    assert node("verify", check=False).returncode


def test_warm_gc_and_rm_know_checkpoints(creator, saved, make_node, tmp_path):
    checkpoint, arguments = saved
    node = make_node(store=shutil.copytree(creator.store, tmp_path / "store"))
    for _ in range(2):
        node("gc", "--grace", "0")
    node("warm", "app")
    shutil.rmtree(tmp_path / "store/packs")
    run(node, "--restore", "always", *arguments)
    assert checkpoint["id"] in node("checkpoint", "ls", "app").stdout
    node("checkpoint", "rm", checkpoint["id"])
    assert checkpoint["id"] not in node("checkpoint", "ls").stdout
    assert "is no checkpoint" in node.refused("checkpoint", "rm", checkpoint["id"])


@pytest.mark.parametrize("runtime", ["runc", "runsc"])
def test_a_server_that_was_listening_answers_on_the_host(creator, runtime):
    port = servers.free_port()
    httpd, url = f"httpd -p 127.0.0.1:{port} -h /tmp", f"http://127.0.0.1:{port}/page"
    script = f"echo hello >/tmp/page; {httpd} && exec sleep 100"
    arguments = ["--runtime", runtime, "app", "sh", "-c", script]
    ask = f"busybox wget -Y off -O /dev/null {url}"
    creator("checkpoint", "create", "--ready-cmd", ask, "--first-work", ask, *arguments)
    child = creator.start("run", "--restore", "always", *arguments, stderr=subprocess.DEVNULL)
    servers.wait_until(lambda: servers.accepts(port), "the restored server")
    assert requests.get(url, proxies={"http": ""}, timeout=20).text == "hello\n"
    taken = creator.refused("run", "--restore", "always", *arguments)
    assert "did not restore" in taken
    assert "in use" in taken
    child.terminate()
    assert child.wait(20) == 143
    assert not servers.accepts(port)


def test_a_save_that_is_interrupted_while_the_container_is_paused_publishes_nothing(creator, tmp_path):
    interrupt = 'case "$*" in *" checkpoint --image-path"*) kill -INT $PPID;; esac'
    (tmp_path / "runc").write_text(f'#!/bin/sh\n{interrupt}\nexec {shutil.which("runc")} "$@"\n')
    (tmp_path / "runc").chmod(0o755)
    script = f"trap 'exit 0' INT; {PAUSE}"
    command = ["checkpoint", "create", "--runtime=runc", "--ready-file=/tmp/ready", "app", "sh", "-c", script]
    assert "casfs was interrupted" in creator.refused(*command, env={"PATH": f"{tmp_path}:{os.environ['PATH']}"})


def test_a_runtime_that_dies_is_quoted_and_the_program_is_not_blamed(creator, tmp_path):
    (tmp_path / "runsc").write_text(f'#!/bin/sh\nexec {shutil.which("runsc")} --panic-signal=12 "$@"\n')
    (tmp_path / "runsc").chmod(0o755)
    panic = "[ -e $CASFS_ROOT/tmp/up ] && kill -12 $(cat $CASFS_ROOT/../casfs-*/pid); false"
    arguments = ["--runtime", "runsc", "--ready-cmd", panic, "app", "sh", "-c", "touch /tmp/up; sleep 100"]
    message = creator.refused("checkpoint", "create", *arguments, env={"PATH": f"{tmp_path}:{os.environ['PATH']}"})
    assert "no checkpoint was made, as runsc itself failed: panic: " in message


@pytest.mark.parametrize(
    ("options", "script", "words"),
    [
        (
            ["--runtime", "runsc"],
            "nc 127.0.0.1 {port}; {pause}",
            "tried to connect to 127.0.0.1:{port}, and under runsc",
        ),
        (
            ["-v", "{folder}:/data"],
            "exec 3>/data/log; {pause}",
            "process 1 (busybox) has /data/log as descriptor 3, on a volume",
        ),
        (["--runtime", "runsc"], "exec 3>/tmp/x; rm /tmp/x; {pause}", "deleted file"),
        ([], "exit 3", "exited with status 3"),
        (["--timeout", "0.3"], "sleep 100", "/tmp/ready did not appear within 0.3 s"),
        (["--first-work", "false"], "{pause}; exit 3", "--first-work did not succeed on the restored container"),
        ([], "{pause}; exit 3", "exited with status 3 in its trial restore"),
        (["--runtime", "crun"], "", "no checkpoints with crun"),
    ],
)
def test_what_cannot_be_saved_is_refused_by_name(creator, tmp_path, options, script, words):
    with socket.create_server(("127.0.0.1", 0)) as server:
        values = {"port": server.getsockname()[1], "folder": tmp_path, "pause": PAUSE}
        arguments = [word.format(**values) for word in [*options, "app", "sh", "-c", script]]
        before = sorted(Path(creator.store).glob("checkpoints/*/*"))
        assert words.format(**values) in creator.refused(
            "checkpoint", "create", "--ready-file", "/tmp/ready", *arguments
        )
        assert sorted(Path(creator.store).glob("checkpoints/*/*")) == before
