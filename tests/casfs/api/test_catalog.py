"""Where an image came from, what each name holds of a store, and the short digests that commands print."""

import json
import subprocess
from pathlib import Path

import pytest
from click.testing import CliRunner

import casfs
from cache_tiers.stores.directory import DirectoryStore
from casfs.cli import casfs as commands
from indexer.format import digest_search
from indexer.gc.collect import collect
from tests.support.hub import COMMIT, MODEL, mock_hub
from tests.support.indexing import MIB, noise
from tests.support.layers import file, layer, oci_image, push


@pytest.fixture
def store(tmp_path):
    return casfs.Store(tmp_path / "store")


@pytest.fixture
def add(store, tmp_path):
    def add(name, *contents):
        layers = [layer(file(str(number), data)) for number, data in enumerate(contents)]
        return store.index(oci_image(tmp_path / "source", *layers), name)["digest"]

    return add


@pytest.fixture
def run(store):
    def run(*words):
        return CliRunner().invoke(commands, [*words, "--store", store.url], catch_exceptions=False).stdout

    return run


def test_an_image_s_source_follows_it_through_tags_copies_and_a_rollback(store, run, registry, tmp_path, monkeypatch):
    reference = push(oci_image(tmp_path / "source", layer(file("a"))), registry, "origin/app:1")
    ask = ["skopeo", "inspect", "--tls-verify=false", "--format={{.Digest}}", f"docker://{reference}"]
    pushed = f"{registry.address}/origin/app@{subprocess.check_output(ask, text=True).strip()}"
    first = store.index(reference, "app")["digest"]
    assert store.inspect("app")["repositories"] == [f"{registry.address}/origin/app"]
    with mock_hub({"config.json": b"{}"}) as hub:
        hub.become_default(monkeypatch, tmp_path)
        store.index(f"hf:{MODEL}", "app")
    assert f"Source:     hf:{MODEL}@{COMMIT}\n" in run("inspect", "app")
    assert store.inspect(f"app@{first}")["source"] == pushed

    store.tag(f"app@{first}", "prod")
    store.copy("prod", other := casfs.Store(tmp_path / "other"))
    assert other.inspect("prod")["source"] == pushed
    store.index(f"path:{tmp_path}/source", "app")
    assert store.inspect("app")["source"] == "folder"
    sources = [each["source"] for each in json.loads(run("history", "app", "--json"))]
    assert sources == ["folder", f"hf:{MODEL}@{COMMIT}", pushed]
    assert pushed in run("history", "prod")


def test_python_can_say_where_an_image_will_be_pushed(store, tmp_path):
    store.index(oci_image(tmp_path / "source", layer(file("a"))), "app", repository="a.example/app")
    store.tag("app", "app", repository=["b.example/app"])
    store.copy("app", other := casfs.Store(tmp_path / "other"), repository="c.example/app")
    assert other.inspect("app")["repositories"] == ["a.example/app", "b.example/app", "c.example/app"]


def test_what_a_name_holds_alone_is_what_removing_it_frees(store, add, run):
    base = noise(MIB)
    add("a", base, noise(2 * MIB, 1))
    add("b", base + noise(MIB, 2))  # Other layers, and some of the same chunks.
    add("c:1", noise(MIB, 3))
    store.tag("c:1", "c:2")
    usage = store.usage()
    stored, alone = ([row[key] / MIB for row in usage["images"]] for key in ("stored_bytes", "alone_bytes"))
    assert stored == pytest.approx([3, 2, 1, 1], abs=0.02)
    # `base` ends in the middle of a chunk of b's, so the two do not share its last chunk.
    assert 2 < alone[0] < 2.5 and alone[1] == pytest.approx(alone[0] - 1, abs=0.02)
    assert alone[2:] == [0, 0]
    on_disk = sum(path.stat().st_size for path in Path(store.url).rglob("*") if path.is_file())
    assert usage["total_bytes"] == on_disk > usage["named_bytes"] > on_disk - 10_000
    assert [line.split()[0] for line in run("images", "c", "--usage").splitlines()] == ["IMAGE", "c:1", "c:2", "the"]

    run("rm", "a")
    assert store.usage()["named_bytes"] == usage["named_bytes"] - usage["images"][0]["alone_bytes"]
    for _ in range(3):
        collect(DirectoryStore(store.url), grace=0)
    assert (on_disk - store.usage()["total_bytes"]) / MIB == pytest.approx(alone[0], abs=0.02)


def test_each_spelling_of_a_digest_finds_its_image(store, add):
    old, new = add("app:1", b"old"), add("app:1", b"new")
    for digest, data in (old, b"old"), (new, b"new"):
        for text in (
            digest,
            digest[7:],
            digest[:19],
            digest[7:19].upper(),
            f"app@{digest[:19]}",
            f"app:1@{digest[7:30]}",
        ):
            assert store.inspect(text)["digest"] == digest
            assert casfs.FileSystem(store).cat_file(f"{text}:/0") == data
    assert [store.inspect(each[:19])["image"] for each in (old, new)] == [f"unnamed@{old}", f"app:1@{new}"]


def test_a_name_comes_before_a_digest_and_an_unclear_digest_is_refused(store, add, monkeypatch):
    digest = add("app", b"a")
    other = add(digest[7:19], b"b")
    assert [store.inspect(text)["digest"] for text in (digest[7:19], digest[:19])] == [other, digest]
    with pytest.raises(casfs.NotFound, match="starts with 000000000000"):
        store.inspect("blake3:000000000000")
    with pytest.raises(casfs.NotFound, match="no image 000000000000:latest"):
        store.inspect("000000000000")
    monkeypatch.setattr(digest_search, "stored_images", lambda store: [bytes.fromhex(digest[7:19]) + bytes(26)])
    with pytest.raises(casfs.Error, match=f"several digests: .*{digest}"):
        store.inspect(digest[:19])


def test_the_store_s_commands_take_a_short_digest(store, add, run, tmp_path):
    old, new = add("app", b"old")[:19], add("app", b"new")[:19]
    assert (run("cat", old, "0"), (store.download(old) / "0").read_text()) == ("old", "old")
    run("cp", f"app@{old}:/0", str(tmp_path / "copied"))
    assert (tmp_path / "copied").read_text() == "old"
    assert "~ /0" in run("diff", old, new)
    assert json.loads(run("verify", old, "--json"))["images"] == 1
    assert run("checkpoint", "ls", new, "--json").strip() == "[]"
    for words in ["images", old], ["history", f"app@{old}"], ["recode", old], ["tag", old, "back"]:
        printed = run(*words, "--json")
        assert (old in printed, new in printed) == (True, False)
    assert old in run("copy", old, str(tmp_path / "other"), "back")


def test_the_node_s_commands_take_the_digest_that_cache_ls_prints(node, busybox):
    casfs.Store(node.store).index(busybox, "app")
    node("warm", "app", "--all", "--pin")
    [short] = [word for word in node("cache", "ls").stdout.split() if word.startswith("blake3:")]
    assert (node.mount(short) / "bin/sh").exists()
    assert node("run", "--mount", f"type=image,src={short},dst=/m", short, "ls", "/m/etc").stdout == "group\npasswd\n"
    assert short[7:] in node.json("explain", short)["digest"]
    node("warm", "--unpin", short)
    assert [each["pinned"] for each in node.call("cache_list")["images"]] == [False]
