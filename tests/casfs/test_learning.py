"""Learning from starts, the shares of what containers used, and `casfs explain`, on real containers."""

import json
import os
import subprocess
import time
from pathlib import Path

import pytest
from click.testing import CliRunner

from cache_tiers.digest import parse_digest
from cache_tiers.errors import Denied
from cache_tiers.stores.opener import open_store
from casfs.cli.index import index as index_command
from indexer.format.learned import Record, learned_key, load_records, save_records
from indexer.format.profile_reads import Read
from indexer.format.profiles import load_profile
from tests.casfs.test_cold_start import MB, fetched, index, noise, settled, source
from tests.support.layers import busybox_image, file, layer
from tools.servers import wait_until

# The gaps keep each job's files out of the windows that the other's bring.
FILES = {
    "a/one": noise(1, 200_000),
    "a/two": noise(2, 900_000),
    "gap": noise(3, 9 * MB),
    "m/one": noise(4, 200_000),
    "n-gap": noise(5, 9 * MB),
    "z/two": noise(6, 1_500_000),
}
FIRST = ["sh", "-c", "sleep 0.3; cat /a/one /a/two >/dev/null # s3cret"]
SECOND = ["sh", "-c", "sleep 0.3; cat /m/one >/dev/null; sleep 0.3; cat /z/two >/dev/null"]
TAR = ["sh", "-c", "tar c /a /gap /m /n-gap /z | wc -c"]


@pytest.fixture
def app(node, tmp_path):
    node.digest = parse_digest(index(node, tmp_path / "app", FILES, "app:1")["digest"])
    return node


@pytest.fixture
def start(app, make_node):
    """Run a command on an empty node, and return the node once it is idle."""

    def run(command, learn=False, image="app:1"):
        node = make_node(app.store, env={"CASFS_LEARN": str(learn)})
        node("run", image, "--", *command)
        settled(node)
        return node

    return run


def records(app):
    return load_records(open_store(app.store), app.digest)


def paths(reads):
    return [
        path.decode() for path in dict.fromkeys(read.path for read in reads) if not path.startswith((b"/bin", b"/etc"))
    ]


def test_each_command_is_learned_and_merged_and_an_odd_job_is_not(app, start, tmp_path):
    before = {path for path in Path(app.store).rglob("*") if path.is_file()}
    for command in (FIRST, SECOND, TAR):
        start(command, learn=True)
    written = {path for path in Path(app.store).rglob("*") if path.is_file()} - before
    assert written == {Path(app.store, learned_key(app.digest))}
    assert [paths(record.reads) for record in records(app)[1:]] == [["/m/one", "/z/two"], ["/a/one", "/a/two"]]
    assert "s3cret" not in repr(records(app))

    node = start(FIRST)
    account = node.json("explain", "app:1")
    assert account["plans"] == ["learned"] and account["missed"]["bytes"] == account["unused"]["bytes"] == 0
    assert not [wait for wait in account["waits"] if wait["path"].startswith("/a/")]
    assert fetched(node) < 4 * MB and len(records(app)) == 3

    merged = app.json("profile", "app:1", "--learned")
    assert (merged["starts_merged"], merged["starts_left_out"]) == (2, 1)
    assert sorted(paths(load_profile(open_store(app.store), app.digest).reads)) == [
        *("/a/one", "/a/two", "/m/one", "/z/two")
    ]
    assert start(SECOND, learn=True).json("explain")["plans"] == ["recorded"]
    assert len(records(app)) == 1


def test_a_start_with_an_unknown_command_finds_its_job_by_what_it_reads(app, start):
    for command in (SECOND, FIRST):
        start(command, learn=True)
    account = start([*SECOND, "another-argument"]).json("explain")
    waited = {wait["path"] for wait in account["waits"]}
    assert "/m/one" in waited and "/z/two" not in waited
    assert account["unused"]["paths"] == ["/a/two", "/a/one"]


def test_a_server_is_learned_while_it_runs_and_the_next_build_inherits_that(app, make_node, tmp_path):
    node = make_node(app.store, env={"CASFS_LEARN": "true"})
    node.start("run", "app:1", "--", "sh", "-c", "cat /a/two >/dev/null; exec sleep 60")
    wait_until(lambda: records(app), "the record")
    assert not node.json("explain")["ended"]
    rebuilt = index(app, tmp_path / "rebuilt", FILES | {"a/two": noise(7, 1000)}, "app:2")
    assert paths(load_profile(open_store(app.store), parse_digest(rebuilt["digest"])).reads) == ["/a/two"]


def test_the_first_work_of_a_server_that_had_fallen_idle_is_learned(app, make_node, short_path):
    (short_path / "sitecustomize.py").write_text("import casfs.daemon.starts as s; s._SETTLED = s._ENDED = 0.5")
    node = make_node(app.store, env={"CASFS_LEARN": "true", "PYTHONPATH": f"{short_path}:{Path(__file__).parents[2]}"})
    script = "cat /a/two >/dev/null; read request; cat /z/two >/dev/null; exec sleep 60"
    server = node.start("run", "app:1", "--", "sh", "-c", script, stdin=subprocess.PIPE)
    wait_until(lambda: records(app) and "/a/two" in paths(records(app)[0].reads), "the boot's record")
    server.stdin.write(b"\n")
    server.stdin.flush()
    wait_until(lambda: node.json("explain")["ended"], "the end of the start")
    settled(node)  # A start is published just after its end.
    assert paths(records(app)[0].reads) == ["/a/two", "/z/two"]


