import gzip
import json
import os
import socket
import sys

import pytest
from huggingface_hub import constants

from cache_tiers.errors import Damaged, Denied, Error, NotFound, Unavailable, Unsupported
from cache_tiers.stores.opener import open_store
from indexer.format.entries import Kind
from indexer.sources import download, registry
from tests.indexer.sources.reading import describe, read_source
from tests.support.hub import COMMIT, MODEL, listed, mock_hub
from tests.support.indexing import MIB, files_of, index_into, noise
from tools import servers

FILES = {
    "config.json": b"{}",
    "empty": b"",
    "model.safetensors": noise(3 * MIB),
    "onnx/deep/model #1?.onnx": noise(20_000),
    "onnx/é.json": b"[]",
}
SOURCE = f"hf:{MODEL}"


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with mock_hub(FILES) as hub:
        hub.become_default(monkeypatch, tmp_path)
        yield hub


def read_model(source=SOURCE, **options):
    (found,) = read_source(source, **options)
    return {entry.path.decode(): data for entry, data in found if entry.kind == Kind.FILE}


def test_a_commit_gives_one_image_and_is_read_once(hub, make_node):
    node, other = make_node(), make_node()
    first = node.json("index", SOURCE)
    assert (first["image"], first["bytes_read"]) == (f"{MODEL}:latest", sum(map(len, FILES.values())))
    assert files_of(open_store(node.store), MODEL) == {path: data for path, data in FILES.items() if data}
    hub.listing.reverse()
    assert other.json("index", f"{SOURCE}@{COMMIT}", "other")["digest"] == first["digest"]

    for _ in range(2):
        node("gc", "--grace", "0")
    node("verify")
    hub.requests.clear()
    again = node.json("index", f"{SOURCE}@main")
    assert (again["digest"], again["bytes_read"], again["bytes_added"]) == (first["digest"], 0, 0)
    assert all(path.startswith("/api/") for _, path, _ in hub.requests)
    node("index", SOURCE, "part", "--include", "*.json", "--include", "empty", "--exclude", "onnx/")
    assert files_of(open_store(node.store), "part") == {"config.json": b"{}"}


def change(hub, files):
    hub.files = files
    hub.listing = list(map(listed, files, files.values()))


@pytest.mark.parametrize("name", ["model", "another:tag"])
def test_only_files_that_the_store_lacks_are_downloaded(hub, tmp_path, name):
    store = open_store(str(tmp_path / "store"))
    index_into(store, SOURCE, "model")
    files = FILES | {"README.md": b"new", "config.json": b"[]\n", "moved.bin": FILES["model.safetensors"]}
    change(hub, files)
    hub.requests.clear()
    digest, summary = index_into(store, SOURCE, name)
    assert summary.bytes_read == 6
    assert not [path for host, path, _ in hub.requests if host == "cdn"]
    assert files_of(store, name) == {path: data for path, data in files.items() if data}
    assert index_into(open_store(str(tmp_path / "fresh")), SOURCE)[0] == digest


def test_a_file_whose_pack_is_gone_is_downloaded_again(hub, tmp_path):
    store = open_store(str(tmp_path / "store"))
    index_into(store, SOURCE)
    store.delete(max(store.list("packs/"), key=lambda pack: pack.size).key)
    change(hub, FILES | {"README.md": b"new"})
    assert index_into(store, SOURCE)[1].bytes_read > 3 * MIB
    assert files_of(store)["model.safetensors"] == FILES["model.safetensors"]


def test_anyone_may_read_the_files(hub):
    (found,) = read_source(SOURCE)
    assert {(entry.kind, entry.mode) for entry, _ in found} == {(Kind.DIRECTORY, 0o755), (Kind.FILE, 0o644)}
    assert [entry.path for entry, _ in found if entry.kind == Kind.DIRECTORY] == [b"", b"onnx", b"onnx/deep"]


@pytest.mark.parametrize(("revision", "tag"), [("", ""), ("@refs/pr/1", ":refs-pr-1"), (f"@{COMMIT}", ":0123456789ab")])
def test_the_default_name(hub, revision, tag):
    assert describe(SOURCE + revision) == describe(f"hf://{MODEL}{revision}") == (MODEL + tag, ["any"])


