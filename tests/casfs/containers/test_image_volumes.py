"""`--mount type=image` on `casfs run`, `casfs profile` and `casfs checkpoint create`."""

import json
import shutil
import subprocess
import threading
from pathlib import Path

import pytest

from cache_tiers.digest import parse_digest
from cache_tiers.errors import Error
from cache_tiers.stores.opener import open_store
from casfs.containers.images import mounted_images
from casfs.containers.request import ImageVolume, Volume, parse_mounts
from casfs.control.client import Client
from indexer.format import checkpoints, names, profiles
from tests.casfs.containers.test_run import both, leftovers, started
from tests.support.indexing import MIB, noise
from tools import servers

MODEL = "--mount=type=image,src=model,dst=/model"
PAUSE = "touch /tmp/ready; while [ -e /run/casfs/checkpointing ]; do sleep 0.05; done"


def index_model(node, name, version):
    folder = node.directory / f"{name}-{version}"
    (folder / "sub").mkdir(parents=True)
    (folder / "config").write_text(f"{version}\n")
    (folder / "weights").write_bytes(noise(MIB, seed=version))
    (folder / "unused").write_text("unused")
    return node.json("index", f"path:{folder}", name)["digest"]


@pytest.fixture(scope="module")
def model(node):
    return index_model(node, "model", "one")


def paths_of(profile):
    return list(dict.fromkeys(read.path.decode() for read in profile.reads))


def profiled(node, name):
    store = open_store(node.store)
    return paths_of(profiles.load_profile(store, names.resolve(store, names.parse_image(name))))


@pytest.mark.parametrize(
    ("text", "target"),
    [
        ("type=image,src=m:1,dst=/a/", "/a"),
        ("target=//a,Source=m:1,TYPE=image,readonly", "/a"),
        ("type=image,source=m:1,destination=/a=b,ro=true", "/a=b"),
        ('type=image,src=m:1,"dst=/a,""b"""', '/a,"b"'),
    ],
)
def test_dockers_spellings(text, target):
    assert parse_mounts((text, text), ()) == (ImageVolume("m:1", target),)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "type=image, the only type"),
        ("type=bind,src=/a,dst=/b", "use -v"),
        ("type=image,dst=/b", "has no src"),
        ("type=image,src=m", "has no dst"),
        ("type=image,src=m,dst=b", "not an absolute path"),
        ("type=image,src=m,dst=/b/..", "hide the whole image"),
        ("type=image,src=m,dst=/b,readonly=false", "always mounted read-only"),
        ("type=image,src=m,dst=/b,image-subpath=x", "no field 'image-subpath'"),
        ("type=image,src=m,source=n,dst=/b", "src twice"),
        ('type=image,src=m,"dst=/b', "badly quoted"),
        ("type=image,src=m,dst=/host/", "both -v and --mount are on /host"),
        ("type=image,src=m,dst=/first", "two images are mounted on /first"),
    ],
)
def test_a_bad_mount_is_refused(text, words):
    with pytest.raises(Error, match=words):
        parse_mounts(("type=image,src=first,dst=/first", text), (Volume("/tmp", "/host", False),))


@both
def test_images_are_mounted_read_only_among_other_volumes(node, model, runtime, tmp_path):
    (tmp_path / "inner").write_text("host\n")
    options = [MODEL, "--mount", "type=image,src=box,dst=/tools", "-v", f"{tmp_path}:/model/sub", "-u", "1234"]
    script = "cat /model/config /model/sub/inner"
    tmp_path.chmod(0o755)
    done = node("run", "--runtime", runtime, "box", *options, "/tools/bin/busybox", "sh", "-c", script, check=False)
    assert (done.stdout, done.returncode) == ("one\nhost\n", 0), done.stderr
    assert (
        "Read-only file system"
        in node("run", "--runtime", runtime, MODEL, "box", "rm", "/model/config", check=False).stderr
    )
    servers.wait_until(lambda: not leftovers(node), "the mounts to go")


def test_a_mount_that_cannot_be_made_is_named_and_leaves_nothing(node, model, tmp_path):
    assert "no image absent:latest" in node.refused("run", MODEL, "--mount=type=image,src=absent,dst=/a", "box", "true")
    assert "no image absent:latest" in node.refused("run", MODEL, "absent", "true")
    assert "mounted on /model/new, as" in node.refused("run", MODEL, "-v", f"{tmp_path}:/model/new", "box", "true")
    servers.wait_until(lambda: not leftovers(node), "the mounts to go")


