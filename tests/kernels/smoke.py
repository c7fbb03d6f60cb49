"""What casfs needs of a kernel, in brief. tools/try-kernels runs this under emulation; pytest does not collect it."""

import contextlib
import hashlib
import os
import re
import subprocess
import tempfile
from pathlib import Path

import pytest

from cache_tiers.errors import Error
from cache_tiers.stores.opener import open_store
from casfs.control.client import Client
from casfs.observe import checks
from casfs.snapshotter.snapshots import TARGET_LABEL
from tests.casfs.daemon.nodes import MIB, content, kill
from tests.casfs.snapshotter.test_user_namespaces import POD, call, container, owner
from tests.support.indexing import index_into
from tests.support.layers import busybox_layer, file, layer, oci_image
from tests.support.node import Node
from tools import cri, servers
from tools.faults import faulty_proxy
from tools.stress.reader import expected

LINUX = tuple(map(int, re.findall(r"\d+", os.uname().release)[:2]))
MODE = "kernel" if LINUX >= (6, 5) else "fuse"
LAYER = layer(file("big", expected("big", 0, 17 * MIB)), file("small", content("small"), uid=5, gid=6))


@pytest.fixture(scope="module")
def site():
    directory = Path(tempfile.mkdtemp())
    (directory / "bucket").mkdir()
    index_into(open_store(str(directory / "bucket/store")), oci_image(directory, LAYER, busybox_layer()), "app")
    with (
        servers.sendstore(directory / "link", directory) as link,
        faulty_proxy(link.port) as proxy,
        contextlib.closing(Node(directory, f"http://127.0.0.1:{proxy.port}/bucket/store")) as node,
    ):
        node.start("daemon", *cri.daemon_options(directory))
        servers.wait_until(cri.snapshotter_socket(directory).exists, "the daemon", 300)
        yield node, proxy


def test_doctor_finds_what_this_kernel_has(tmp_path):
    findings = checks.check_kernel(tmp_path), checks.check_user_namespaces(tmp_path)
    print(*findings, sep="\n")
    assert {finding.status for finding in findings} == {"ok" if MODE == "kernel" else "warning"}


def test_reads_under_way_outlive_a_kill(site):
    node, proxy = site
    node.call(
        "mount", id="a" * 16, store=node.store, image="app", target=str(node.directory / "a"), mode="auto", rw=True
    )
    assert [mount["mode"] for mount in node.call("mounts")] == [MODE]
    proxy.down = True
    probes = {how: node.probe(node.directory / "a/big") for how in ("read", "random")}
    for number, (how, probe) in enumerate(probes.items(), 1):
        probe.ask(how, number * 7 * MIB)
    node.await_waiting(2)
    kill(node.server)
    Client(node.cache, start=False, timeout=300).call("ping")
    node.await_waiting(2)
    assert all(probe.is_waiting() for probe in probes.values())
    proxy.down = False
    assert [probe.answer() for probe in probes.values()] == ["right", "right"]
    assert (node.directory / "a/big").read_bytes() == expected("big", 0, 17 * MIB)


def test_a_container_runs_and_writes(site):
    done = site[0]("run", "app", "--", "sh", "-c", "echo hello >/small; cat /small", timeout=300)
    assert done.stdout == "hello\n"


def test_a_snapshot_in_a_user_namespace_has_its_owners(site):
    directory = site[0].directory
    with pytest.raises(Error, match="served from the casfs store"):
        call(directory, "Prepare", key="lazy", labels={TARGET_LABEL: f"sha256:{hashlib.sha256(LAYER).hexdigest()}"})
    with container(directory, "pod", "lazy", POD) as pod:
        subprocess.run(["touch", pod / "small"], check=True)
        assert (owner(pod / "small"), (pod / "small").read_bytes()) == ((100005, 200006), content("small"))
