import pytest

from cache_tiers.stores.opener import open_store
from indexer.format import names, profiles
from tools import servers


def profiled_paths(node):
    store = open_store(node.store)
    profile = profiles.load_profile(store, names.resolve(store, names.parse_image("box")))
    return [path for path in dict.fromkeys(read.path for read in profile.reads) if path.startswith(b"/srv/")]


def test_commands_add_to_a_profile_until_it_is_replaced(node):
    node("profile", "--replace", "box", "--", "cat", "/srv/b")
    summary = node.json("profile", "box", "--entrypoint", "true")
    assert summary["commands"] == [["cat"], ["true"]]
    node("profile", "box", "--", "cat", "/srv/a")
    assert profiled_paths(node) == [b"/srv/b", b"/srv/a"]
    node("profile", "--replace", "--duration", "1s", "box", "--", "sh", "-c", "cat /srv/a; sleep 100")
    assert profiled_paths(node) == [b"/srv/a"]


def test_a_server_is_recorded_until_it_answers(node):
    port = servers.free_port()
    ready = f"busybox wget -Y off -O /dev/null http://127.0.0.1:{port}/b"
    node("profile", "--replace", "--ready-cmd", ready, "box", "httpd", "-f", "-p", f"127.0.0.1:{port}", "-h", "/srv")
    assert profiled_paths(node) == [b"/srv/b"]
    assert not servers.accepts(port)


def test_the_first_work_is_recorded_after_readiness(node):
    port = servers.free_port()
    get = f"busybox wget -Y off -O /dev/null http://127.0.0.1:{port}"
    server = ["box", "httpd", "-f", "-p", f"127.0.0.1:{port}", "-h", "/srv"]
    node("profile", "--replace", "--first-work", f"{get}/a", "--ready-cmd", f"{get}/b", *server)
    assert profiled_paths(node) == [b"/srv/b", b"/srv/a"]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["false"], "exited with status 1"),
        (["--ready-cmd", "false", "--duration", "0.3", "sleep", "100"], "did not succeed within 0.3 s"),
        (["--ready-cmd", "no-such-probe", "sleep", "100"], "cannot find the program"),
        (["--first-work", "false", "--duration", "0.3", "sleep", "100"], "--first-work did not succeed"),
        (["--ready-cmd", "false", "true"], "ended before"),
        (["--ready-cmd", "true", "true"], "before the container has started"),
        (["--duration", "soon", "true"], "not a length of time"),
    ],
)
def test_a_bad_start_publishes_nothing(node, arguments, words):
    assert words in node.refused("profile", "--entrypoint", "", "app", *arguments)
    store = open_store(node.store)
    assert profiles.load_profile(store, names.resolve(store, names.parse_image("app"))) is None
