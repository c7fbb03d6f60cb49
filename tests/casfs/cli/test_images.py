import pytest

from cache_tiers.digest import digest_of, format_digest
from cache_tiers.stores.opener import open_store
from indexer.format.metadata import image_key
from indexer.ingest.pipeline import store_image
from indexer.sources.base import SourceImage
from tests.support.layers import device, directory, file, hardlink, layer, oci_image, symlink
from tests.support.maintenance import add_image, add_profile, noise

OLD = layer(
    directory("d"),
    file("d/same", noise(1)),
    file("edited", noise(2)),
    file("gone", "x", uid=7, gid=8, mode=0o4755, xattrs={"user.a": b"\0"}),
    hardlink("gone\udcff\n", "gone", uid=7, gid=8, mode=0o4755, xattrs={"user.a": b"\0"}),
    symlink("link", "d/same"),
    device("null", 1, 3),
    file("touched", "t"),
)
NEW = layer(
    directory("d"),
    file("d/same", noise(1)),
    file("copy", noise(1)),
    file("edited", noise(3), mode=0o600),
    symlink("link", "edited"),
    directory("null"),
    file("touched", "t", mtime=5),
)


@pytest.fixture
def digests(node, tmp_path):
    store = open_store(node.store)
    old = add_image(store, oci_image(tmp_path / "img", OLD, config={"Cmd": ["sh", "-c", "a \x1b"]}), "old")
    new = add_image(store, oci_image(tmp_path / "img", NEW, architecture="s390x"), "new:2")
    add_profile(store, new, "new", b"/edited")
    return old, new


def test_images_lists_all_even_when_one_is_broken(node, digests):
    rows = node.json("images")
    assert [(row["image"], row["size"], row["profile"]) for row in rows] == [
        ("new:2", 60_001, True),
        ("old:latest", 40_002, False),
    ]
    open_store(node.store).put(image_key(digests[0], "index"), b"junk")
    done = node("images")
    assert all(format_digest(digest) in done.stdout for digest in digests)
    assert "warning: old:latest" in done.stderr


def test_a_mistyped_store_is_named_but_an_unused_default_is_empty(node, tmp_path):
    assert "does not exist" in node.refused("images")
    assert node.json("images", env={"CASFS_STORE": "", "XDG_DATA_HOME": str(tmp_path)}) == []


def test_inspect(node, digests):
    assert "Cmd:        sh -c 'a \\x1b'\n" in node("inspect", "old").stdout
    assert "Profiled:   app\n" in node("inspect", "new:2").stdout
    facts = node.json("inspect", f"old@{format_digest(digests[0])}", "--files")
    assert (facts["entries"], facts["profile"], len(facts["layers"])) == (9, None, 1)
    files = {entry["path"]: entry for entry in facts["files"]}
    assert files["/gone\udcff\n"]["inode"] == files["/gone"]["inode"]
    assert files["/edited"]["digest"] == format_digest(digest_of(noise(2)))
    assert "no image none:latest" in node.refused("inspect", "none")


def test_inspect_takes_a_config_that_is_not_utf_8(node):
    config = b'{"config": {"User": "caf\xe9"}}'
    stored = store_image(open_store(node.store), SourceImage("any", config, []), warn=print)
    assert node.json("inspect", f"app@{format_digest(stored.digest)}")["config"] == {"config": {"User": "caf\ufffd"}}


@pytest.mark.parametrize(
    ("config", "shown"),
    [(b'{"Config": {"user": "7"}}', "User:       7\n"), (b"null", "Size:"), (b'{"config": {"Cmd": 1}}', "not valid")],
)
def test_inspect_shows_the_config_as_run_reads_it(node, config, shown):
    stored = store_image(open_store(node.store), SourceImage("any", config, []), warn=print)
    done = node("inspect", f"app@{format_digest(stored.digest)}")
    assert shown in done.stdout + done.stderr


def test_inspect_files_is_one_safe_line_for_each_entry(node, digests):
    lines = [" ".join(line.split()) for line in node("inspect", "old", "--files").stdout.splitlines()]
    time, digest = "2023-11-14T22:13:20Z", digest_of(b"x").hex()[:12]
    assert lines[4:8] == [
        f"-rwsr-xr-x 7:8 1 {time} {digest} /gone [user.a=\\x00]",
        f"-rwsr-xr-x 7:8 1 {time} {digest} /gone\\xff\\n link to /gone [user.a=\\x00]",
        f"lrwxrwxrwx 0:0 6 {time} - /link -> d/same",
        f"crw-r--r-- 0:0 1,3 {time} - /null",
    ]


def test_diff(node, digests):
    result = node.json("diff", "old", "new:2")
    assert [(change["kind"], change["path"], change["fields"]) for change in result["changes"]] == [
        ("added", "/copy", []),
        ("changed", "/edited", ["content", "mode"]),
        ("removed", "/gone", []),
        ("removed", "/gone\udcff\n", []),
        ("changed", "/link", ["target"]),
        ("changed", "/null", ["type"]),
    ]
    assert [result["fetch"][key] for key in ("chunks", "bytes", "profile_bytes")] == [1, 20_000, 20_000]
    text = node("diff", "old", "new:2", "--times").stdout
    assert "~ /touched  (mtime)\n1 added, 2 removed, 3 changed, 1 with only a new time" in text
