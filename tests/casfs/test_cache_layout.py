"""Where a cache's state directory is, and which directories are refused."""

import os
import subprocess

import pytest

from cache_tiers.errors import Error
from casfs import settings
from casfs.cache_layout import CacheLayout


@pytest.fixture
def configure(tmp_path, monkeypatch):
    def write(text):
        (tmp_path / "config.toml").write_text(text)
        settings.from_file.cache_clear()

    monkeypatch.setenv("CASFS_CONFIG", str(tmp_path / "config.toml"))
    yield write
    settings.from_file.cache_clear()


def test_the_files_state_directory_is_for_the_files_cache_alone(configure, tmp_path, monkeypatch):
    configure('cache-dir = "main"\nstate-dir = "kept"\n')
    assert CacheLayout(tmp_path / "main").state == tmp_path / "kept"
    assert CacheLayout(tmp_path / "other").state == tmp_path / "other-state"
    monkeypatch.setenv("CASFS_STATE_DIR", str(tmp_path / "named"))
    assert CacheLayout(tmp_path / "other").state == tmp_path / "named"


@pytest.mark.parametrize("state", ["main", "main/kept", "."])
def test_a_state_directory_that_overlaps_the_cache_is_refused(configure, tmp_path, state):
    configure(f'cache-dir = "main"\nstate-dir = "{state}"\n')
    with pytest.raises(Error, match="must lie apart"):
        CacheLayout(tmp_path / "main")


def test_a_state_directory_with_other_files_or_of_a_later_release_is_left_alone(tmp_path):
    (state := tmp_path / "cache-state").mkdir()
    (state / "thesis").touch()
    with pytest.raises(Error, match="not a casfs state directory: set `state-dir`"):
        CacheLayout(tmp_path / "cache").claim()
    (state / "format").write_text("casfs state 2\n")
    with pytest.raises(Error, match=r"newer format \(casfs state 2\)"):
        CacheLayout(tmp_path / "cache").claim()
    assert os.listdir(tmp_path) == ["cache-state"]


@pytest.mark.root
def test_a_name_that_another_user_has_taken_is_passed_over(tmp_path):
    (taken := tmp_path / "cache-state").mkdir()
    (taken / "format").write_text("casfs state 1\n")
    os.chown(taken, 1234, 1234)
    assert CacheLayout(tmp_path / "cache").state == tmp_path / "cache/state"


@pytest.mark.root
def test_beside_a_volume_state_is_not_put_in_memory(make_directory):
    cache = (root := make_directory()) / "cache"
    for point in root, cache:
        point.mkdir(exist_ok=True)
        subprocess.run(["mount", "-t", "tmpfs", "tmpfs", point], check=True)
    CacheLayout(cache).claim()
    assert CacheLayout(cache).state == cache / "state" and os.listdir(root) == ["cache"]


def test_a_new_state_dir_does_not_hide_the_old_one_and_works_once_that_is_moved(make_node):
    node = make_node()
    node("cache", "ls")
    node("shutdown")
    node.config.write_text('cache-dir = "cache"\nstate-dir = "kept"\n')
    assert f"move that to {node.directory / 'kept'}" in node.refused("cache", "ls")
    node.state.rename(node.directory / "kept")
    try:
        node("cache", "ls")
        node.config.write_text('cache-dir = "cache"\nstate-dir = "elsewhere"\n')
        assert "no control socket in" in node.refused("mounts")
    finally:
        node.config.write_text('cache-dir = "cache"\nstate-dir = "kept"\n')
        node("shutdown")
    assert not node.state.exists()
