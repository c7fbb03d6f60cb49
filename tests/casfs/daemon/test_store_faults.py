"""A store that is slow, fails, lies or is down costs time, or one read: never wrong bytes, and never a hang."""

import concurrent.futures
import os
import signal

from tests.casfs.daemon.nodes import MIB, content, kill
from tests.support.layers import file, layer, oci_image
from tools.faults import Fault
from tools.stress.reader import expected


def test_each_kind_of_fault_is_ridden_out_from_the_mount_on(node, proxy):
    faults = [Fault.ERROR, Fault.THROTTLE, Fault.TOO_MANY, Fault.RESET, Fault.CUT, Fault.CORRUPT, Fault.IGNORE_RANGE]
    proxy.script.extend([Fault.RESET, Fault.CORRUPT, None, Fault.CUT, Fault.CORRUPT, Fault.THROTTLE])
    probe = node.probe(node.mount("app") / "big")
    proxy.only, proxy.stall = "packs/", 100
    for number, fault in enumerate([*faults, Fault.STALL]):
        proxy.script.clear()
        proxy.script.extend([fault] * (1 if fault is Fault.STALL else 2))
        assert probe.read(("read", "mmap")[number % 2], (37 - 4 * number) * MIB, 200_000) == "right", fault
    assert {request.fault for request in proxy.requests} >= {*faults, Fault.STALL}
    stats = node.stats()
    assert stats["retries"] and stats["hedges"] and stats["errors"]["damaged"]
    assert stats["errors"]["read"] == stats["errors"]["internal"] == 0


def test_reads_fail_after_the_timeout_and_succeed_when_the_store_is_back(new_node, proxy):
    node = new_node(read_timeout="0.3s")
    mounts = [node.mount("app", "--mode", mode) for mode in ("kernel", "fuse")]
    readers, mappers = ([node.probe(mount / "big") for mount in mounts] for _ in range(2))
    proxy.down = True
    for reader, mapper in zip(readers, mappers, strict=True):
        reader.ask("read", 20 * MIB)
        mapper.ask("mmap", 30 * MIB)
    assert [each.answer() for each in readers] == ["EIO"] * 2
    assert [each.answer() for each in mappers] == [f"ended with {-signal.SIGBUS}"] * 2
    assert all(len(os.listdir(mount / "many")) == 700 for mount in mounts)
    proxy.down = False
    assert [each.read("read", 20 * MIB) for each in readers] == ["right"] * 2
    assert node.stats()["errors"]["read"] >= 4


def test_the_timeout_also_holds_when_the_store_never_answers(new_node, proxy):
    node = new_node(read_timeout="0.3s")
    probe = node.probe(node.mount("app") / "big")
    proxy.rates, proxy.stall = {Fault.STALL: 1}, 100
    assert probe.read("read", 20 * MIB) == "EIO"


def test_cached_reads_are_answered_while_hundreds_of_misses_wait(new_node, proxy):
    node = new_node(read_timeout="never")
    mount = node.mount("app", "--mode", "fuse")
    probe = node.probe(node.mount("a", "--mode", "fuse") / "a")
    assert probe.read("direct", 0) == "right"
    node.settle()
    offsets = range(8 * MIB, 38 * MIB, 100 << 10)
    with (mount / "big").open("rb") as big, concurrent.futures.ThreadPoolExecutor(len(offsets)) as pool:
        os.posix_fadvise(big.fileno(), 0, 0, os.POSIX_FADV_RANDOM)
        proxy.down = True
        try:
            reads = [pool.submit(os.pread, big.fileno(), 100, offset) for offset in offsets]
            node.await_waiting(300)
            before = node.stats()["fuse_reads"]
            assert [probe.read("direct", 0) for _ in range(50)] == ["right"] * 50
            assert node.stats()["fuse_reads"] >= before + 50
            assert not any(read.done() for read in reads)
        finally:
            proxy.down = False
        assert [read.result(30) for read in reads] == [expected("big", offset, 100) for offset in offsets]


def test_a_hung_store_holds_up_neither_the_cache_nor_another_store_with_the_same_chunks(new_node, proxy):
    node = new_node(read_timeout="never")
    healthy = ("--store", node.directory / "healthy")
    node(
        "index",
        oci_image(node.directory / "source", layer(file("big", content("big"))), compression=None),
        "twin",
        *healthy,
    )
    hung, twin = node.mount("app"), node.mount("twin", *healthy)
    cached, other = node.probe(node.mount("a", "--mode", "fuse") / "a"), node.probe(twin / "big")
    assert cached.read("direct", 0) == "right"
    node.settle()
    offsets = range(8 * MIB, 38 * MIB, 100 << 10)
    with (hung / "big").open("rb") as big, concurrent.futures.ThreadPoolExecutor(len(offsets)) as pool:
        os.posix_fadvise(big.fileno(), 0, 0, os.POSIX_FADV_RANDOM)
        proxy.rates, proxy.stall = {Fault.STALL: 1}, 100
        try:
            reads = [pool.submit(os.pread, big.fileno(), 100, offset) for offset in offsets]
            node.await_waiting(300)
            assert cached.read("direct", 0) == "right"
            assert [other.read("read", offset) for offset in offsets[::10]] == ["right"] * len(offsets[::10])
            assert node.stats()["errors"]["store"] == 0, "those reads waited for the hung requests to time out"
        finally:
            proxy.rates = {}
            kill(node.server)  # The next one asks again at once.
        assert [read.result(30) for read in reads] == [expected("big", offset, 100) for offset in offsets]


def test_a_waiting_process_can_be_killed_however_it_reads_even_after_a_restart(new_node, proxy):
    node = new_node(read_timeout="never")
    mounts = [node.mount("app", "--mode", mode) for mode in ("kernel", "fuse")]
    victims = [(node.probe(mount / "big"), how) for mount in mounts for how in ("read", "mmap", "random", "direct")]
    bystander = node.probe(mounts[1] / "big")
    proxy.down = True
    for number, (probe, how) in enumerate([*victims, (bystander, "random")]):
        probe.ask(how, (3 + 4 * number) * MIB)
    node.await_waiting(len(victims) + 1)
    kill(node.server)
    node.await_waiting(len(victims) + 1)
    for probe, _ in victims:
        probe.process.kill()
    assert [probe.process.wait(20) for probe, _ in victims] == [-signal.SIGKILL] * len(victims)
    proxy.down = False
    assert bystander.answer() == "right"


def test_an_image_on_the_node_mounts_with_the_store_down_even_on_a_new_daemon(node, proxy):
    node("warm", "app", "--all")
    node("shutdown")
    proxy.down = True
    for mode in ("kernel", "fuse"):
        target = node.directory / mode
        assert "could not be checked" in node("mount", "app", target, "--mode", mode).stderr
        assert (target / "big").read_bytes() == content("big")
        assert node.run(target / "bin/id", "-u").stdout == "0\n"
