import contextlib
import subprocess

import pytest

from casfs.checkpoints.layer import apply_layer, save_layer
from tools.tree import tree_differences, tree_dump

LOWER = "mkdir -p gone/deep again to-file; touch gone/deep/x again/old to-file/x to-dir mode; ln -s ../outside link"
CHANGES = """
rm -r gone again to-file to-dir link; mkdir again to-dir link; echo 1 >again/new; echo 2 >to-file; echo 3 >link/victim
chown 5:6 mode; chmod 4750 mode; echo 4 >one; ln one two; ln -s /etc/passwd absolute
mkfifo fifo; touch "$(printf 'a\\n\\377')"
"""


@contextlib.contextmanager
def overlay(base, name):
    upper, work, root = (base / name / part for part in ("upper", "work", "root"))
    for path in (upper, work, root):
        path.mkdir(parents=True)
    options = f"lowerdir={base}/lower,upperdir={upper},workdir={work},metacopy=off,redirect_dir=nofollow"
    subprocess.run(["mount", "-t", "overlay", "-o", options, "overlay", root], check=True)
    try:
        yield upper, root
    finally:
        subprocess.run(["umount", root], check=True)


@pytest.mark.root
def test_a_saved_layer_gives_the_same_tree_and_touches_nothing_outside(tmp_path):
    (tmp_path / "lower").mkdir()
    subprocess.run(LOWER, shell=True, cwd=tmp_path / "lower", check=True)
    with overlay(tmp_path, "first") as (upper, first), overlay(tmp_path, "second") as (_, second):
        (victim := tmp_path / "second/outside/victim").parent.mkdir()
        victim.write_text("untouched")
        subprocess.run(["sh", "-ec", CHANGES], cwd=first, check=True)
        save_layer(upper, tmp_path / "saved")
        apply_layer(tmp_path / "saved", second)
        assert not tree_differences(tree_dump(first), tree_dump(second))
        assert victim.read_text() == "untouched"


def test_a_layer_as_version_1_saves_it_is_applied(tmp_path):
    saved, root = tmp_path / "saved", tmp_path / "root"
    for path in saved / "changed/old/new", root / "old/x", root / "gone", root / "kept":
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    (saved / "removed").write_bytes(b"gone\0old\0")
    apply_layer(saved, root)
    assert sorted(str(path.relative_to(root)) for path in root.rglob("*")) == ["kept", "old", "old/new"]