@pytest.mark.parametrize("fault", ["not a document", "outside the image"])
def test_a_bad_record_changes_nothing_that_is_read(app, make_node, fault):
    store = open_store(app.store)
    reads = [Read(b"/../etc/passwd", 0, 9), Read(b"/a", 0, 9), Read(b"/gap", -5, 1 << 60), Read(b"/gap", 1 << 40, 1)]
    save_records(store, app.digest, [Record(time.time(), None, reads)])
    if fault == "not a document":
        store.put(learned_key(app.digest), b"rot")
    node = make_node(app.store, env={"CASFS_LEARN": "true"})
    assert node("run", "app:1", "--", "cat", "/a/two", text=False).stdout == FILES["a/two"]
    assert settled(node)["errors"]["internal"] == 0 and fetched(node) < 15 * MB
    assert paths(records(app)[0].reads) == ["/a/two"]


def test_explain_and_stats_say_what_was_waited_for_and_whether_the_cache_helped(app, start):
    Path(app.store, "learned").write_text("in the way")
    assert "learned/" in start(SECOND, learn=True).json("explain")["advice"]
    assert "nothing has been learned" in app.refused("profile", "app:1", "--learned")
    Path(app.store, "learned").unlink()

    app("profile", "app:1", "--", *FIRST)
    node = start(["sh", "-c", "sleep 0.3; cat /a/two /m/one >/dev/null"])
    stats = node.stats()
    [account] = stats["starts"]
    assert account["ended"] and account["used"] == stats["used"]
    assert (
        stats["used"]["cached"] == 0 and stats["used"]["prefetched"] >= 900_000 and stats["used"]["waited"] >= 200_000
    )
    assert account["missed"] == {"bytes": 200_000, "files": 1, "paths": ["/m/one"]}
    assert account["unused"]["paths"][0] == "/a/one"
    assert 0 < account["waited_seconds"] < account["seconds"] and account["link_rate"] > 0
    assert " s  /m/one\n" in node("explain", "app:1").stdout
    assert "only of app:1" in node.refused("explain", "other")

    node("run", "app:1", "--", "cat", "/a/two", text=False)
    again = json.loads(node("explain", "--json").stdout)
    assert again["used"]["cached"] >= 900_000 and again["used"]["waited"] == 0
    assert again["advice"].startswith("There is nothing")


def test_the_commands_that_explain_advises_can_be_pasted(app, make_node, tmp_path):
    config = {"Cmd": ["sh", "-c", "cat /a/two /z/two >/dev/null"]}
    app("index", busybox_image(tmp_path / "own", layer(*map(file, FILES, FILES.values())), config=config), "own:1")
    (tmp_path / "sitecustomize.py").write_text(
        "import casfs.observe.explain as e; e._NOTICEABLE = e._NOTICEABLE_SHARE = 0"
    )
    for verb in "profile", "warm":
        node = make_node(app.store, env={"PYTHONPATH": f"{tmp_path}:{Path(__file__).parents[2]}"})
        node("run", "own:1", text=False)
        command = node.json("explain")["advice"].split("`")[1]
        assert command.startswith(f"casfs {verb} ")
        env = {
            name: value
            for name, value in (os.environ | node.env).items()
            if name not in ("CASFS_STORE", "CASFS_CACHE_DIR")
        }
        done = subprocess.run(command, shell=True, env=env, capture_output=True, timeout=60)
        assert done.returncode == 0, done.stderr[-500:]
    assert list(Path(app.store).glob("lineage/own/*")), "the next build would not inherit the profile"


def test_a_tar_of_a_small_image_is_neither_merged_nor_prefetched_for_another_command(node, start, tmp_path):
    index(node, tmp_path / "many", FILES | {f"a/{number}": noise(number, 9) for number in range(40)}, "many:1")
    start(TAR, learn=True, image="many:1")
    merged = node.json("profile", "many:1", "--learned")
    assert (merged["starts_merged"], merged["starts_left_out"], merged["files"]) == (0, 1, 0)
    assert start(FIRST, image="many:1").json("explain")["plans"] == []
    assert start(TAR, image="many:1").json("explain")["plans"] == ["learned"]


def test_a_scan_that_paused_takes_its_record_back(node, make_node, tmp_path):
    files = {f"f/{number}": noise(number, 9) for number in range(1100)}
    node.digest = parse_digest(index(node, tmp_path / "many", files, "many:1")["digest"])
    learner = make_node(node.store, env={"CASFS_LEARN": "true"})
    script = "cat /f/1* | wc -c; read go; tar c /f | wc -c"
    scan = learner.start("run", "many:1", "--", "sh", "-c", script, stdin=subprocess.PIPE)
    wait_until(lambda: records(node), "the record")
    scan.communicate(b"\n", timeout=60)
    settled(learner)
    assert records(node) == []


@pytest.mark.parametrize(("refused", "inherited"), [("put", ["/a/two"]), ("stream", None)])
def test_an_indexer_without_rights_to_the_records_still_indexes(app, tmp_path, monkeypatch, refused, inherited):
    store = open_store(app.store)
    save_records(store, app.digest, [Record(time.time(), None, [Read(b"/a/two", 0, 9)])])
    allowed = getattr(type(store), refused)

    def guarded(self, key, *args, **options):
        if key.startswith("learned/"):
            raise Denied(key)
        return allowed(self, key, *args, **options)

    monkeypatch.setattr(type(store), refused, guarded)
    invoked = CliRunner().invoke(
        index_command, ["--store", app.store, "--json", source(tmp_path / "new", FILES | {"new": b"1"}), "app:2"]
    )
    assert invoked.exit_code == 0, invoked.exception
    profile = load_profile(store, parse_digest(json.loads(invoked.stdout)["digest"]))
    assert (profile and paths(profile.reads)) == inherited
