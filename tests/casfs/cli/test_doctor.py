import json
import os

from tools.servers import free_port


def statuses(report):
    return {check["check"]: check["status"] for check in report["checks"]}


def test_a_new_machine_is_examined_and_left_as_it_was(node):
    before = os.listdir(node.directory)
    report = node.json("doctor")
    assert list(statuses(report)) == ["fuse", "kernel", "userns", "runtimes", "cache", "state", "store", "daemon"]
    assert report["ok"]
    assert (statuses(report)["kernel"], statuses(report)["store"]) == ("ok", "warning")
    assert os.listdir(node.directory) == before


def test_a_working_node_passes(node, busybox):
    node("index", busybox, "app")
    node.mount("app")
    lines = {line.split()[1]: line for line in node("doctor").stdout.splitlines()}
    assert all(lines[check].startswith("ok") for check in ("fuse", "kernel", "userns", "store", "daemon"))
    assert f"process {node.supervisor_pid}" in lines["daemon"]


def test_a_failure_names_its_fix_and_sets_the_exit_status(node):
    done = node("doctor", "--json", "--store", f"http://127.0.0.1:{free_port()}", check=False)
    report = json.loads(done.stdout)
    assert (done.returncode, report["ok"], statuses(report)["store"]) == (1, False, "failed")
    assert all(check["fix"] for check in report["checks"] if check["status"] != "ok")
