"""What is fetched ahead when nothing is known of a start: packages, libraries, and what other images learned."""

import re
import shutil
import signal
import struct
import subprocess
import time
from pathlib import Path

import pytest

from casfs.containers.process import read_accounts_ahead
from casfs.containers.tree import Tree
from casfs.prefetch import elf
from tests.casfs.test_cold_start import MB, fetched, index, noise, settled
from tests.support.layers import busybox_image, file, layer
from tools import servers
from tools.faults import Fault, faulty_proxy

PACKAGE = "usr/lib/python3/dist-packages/pkg"


def bytecode(seed, size):
    return b"\xa7\r\r\n" + bytes(12) + b"\xe3" + noise(seed, size)


def waited(node):
    return {wait["path"] for wait in settled(node)["starts"][0]["waits"]}


def test_a_module_brings_its_packages_bytecode_but_not_its_sources_or_tests(node, tmp_path):
    files = {f"{PACKAGE}/__init__.py": b"#", f"{PACKAGE}/__pycache__/__init__.cpython-311.pyc": bytecode(1, 1000)}
    files |= {f"{PACKAGE}/a/source.py": noise(2, 5 * MB), f"{PACKAGE}/tests/__pycache__/t.pyc": bytecode(3, 2 * MB)}
    files |= {f"{PACKAGE}/z/__pycache__/m.pyc": bytecode(4, 300_000), f"{PACKAGE}/z/fast.so": noise(5, 300_000)}
    index(node, tmp_path / "app", files, "app:1")
    root = node.mount("app:1")
    for name in files:
        if "/z/" in name or name.endswith("311.pyc"):
            assert (root / name).read_bytes() == files[name]
            settled(node)
    assert waited(node) == {f"/{PACKAGE}/__pycache__/__init__.cpython-311.pyc"}
    assert fetched(node) < MB


def program_and_libraries():
    program = Path(shutil.which("ls"))
    found = re.findall(r"(\S+) => (\S+)", subprocess.run(["ldd", program], capture_output=True, text=True).stdout)
    return program.read_bytes(), {f"usr/lib/{name}": Path(path).read_bytes() for name, path in found}


def waited_in_turn(node, folder, files, names):
    entries = (file(name, data, mode=0o755 if "/bin/" in name else 0o644) for name, data in sorted(files.items()))
    node.json("index", busybox_image(folder, layer(*entries)), "app:1")
    root = node.mount("app:1")
    for name in names:
        assert (root / name).read_bytes() == files[name]
        settled(node)
    return {path.removeprefix("/") for path in waited(node)}


def test_a_package_brings_what_its_core_extension_needs_and_its_wheels_libraries(node, tmp_path):
    program, libraries = program_and_libraries()
    module, extension = f"{PACKAGE}/__pycache__/__init__.cpython-311.pyc", f"{PACKAGE}/_core/_fast.abi3.so"
    libraries[f"{PACKAGE}.libs/libblas-1a2b.so"] = noise(3, 100_000)
    files = {f"{PACKAGE}/__init__.py": b"#", module: bytecode(1, 1000), extension: program, **libraries}
    assert waited_in_turn(node, tmp_path / "app", files, [module, extension, *libraries]) == {module}


def test_python_brings_its_standard_library_its_site_and_the_loaders_settings(node, tmp_path):
    library, python = "opt/lib/python3.11", "opt/bin/python3.11"
    program, libraries = program_and_libraries()
    read = {python: noise(3, 1000), f"{library}/__pycache__/os.cpython-311.pyc": bytecode(1, 1000)}
    read |= {"etc/ld.so.cache": b"libraries", f"{library}/site-packages/paths.pth": b"import this"}
    read |= {f"{library}/lib-dynload/_ctypes.abi3.so": program, **libraries}
    files = read | {f"{library}/os.py": b"#", "opt/data": noise(2, 5 * MB), f"{library}/m.txt": noise(4, MB)}
    assert waited_in_turn(node, tmp_path / "app", files, read) == {python}