def test_the_token_goes_to_the_hub_alone(hub, monkeypatch):
    hub.token = "hf_secret"
    with pytest.raises(Denied, match=r"is gated.*HF_TOKEN"):
        read_model()
    hub.requests.clear()
    monkeypatch.setenv("HF_TOKEN", hub.token)
    assert read_model() == FILES
    sent = {(host, headers["Authorization"]) for host, _, headers in hub.requests}
    assert sent == {("hub", "Bearer hf_secret"), ("cdn", None)}


def change_answers(hub, change):
    answer = hub.answer
    hub.answer = lambda host, target, headers: change(target, *answer(host, target, headers))


@pytest.mark.parametrize("path", ["/api/models/", "/elsewhere/"])
def test_a_link_to_another_host_takes_no_token_there(hub, monkeypatch, path):
    def link_away(target, status, headers, body):
        if "Link" in headers:
            headers["Link"] = headers["Link"].replace(f"{hub.url}/api/models/", other.url + path)
        return status, headers, body

    monkeypatch.setenv("HF_TOKEN", "hf_secret")
    with mock_hub(FILES) as other:
        answer = other.answer
        other.answer = lambda host, target, headers: answer(host, target.replace(path, "/api/models/"), headers)
        change_answers(hub, link_away)
        if path == "/elsewhere/":
            del other.listing[4:]
            assert set(read_model()) == {"config.json", "empty", "model.safetensors"}
        else:
            assert read_model() == FILES
    assert [headers["Authorization"] for _, _, headers in other.requests] == [None] * (path == "/elsewhere/")


def test_a_listing_that_a_mirror_cuts_short_is_refused(hub):
    def drop_link(target, status, headers, body):
        commit = {"sha": COMMIT, "siblings": [{"rfilename": path} for path in FILES]}
        return status, {}, json.dumps(commit).encode() if "/revision/" in target else body

    change_answers(hub, drop_link)
    with pytest.raises(Damaged, match=r"cuts its listing .* short, and omits 'empty'"):
        describe(SOURCE)


def test_pages_that_lead_in_a_circle_are_refused(hub):
    change_answers(hub, lambda target, status, _, body: (status, {"Link": '<?cursor=2>; rel="next"'}, body))
    with pytest.raises(Damaged, match="in a circle"):
        describe(SOURCE)


@pytest.mark.parametrize("part", ["/revision/", "cursor=", "/resolve/", "signature="])
def test_the_hubs_rate_limit_is_waited_out(hub, waits, part):
    limited = 429, {"RateLimit": '"api";r=0;t=290'}, b""
    change_answers(hub, lambda target, *answer: limited if part in target and not waits else answer)
    assert read_model() == FILES
    assert waits == [290]


def test_a_mirror_that_compresses_every_answer(hub):
    def compress(target, status, headers, body):
        return status, headers | {"Content-Encoding": "gzip"}, gzip.compress(body, 1)

    change_answers(hub, compress)
    assert read_model() == FILES


@pytest.mark.parametrize(
    "words",
    ["--include config.json model.safetensors", "--exclude=empty onnx", "--include config.json absent.bin --json"],
)
def test_a_second_pattern_does_not_become_the_name(hub, node, words):
    done = node("index", SOURCE, *words.split(), check=False)
    assert done.returncode == 1
    assert "repeat the option for each pattern" in done.stderr
    assert not os.path.exists(node.store)


@pytest.mark.parametrize("words", ["--include config.json llama-3.1", "config.json --include config.json"])
def test_a_name_that_cannot_be_a_second_pattern_is_taken(hub, node, words):
    assert node.json("index", SOURCE, *words.split())["bytes_read"] == 2


def test_hidden_hashes_mean_a_gated_model(hub):
    hub.listing[3]["lfs"]["oid"] = "*" * 64
    with pytest.raises(Denied, match="is gated"):
        describe(SOURCE)


