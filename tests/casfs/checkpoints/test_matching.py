import pytest
from msgspec.structs import replace

from casfs.checkpoints.matching import launch_differences, machine_differences
from casfs.checkpoints.obstacles import explain
from casfs.checkpoints.sockets import parse_sockets
from indexer.format.checkpoints import Launch, Machine

LAUNCH = Launch("runc", ["serve"], {"A": "1", "B": "2"}, "/", "", [("/host", "/data", False)], "")
MACHINE = Machine("runc 1, criu 4", "x86_64", ["avx", "sse"], ["H100"], "570.1")


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"runtime": "runsc"}, "with runc, not runsc"),
        ({"args": ["serve", "-v"]}, "command"),
        ({"env": {"A": "1"}}, "environment (B)"),
        ({"volumes": [("/other", "/data", False)]}, "mounts (/data)"),
        ({"volumes": [("/host", "/data", True)]}, "mounts (/data)"),
        ({"cwd": "/app"}, "working directory"),
        ({"user": "app"}, "user root"),
        ({"gpus": "all"}, "without GPUs"),
        ({"settings": {"namespace": "other"}}, "settings (namespace)"),
    ],
)
def test_each_difference_in_the_launch_is_named(change, words):
    (difference,) = launch_differences(LAUNCH, replace(LAUNCH, **change))
    assert words in difference


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"runtime_version": "runc 1, criu 5"}, "criu 5"),
        ({"architecture": "aarch64", "cpu_features": []}, "architecture"),
        ({"cpu_features": ["sse"]}, "lacks (avx)"),
        ({"gpu_models": ["A100"]}, "GPUs (H100)"),
        ({"gpu_driver": "580.2"}, "driver 570.1"),
    ],
)
def test_each_difference_in_the_machine_is_named(change, words):
    (difference,) = machine_differences(MACHINE, replace(MACHINE, **change))
    assert words in difference


def test_the_order_of_variables_and_extra_cpu_features_do_not_matter():
    assert not launch_differences(LAUNCH, replace(LAUNCH, env={"B": "2", "A": "1"}))
    assert not machine_differences(MACHINE, replace(MACHINE, cpu_features=["amx", "avx", "sse"]))


def test_socket_tables_of_both_families():
    rest = "00000000:00000000 00:00000000 00000000     0        0"
    any6, loop6 = "0" * 32, "0" * 24 + "01000000"
    four, six = parse_sockets(
        f"  sl  local_address\n   0: 0100007F:1F40 00000000:0000 0A {rest} 11 1\n"
        f"   0: {any6}:0050 {loop6}:0051 01 {rest} 12 1\n"
    )
    assert (four.local, four.listening, four.inode) == (("127.0.0.1", 8000), True, 11)
    assert (six.remote, six.connected) == (("::1", 81), True)


def test_the_capability_that_criu_lacks_is_named(tmp_path):
    (log := tmp_path / "dump.log").write_text("Error (criu/cr-dump.c:389): Can't get rlimit 0: Operation not permitted")
    assert "needs CAP_SYS_RESOURCE" in explain("", log)
