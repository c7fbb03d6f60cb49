"""Settings come from an option, a variable or the TOML file, in that order, and a bad one is named with its place."""

import pytest

from cache_tiers.errors import Error
from casfs import settings
from casfs.cli.daemon import daemon
from tools.servers import wait_until


def test_an_option_beats_a_variable_which_beats_the_file(make_node):
    node = make_node(env={"CASFS_CACHE_SIZE": "2G", "CASFS_MEMORY_SIZE": "20M"})
    node.config.write_text('cache-size = "1G"\nmemory_size = "10M"\nlog-format = "json"\n')
    with (node.directory / "log").open("w+") as log:
        running = node.start("daemon", "--memory-size", "30M", stderr=log)
        wait_until((node.state / "control.sock").exists, "the daemon")
        stats = node.stats()
        running.terminate()
        assert running.wait(30) == 0
        log.seek(0)
        assert log.readline().startswith("{")
    assert (stats["cache"]["limit"], stats["memory"]["limit"]) == (2_000_000_000, 30_000_000)


def test_a_command_that_starts_the_daemon_passes_on_its_complaint(make_node):
    node = make_node()
    node.config.write_text('cache-size = "lots"\n')
    assert f"did not start: cache-size in {node.config}: 'lots' is not a size" in node.refused("cache", "ls")


@pytest.fixture
def parse(tmp_path, monkeypatch):
    def parsed(data):
        (tmp_path / "config.toml").write_bytes(data)
        settings.from_file.cache_clear()
        return daemon.make_context("daemon", []).params

    monkeypatch.setenv("CASFS_CONFIG", str(tmp_path / "config.toml"))
    monkeypatch.delenv("CASFS_STORE")
    monkeypatch.delenv("CASFS_CACHE_DIR")
    yield parsed
    settings.from_file.cache_clear()


def test_every_option_has_a_variable_and_a_key(parse):
    actions = ("reload", "check", "check_store")
    names = {option.name: option.envvar for option in daemon.params if option.name not in actions}
    assert names == {name: f"CASFS_{name.upper()}" for name in names}
    found = parse(b'listen = 9417\nread-timeout = "never"\nlazy = false\ncache_size = 5_000_000\n')
    assert [found[key] for key in ("listen", "read_timeout", "lazy", "cache_size")] == ["9417", 1e999, False, 5e6]


def test_a_file_from_windows_means_the_same(parse):
    assert parse(b'\xef\xbb\xbf# mine\r\ncache-size = "1.5 GiB"\r\n') == parse(b'cache-size = "1536MiB"')


@pytest.mark.parametrize(
    ("text", "size"), [("50Gi", 50 << 30), ("1.5 ti ", 3 << 39), ("512Mi", 512 << 20), ("50G", 50 * 10**9)]
)
def test_sizes_mean_what_they_do_in_kubernetes(parse, text, size):
    assert parse(f'cache-size = "{text}"'.encode())["cache_size"] == size


def test_a_relative_path_is_taken_from_the_files_directory(parse, tmp_path):
    found = parse(b'store = "images"\ncache-dir = "../cache"\n')
    assert (found["store"], found["cache_dir"]) == (str(tmp_path / "images"), tmp_path.parent / "cache")


@pytest.mark.parametrize(
    ("data", "complaint"),
    [
        (b"cache-size = 50G", 'lines like cache-size = "50G".*line 1'),
        ('cache-size = "50G"'.encode("utf-16"), "TOML in UTF-8"),
        (b'cache-sise = "50G"', "'cache_sise', but can only give a plain value to: cache-dir, cache-size"),
        (b'[daemon]\ncache-size = "50G"', "'daemon'"),
        (b'cache-size = "1G"\ncache_size = "2G"', "twice"),
        (b'cache-size = "1,5G"', "cache-size in .*config.toml: '1,5G' is not a size"),
        (b'store = ""', "gives 'store' no place"),
        (b'store = "s3:/bucket"', "lacks a slash"),
        (b'store = "https:/reader:secret@host"', "^(?!.*secret).*lacks a slash"),
        (b"warm-connections = true", "warm-connections in .*takes a number"),
        (b"read-timeout = -1", "read-timeout in .*not a length of time"),
    ],
)
def test_a_bad_file_is_named_with_its_fault(parse, data, complaint):
    with pytest.raises(Error, match=complaint):
        parse(data)