def test_no_mount_waits_for_another(node, model):
    together = threading.Barrier(3, timeout=20)

    class Meeting(Client):
        def call(self, op, *args, **options):
            together.wait()
            return super().call(op, *args, **options)

    node("run", "box", "true")
    volumes = [ImageVolume("model", "/a"), ImageVolume("app", "/b")]
    with mounted_images(Meeting(node.cache), node.store, "box", volumes, print, prefetch=True) as images:
        assert Path(images.binds[0].source, "config").read_text() == "one\n"


@both
def test_a_killed_client_leaves_no_volume(node, model, runtime):
    child = started(node, "exec 3</model/weights; echo up; sleep 100", "--runtime", runtime, MODEL)
    assert sum(name.endswith(".lease") for name in leftovers(node)) == 2
    child.kill()
    assert child.stdout.read() == ""
    servers.wait_until(lambda: not leftovers(node), "the mounts to go")


def test_each_image_gets_a_profile_that_a_start_fetches(node, model, make_node):
    mounts = [MODEL, "--mount=type=image,src=model,dst=/twin", "--mount=type=image,src=app,dst=/unread"]
    command = ["md5sum", "/srv/a", "/model/weights", "/twin/config"]
    summary = json.loads(node("profile", "--json", "--replace", *mounts, "box", *command).stdout)
    assert summary["commands"] == [command[:1]]
    found = [(each["image"], each["target"], each["files"]) for each in summary["mounts"]]
    assert found == [("model", "/model", 2), ("model", "/twin", 2), ("app", "/unread", 0)]
    assert summary["mounts"][0]["digest"] == model != summary["digest"]
    assert profiled(node, "model") == ["/weights", "/config"]
    assert "/srv/a" in profiled(node, "box")

    cold = make_node(store=node.store)
    started(cold, "echo up; sleep 100", MODEL)
    wait_for_prefetch(cold, model)


def wait_for_prefetch(node, digest):
    """The container has read nothing of this image."""

    def fetched():
        return any(image["digest"] == digest and "profile fetched" in str(image) for image in node.stats()["images"])

    servers.wait_until(fetched, "the volume's prefetch")


@both
def test_a_checkpoint_matches_on_the_volumes_digest(node, runtime, make_node, tmp_path):
    name = f"model-{runtime}"
    first = index_model(node, name, runtime)
    script = f"exec 3</m/config; {PAUSE}; cat <&3; [ -e /host/wait ] && sleep 100; cat /m/weights | wc -c"
    options = ["--runtime", runtime, "-v", f"{tmp_path}:/host", "box", "sh", "-c", script]
    arguments = [f"--mount=type=image,src={name},dst=/m", *options]
    saved = json.loads(node("checkpoint", "create", "--json", "--ready-file", "/tmp/ready", *arguments).stdout)
    assert saved["mounts"] == [{"target": "/m", "digest": first}]
    assert f"image@{first}:/m:ro" in saved["volumes"]
    store, key = open_store(node.store), checkpoints.profile_key(parse_digest(first), saved["id"])
    assert paths_of(profiles.PROFILE.decode(store.get(key), key)) == ["/config", "/weights"]

    cold = make_node(store=shutil.copytree(node.store, tmp_path / "store"))
    for _ in range(2):
        cold("gc", "--grace", "0")
    cold("verify")
    (tmp_path / "wait").touch()
    child = cold.start("run", "--restore", "always", *arguments, stdout=subprocess.PIPE, text=True)
    assert child.stdout.readline() == f"{runtime}\n"
    wait_for_prefetch(cold, first)
    (tmp_path / "wait").unlink()

    warmed = make_node(store=shutil.copytree(node.store, tmp_path / "lost"))
    warmed("warm", "box")
    shutil.rmtree(tmp_path / "lost/packs")
    assert warmed("run", "--restore", "always", *arguments).stdout == f"{runtime}\n{MIB}\n"

    second = index_model(node, name, "next")
    done = node("run", *arguments)
    assert done.stdout == f"next\n{MIB}\n"
    assert f"has another image on /m ({first[7:19]}, not {second[7:19]})" in done.stderr
    assert "has other mounts (/m)" in node.refused("run", "--restore", "always", *options)
    done = node("run", "--restore", "always", f"--mount=type=image,src=other@{first},dst=/m", *options)
    assert done.stdout == f"{runtime}\n{MIB}\n"

    node("checkpoint", "rm", saved["id"])
    assert not list(store.list("checkpoints/"))