def test_a_body_goes_on_after_any_number_of_breaks(hub):
    hub.most_bytes = 200_000
    assert read_model() == FILES
    assert sum("model.safetensors" in path for host, path, _ in hub.requests if host == "cdn") == 16


@pytest.mark.parametrize("ranges", [True, False])
def test_a_huge_file_is_asked_for_in_ranges(hub, monkeypatch, ranges):
    monkeypatch.setattr(download, "RANGE_BYTES", MIB)
    hub.ranges = ranges
    assert read_model() == FILES
    assert sum(bool(headers["Range"]) for host, _, headers in hub.requests if host == "cdn") == (3 if ranges else 1)


def test_a_body_that_never_gets_further_fails_without_its_url(hub):
    hub.most_bytes, hub.ranges = 200_000, False
    with pytest.raises(Unavailable) as caught:
        read_model()
    assert "hush" not in str(caught.value)


@pytest.mark.parametrize("path", ["config.json", "model.safetensors", "onnx/é.json"])
@pytest.mark.parametrize("kept", [slice(None, -1), slice(None)], ids=["changed", "longer"])
def test_other_bytes_than_the_hub_states_are_refused(hub, path, kept):
    hub.files[path] = FILES[path][kept] + b"!"
    with pytest.raises(Damaged, match=f"'{path}' in .* does not match"):
        read_model()


@pytest.mark.parametrize("path", ["../up", "/root", "a//b", "a/./b", "", "a\0", "empty", "empty/x", "onnx"])
def test_a_hostile_name_is_refused_before_any_download(hub, path):
    hub.listing.append(listed(path, b"x"))
    with pytest.raises(Damaged, match=r"not a path inside|clashes with another"):
        describe(SOURCE)


@pytest.mark.parametrize(
    ("source", "options", "kind", "words"),
    [
        ("hf:org/absent", {}, NotFound, "has no org/absent"),
        (f"{SOURCE}@v9", {}, NotFound, "no revision 'v9'"),
        (f"{SOURCE}@", {}, Error, "write hf:ORG/NAME"),
        ("hf:a/b/c", {}, Error, "write hf:ORG/NAME"),
        ("hf:a/b..c", {}, Error, "not a valid name"),
        (SOURCE, {"include": ("*.json", "*.gguf")}, NotFound, r"'\*.gguf' matches no file"),
        (SOURCE, {"exclude": ("*",)}, NotFound, "leaves no file"),
        (SOURCE, {"dereference": True}, Error, "path:DIR only"),
        ("path:.", {"include": ("*",)}, Error, "hf:ORG/NAME only"),
    ],
)
def test_what_is_wrong_is_said_in_one_line(hub, source, options, kind, words):
    with pytest.raises(kind, match=words) as caught:
        describe(source, **options)
    assert "\n" not in str(caught.value)


def test_a_listing_that_is_not_a_hubs_is_refused(hub):
    hub.listing.append(listed("\ud800", b"x"))
    with pytest.raises(Damaged, match="does not answer as a hub does"):
        describe(SOURCE)


def test_a_hub_that_is_down_is_named(hub, monkeypatch):
    monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{servers.free_port()}")
    with pytest.raises(Unavailable, match=r"connection to 127.0.0.1:\d+ failed \(Connection refused\)"):
        describe(SOURCE)


def test_a_silent_hub_is_given_up(hub, monkeypatch):
    monkeypatch.setattr("indexer.sources.transport._TIMEOUTS", 0.05)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{silent.getsockname()[1]}")
        with pytest.raises(Unavailable, match="timed out"):
            describe(SOURCE)


def test_the_extra_is_asked_for_by_name(monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(Unsupported, match="`hf` extra"):
        describe(SOURCE)


@pytest.mark.parametrize(("text", "host"), [("hf", "docker.io"), ("hf:latest", "docker.io"), ("hf:5000/a", "hf:5000")])
def test_an_image_or_a_registry_named_hf_is_still_one(monkeypatch, text, host):
    def refuse(reference, options):
        raise NotFound(f"asked {reference.host}")

    monkeypatch.setattr(registry, "open_registry", refuse)
    with pytest.raises(NotFound, match=f"asked {host}"):
        describe(text)
