"""What the merge warns about and refuses, and paths that try to leave the tree."""

import copy

import pytest

from cache_tiers.errors import Error
from indexer.format import limits
from indexer.format.entries import Kind
from tests.support.trees import Built, entry


def link(path, target):
    return entry(path, Kind.SYMLINK, target=target)


@pytest.mark.parametrize("target", ["/etc", "../../../etc", "/../etc", "missing/../../../etc/.", "../up/../etc"])
def test_a_path_through_a_symlink_stays_in_the_tree(target):
    layer = [link("up", ".."), link("dir/out", target), entry("dir/out/passwd", data=b"ours")]
    layer += [entry("again", Kind.HARDLINK, target="dir/out/passwd")]
    assert Built(layer).dump()["again"].links == ("again", "etc/passwd")


def test_a_replaced_symlink_is_not_followed_again():
    layer = [link("via", "one"), entry("via/first"), link("via", "two"), entry("via/second")]
    assert sorted(Built(layer).dump()) == [".", "one", "one/first", "two", "two/second", "via"]


def test_the_root_keeps_the_runtimes_mode_and_owner():
    root = Built([entry("", Kind.DIRECTORY, mode=0o700, uid=7, mtime=9, xattrs={"user.a": b""})], []).dump()["."]
    assert (root.mode, root.uid, root.mtime_ns, root.xattrs) == (0o755, 0, 9 * 10**9, {})


def test_repeated_warnings_are_summed_up():
    lower = [link("lib\n", "usr/lib"), *(entry(f"zero{number}", Kind.CHAR) for number in range(1500))]
    built = Built(lower, [entry("lib\n/x"), entry("", Kind.OPAQUE)])
    assert built.warnings == [
        "dropped a 0,0 character device, which overlayfs would take for a whiteout: 'zero0' in layer 1, and 1,499 more",
        "ignored an opaque marker in the root, as containerd does: '/' in layer 2",
        "a lower layer's symlink became a directory, as in containerd, because files were put under it: "
        "'lib\\n' in layer 2",
    ]


def test_a_listed_directory_replaces_a_symlink_quietly():
    assert Built([link("lib", "usr/lib")], [entry("lib/x"), entry("lib", Kind.DIRECTORY)]).warnings == []


def test_entries_are_left_as_they_were_given():
    layers = [[entry("a"), link("s", "a")], [entry("b", Kind.HARDLINK, target="a", mode=0o600)]]
    before = copy.deepcopy(layers)
    assert Built(*layers).dump()["a"].mode == 0o600
    assert layers == before


def padded(path, kind, letter):
    return entry(path, kind, target="a", xattrs={f"user.{letter}": bytes(50_000)})


@pytest.mark.parametrize(
    ("layer", "cause"),
    [
        ([entry("a"), entry("a/b")], "'a/b' in layer 1 lies under something that is not a directory"),
        ([link("a", "b"), link("b", "a"), entry("a/x")], "loop of symlinks"),
        ([link("a", "")], "symlink with no target"),
        ([entry("a", Kind.HARDLINK, target="none")], "no earlier entry made"),
        ([entry("a", Kind.HARDLINK, target="")], "hard link to a directory"),
        ([entry("d/x"), entry("a", Kind.HARDLINK, target="d")], "hard link to a directory"),
        ([link("a", "d/" * 300), entry("a/x")], "256 components"),
        ([link("a", "n" * 300), entry("a/x")], "255 bytes in a file name"),
        ([padded("a", Kind.FILE, "a"), *(padded(name, Kind.HARDLINK, name) for name in "bc")], "bytes of xattrs"),
    ],
)
def test_a_layer_that_cannot_be_unpacked_is_refused(layer, cause):
    with pytest.raises(Error, match=cause):
        Built(layer)


def test_the_entry_limit_counts_unlisted_directories_and_the_merged_tree(monkeypatch):
    monkeypatch.setattr(limits, "ENTRIES", limits.Limit(4, "entries"))
    assert len(list(Built(*[[entry("a/b/c/d")]] * 5).index.walk())) == 5
    with pytest.raises(Error, match="layer 1 is past the limit of 4 entries"):
        Built([entry("a/b/c/d/e")])
    with pytest.raises(Error, match="the image, up to layer 2, is past the limit"):
        Built([entry("a/b/c")], [entry("d/e")])
