import json
from pathlib import Path

import click
import pytest

from cache_tiers.errors import Damaged, Denied, Error, Unavailable, Unreachable
from cache_tiers.retry import Throttled
from cache_tiers.stores.base import NoStore
from casfs import cli
from casfs.cli.causes import cause_of
from casfs.control import protocol
from tests.support.layers import file, layer, oci_image
from tools import servers


def cause(node, *args, status=1, **options):
    done = node(*args, "--json", check=False, **options)
    failure = json.loads(done.stdout)
    assert done.returncode == status
    assert done.stderr.splitlines()[-1] == ("casfs: error: " if status == 1 else "Error: ") + failure["error"]
    return failure["cause"]


@pytest.fixture
def indexed(node, tmp_path):
    node("index", oci_image(tmp_path / "img", layer(file("a", "a" * 100))), "app")
    return node


@pytest.mark.parametrize("command", ["inspect", "warm"])
def test_causes_with_and_without_the_daemon(indexed, tmp_path, command):
    assert cause(indexed, command, "other") == "not_found"
    assert cause(indexed, command, "app", "--store", tmp_path / "typo") == "store_missing"
    Path(indexed.store, "names/app/latest").write_bytes(b"casfs name 1\nrot")
    assert cause(indexed, command, "app") == "damaged"


def test_a_store_that_is_down(node):
    assert cause(node, "inspect", "app", "--store", f"http://127.0.0.1:{servers.free_port()}") == "unreachable"


def test_other_causes(node):
    assert cause(node, "stats") == "no_daemon"
    assert cause(node, "images", "--store", f"http://127.0.0.1:{servers.free_port()}") == "unsupported"
    assert cause(node, "images", "--store", "ftp://x") == "failed"
    for words in ["inspect"], ["images", "--nope"], ["cache", "prune", "--keep", "lots"]:
        assert cause(node, *words, status=2) == "usage"


def test_nothing_is_printed_unasked_or_after_the_result(indexed):
    assert indexed("inspect", "other", check=False).stdout == ""
    assert "cause" not in indexed("run", "--nope", "app", "--", "--json", check=False).stdout
    assert indexed("images", "--json", "--help").stdout.count("{") == 0
    next(Path(indexed.store).glob("packs/*/*")).unlink()
    done = indexed("verify", "--json", check=False)
    assert (done.returncode, json.loads(done.stdout)["ok"]) == (1, False)


def test_every_json_option_is_the_shared_one():
    def options(command):
        if isinstance(command, click.Group):
            context = click.Context(command)
            return [
                each for name in command.list_commands(context) for each in options(command.get_command(context, name))
            ]
        return [option for option in command.params if "--json" in option.opts]

    assert {option.callback for option in options(cli.casfs)} == {cli.options._json}


@pytest.mark.parametrize(
    "error",
    [NoStore(), Unreachable(), Unavailable(), Throttled("", 0), Denied(), PermissionError(), Damaged(), OSError()],
    ids=repr,
)
def test_a_cause_survives_the_control_socket(error):
    with pytest.raises(Error) as received:
        protocol.result_of(protocol.failure(error))
    assert cause_of(received.value) == cause_of(error)
