import json
import os

import pytest

from cache_tiers.errors import Error
from casfs.containers.process import find_identity, plan_process
from casfs.containers.request import Request, Volume, parse_env, parse_volumes
from casfs.containers.tree import Tree

CONFIG = json.dumps({"config": {"Entrypoint": ["init"], "Cmd": ["serve"], "Env": ["A=1", "B=2"], "WorkingDir": "app"}})
PASSWD = "root:x:0:5::/root:/bin/sh\nbroken\napp:x:1000:100::/home/app:/bin/sh\n"
GROUP = "users:x:100:\nvideo:x:44:other,app\nnear:x:45:application\nadm:x:10:root\n#old:x:11:root\n"


@pytest.mark.parametrize(
    ("request_", "args"),
    [
        (Request(), ["init", "serve"]),
        (Request(command=("other",)), ["init", "other"]),
        (Request(entrypoint="sh"), ["sh"]),
        (Request(entrypoint="", command=("ls",)), ["ls"]),
    ],
)
def test_the_command_follows_dockers_rules(request_, args):
    assert plan_process(CONFIG, request_).args == args


def test_the_config_is_read_as_go_reads_it():
    config = '{"Config": {"user": "65534", "CMD": ["a"], "entrypoint": null, "env": [null, "A=1"], "workingdir": "/w"}}'
    process = plan_process(config, Request())
    assert (process.user, process.args, process.env["A"], process.cwd) == ("65534", ["a"], "1", "/w")


def test_variables_override_the_images():
    process = plan_process(CONFIG, Request(env=("B=x=y", "C=")))
    assert {name: process.env[name] for name in "ABC"} == {"A": "1", "B": "x=y", "C": ""}
    assert process.cwd == "/app"


@pytest.mark.parametrize(
    ("config", "words"), [('{"config": null}', "no command"), ('{"config": {"Cmd": 1}}', "not valid")]
)
def test_an_image_that_cannot_run_is_refused(config, words):
    with pytest.raises(Error, match=words):
        plan_process(config, Request())


@pytest.fixture(params=["plain", "windows"])
def tree(tmp_path, request):
    (tmp_path / "etc").mkdir()
    for name, text in {"passwd": PASSWD, "group": GROUP}.items():
        saved = text if request.param == "plain" else "\ufeff" + text.replace("\n", "\r\n")
        (tmp_path / "etc" / name).write_bytes(saved.encode())
    return Tree(str(tmp_path))


@pytest.mark.parametrize(
    ("user", "identity"),
    [
        ("", (0, 5, [5, 10])),
        ("root", (0, 5, [5, 10])),
        (":video", (0, 44, [44])),
        ("app", (1000, 100, [100, 44])),
        ("1000", (1000, 100, [100, 44])),
        ("app:video", (1000, 44, [44])),
        ("7", (7, 0, [0])),
        ("7:8", (7, 8, [8])),
    ],
)
def test_users_resolve_in_the_image(tree, user, identity):
    assert find_identity(user, tree) == identity


def test_root_needs_no_account(tmp_path):
    assert find_identity("", Tree(str(tmp_path))) == (0, 0, [0])
    (tmp_path / "etc/passwd").mkdir(parents=True)
    assert find_identity("", Tree(str(tmp_path))) == (0, 0, [0])


@pytest.mark.parametrize("user", ["nobody", "app:wheel", "-1", "4294967296"])
def test_unknown_users_are_refused(tree, user):
    with pytest.raises(Error, match="has no"):
        find_identity(user, tree)


def test_symlinks_stay_inside(tmp_path):
    root, volume = tmp_path / "root", tmp_path / "volume"
    root.mkdir()
    volume.mkdir()
    (tmp_path / "secret").write_text("outside")
    (root / "secret").write_text("inside")
    (root / "up").symlink_to("../secret")
    (root / "absolute").symlink_to(tmp_path / "secret")
    (root / "loop").symlink_to("loop")
    (volume / "back").symlink_to("../secret")
    tree = Tree(str(root), [Volume(str(volume), "/data", False)])
    assert tree.lines("/up") == tree.lines("/data/back") == ["inside"]
    assert tree.find("/absolute") is None
    assert tree.find("/loop") is None


def test_a_fifo_is_never_opened(tmp_path):
    (tmp_path / "etc").mkdir()
    os.mkfifo(tmp_path / "etc/group")
    tree = Tree(str(tmp_path))
    tree.read_ahead("/etc/group")
    with pytest.raises(Error, match="not a plain file"):
        tree.lines("/etc/group")
    with pytest.raises(Error, match="/etc/group is a FIFO"):
        find_identity("", tree)


def test_volumes_are_ordered_parents_first(tmp_path):
    volumes = parse_volumes((f"{tmp_path}:/a/b/:ro", f"{tmp_path}://a"))
    assert [(volume.target, volume.read_only) for volume in volumes] == [("/a", False), ("/a/b", True)]


@pytest.mark.parametrize("text", ["{}", "{}:relative", "{}:/", "{}:/a:z", "{}/missing:/a", ":/a"])
def test_bad_volumes_are_refused(tmp_path, text):
    with pytest.raises(Error):
        parse_volumes((text.format(tmp_path),))


def test_a_bare_variable_is_passed_on(monkeypatch):
    monkeypatch.setenv("PRESENT", "yes")
    monkeypatch.delenv("ABSENT", raising=False)
    assert parse_env(("PRESENT", "ABSENT")) == ("PRESENT=yes",)


def test_a_commands_hash_tells_scripts_apart_and_confirms_no_guess_at_a_secret():
    def hash_of(*command):
        return Request(command=command).command_hash

    assert hash_of("hunter2", "--pin=1234") == hash_of("guessed", "--pin=0000")
    assert len({hash_of("python", *rest) for rest in (["train.py"], ["serve.py"], ["serve.py", "--gpu"])}) == 3
