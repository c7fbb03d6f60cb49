import os
import pty
import signal
import subprocess

import pytest

from cache_tiers.stores.opener import open_store
from indexer.format.names import list_names
from tests.support.indexing import MIB, files_of, noise
from tests.support.layers import file, layer, oci_image, push, write_blob, write_manifest, write_tag
from tools import servers
from tools.faults import Fault, faulty_proxy

FILES = {"big": noise(MIB), "small": b"hello"}


@pytest.fixture
def source(tmp_path):
    return oci_image(tmp_path / "img", layer(*map(file, FILES, FILES.values())), tag="v1")


def test_from_a_registry_into_s3_and_again(make_node, registry, s3_store, source):
    node, reference = make_node(s3_store), push(source, registry, "indexed/app:v1")
    first = node.json("index", reference)
    assert first["image"] == reference
    assert (first["bytes_new"], first["bytes_shared"], first["layers_read"]) == (MIB + 5, 0, 1)
    assert MIB < first["bytes_read"] < first["bytes_added"] < 1.1 * MIB
    assert files_of(open_store(s3_store), reference) == FILES

    again = node("index", reference, "other")
    assert f"other:latest {next(iter(first['platforms']))} {first['digest']}" in again.stdout
    assert "read 0 bytes" in again.stdout
    assert f"added 0 bytes to {s3_store} in " in again.stdout
    assert again.stderr.endswith(": already in the store\n")


def test_all_platforms_are_named_together(node, tmp_path):
    layout, manifests = tmp_path / "img", []
    for architecture in "amd64", "arm64":
        manifest = write_manifest(layout, layer(file("arch", architecture)), architecture=architecture)
        manifests.append({**manifest, "platform": {"os": "linux", "architecture": architecture}})
    listing = write_blob(
        layout, "application/vnd.oci.image.index.v1+json", {"schemaVersion": 2, "manifests": manifests}
    )
    result = node.json("index", write_tag(layout, "v1", listing), "app", "--all-platforms")
    assert list(result["platforms"]) == ["linux/amd64", "linux/arm64"]
    for architecture in "amd64", "arm64":
        assert files_of(open_store(node.store), "app", f"linux/{architecture}") == {"arch": architecture.encode()}


def test_a_terminal_gets_a_bar_and_a_log_gets_plain_lines(make_node, source):
    ours, theirs = pty.openpty()
    with open(ours, "rb", buffering=0) as terminal, open(theirs, "wb"):
        node = make_node(env={"TERM": "xterm"})
        assert node.start("index", source, stderr=theirs, stdout=subprocess.DEVNULL).wait(30) == 0
        assert "━" in terminal.read(65536).decode(errors="replace")
    [line] = make_node()("index", source).stderr.splitlines()
    assert line.isprintable()
    assert ": read 1.05 MB in " in line


@pytest.mark.parametrize(("name", "reason"), [("no good", "not an image name"), (f"a@{'0' * 64}", "give NAME[:TAG]")])
def test_a_bad_name_is_refused_before_anything_is_stored(node, source, name, reason):
    assert reason in node.refused("index", source, name)
    assert not os.path.exists(node.store)


def test_a_source_without_a_usable_name_asks_for_one(node, tmp_path):
    (tmp_path / "my files").mkdir()
    assert "give one" in node.refused("index", f"path:{tmp_path / 'my files'}")


def test_a_folder_that_holds_the_store_is_refused(node):
    assert "would index itself" in node.refused("index", f"path:{os.path.dirname(node.store)}", "app")
    assert not os.path.exists(node.store)


def test_a_link_to_data_outside_the_folder_needs_a_choice(node, tmp_path):
    (folder := tmp_path / "model").mkdir()
    (tmp_path / "blob").write_text("weights")
    (folder / "model.bin").symlink_to("../blob")
    assert "--dereference" in node.refused("index", f"path:{folder}")
    assert node.json("index", f"path:{folder}", "--no-dereference")["bytes_read"] == 0


def test_a_store_that_cannot_be_reached_gets_one_line(make_node, source):
    absent = servers.S3(servers.free_port())
    done = make_node("s3://bucket", absent.env)("index", source, check=False, timeout=30)
    [line] = done.stderr.splitlines()
    assert (done.returncode, absent.address in line) == (1, True)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_ends_a_stalled_upload_and_changes_no_name(make_node, minio, s3_store, source, number):
    with faulty_proxy(minio.port) as proxy:
        proxy.only, proxy.rates, proxy.stall = "/packs/", {Fault.STALL: 1}, 120
        process = make_node(s3_store, servers.S3(proxy.port).env).start("index", source, stderr=subprocess.PIPE)
        servers.wait_until(lambda: proxy.count("PUT", "/packs/"), "the upload")
        process.send_signal(number)
        assert b"Traceback" not in process.communicate(timeout=10)[1]
    assert process.returncode == (-number if number == signal.SIGKILL else 128 + number)
    assert list_names(open_store(s3_store)) == []