def test_an_idle_daemon_has_its_connections_open_before_the_first_mount(make_node, short_path):
    with servers.sendstore(short_path, short_path, "--delay-ms=200") as link:
        index(make_node(short_path / "bucket"), short_path / "app", {"data": b"bytes"}, "app:1")
        node = make_node("s3://bucket", env=servers.S3(link.port).env | {"CASFS_WARM_CONNECTIONS": "8"})
        node.start("daemon")
        servers.wait_until(lambda: (node.state / "control.sock").exists(), "the daemon")

        def connections():
            return {each.laddr for each in node.server.net_connections() if each.raddr[1:] == (link.port,)}

        servers.wait_until(lambda: len(connections()) == 8, "the connections")
        time.sleep(0.4)  # Until the store has answered on them.
        before = connections()
        assert node.stats()["tiers"]["store"]["bytes"] == 0
        assert (node.mount("app:1") / "data").read_bytes() == b"bytes"
        assert connections() == before


def test_the_accounts_are_fetched_before_anything_reads_them(node, tmp_path):
    files = {"etc/passwd": noise(1, 100), "etc/other": noise(2, 5 * MB), "etc/group": noise(3, 100)}
    index(node, tmp_path / "app", files, "app:1")
    read_accounts_ahead(Tree(str(node.mount("app:1"))))
    servers.wait_until(lambda: waited(node) == {"/etc/passwd", "/etc/group"}, "both files")


def test_ctrl_c_ends_a_run_that_waits_for_a_hanging_store(make_node, minio, s3_store, tmp_path):
    with faulty_proxy(minio.port, seed=1) as proxy:
        node = make_node(s3_store, env={"AWS_ENDPOINT_URL": proxy.url})
        index(node, tmp_path / "app", {"etc/passwd": b"root:x:0:0::/:/bin/sh"}, "app:1")
        proxy.only, proxy.rates, proxy.stall = "packs/", {Fault.STALL: 1}, 60
        run = node.start("run", "app:1", "--", "true")
        servers.wait_until(lambda: re.search("folio|page", Path(f"/proc/{run.pid}/wchan").read_text()), "the read", 30)
        run.send_signal(signal.SIGINT)
        assert run.wait(30) == -signal.SIGINT
        servers.wait_until(lambda: not node.call("mounts"), "the mount to go", 30)


def test_a_search_for_one_name_in_many_folders_waits_twice(node, tmp_path):
    searched = {f"plugins/{number}/entry_points.txt": noise(number, 100) for number in range(5)}
    files = searched | {f"plugins/{each % 5}/other{each}": noise(10 + each, 60_000) for each in range(50)}
    assert waited_in_turn(node, tmp_path / "app", files, searched) == set(list(searched)[:2])
    assert fetched(node) < 2 * MB


def test_a_program_brings_the_libraries_that_it_needs(node, tmp_path):
    program, libraries = program_and_libraries()
    files = {"opt/ls.so": program, "opt/unused.so": noise(1, 5 * MB), **libraries}
    index(node, tmp_path / "app", files, "app:1")
    root = node.mount("app:1")
    (root / "opt/ls.so").read_bytes()
    assert fetched(node) < 3 * MB and len(libraries) > 1
    assert {name: (root / name).read_bytes() for name in libraries} == libraries
    assert waited(node) == {"/opt/ls.so"}


def test_what_was_learned_of_a_large_library_serves_another_image(make_node, tmp_path):
    library = noise(1, 30 * MB)
    learner = make_node(env={"CASFS_LEARN": "true"})
    index(learner, tmp_path / "one", {"lib/big.so": library}, "one")
    index(learner, tmp_path / "two", {"opt/other.so": library}, "two")
    learner("run", "one", "--", "dd", "if=/lib/big.so", "bs=4096", "skip=6000", "count=1", "of=/dev/null")
    settled(learner)
    node = make_node(learner.store)
    with (node.mount("two") / "opt/other.so").open("rb", buffering=0) as file:
        file.read(1)
        before = settled(node)["tiers"]["store"]["hits"]
        file.seek(6000 * 4096)
        assert file.read(1) == library[6000 * 4096 :][:1]
    assert settled(node)["tiers"]["store"]["hits"] == before


@pytest.mark.trio
@pytest.mark.parametrize("seed", range(20))
async def test_nonsense_in_an_elf_file_is_only_a_wrong_guess(seed):
    data = bytearray(Path(shutil.which("ls")).read_bytes())
    for place in struct.unpack("60H", noise(seed, 120)):
        data[6 + place % 800] = place >> 8

    async def read(offset, length):
        assert offset >= 0 and length <= elf.HEAD
        return bytes(data[offset : offset + length])

    assert len(await elf.needed(elf.segments(bytes(data[: elf.HEAD])), read)) <= 64
