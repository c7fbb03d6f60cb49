"""Fixtures for every test: a safe environment, real servers, and nodes."""

import collections
import contextlib
import gc
import os
import signal
import subprocess
import tempfile
import uuid
from pathlib import Path

import hypothesis
import psutil
import pytest

from tests.support.layers import busybox_image
from tests.support.node import Node
from tools import servers
from tools.namespace import enter_private_mounts

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=50)
hypothesis.settings.load_profile("seeded")

_SETTINGS = ("AWS_", "AZURE_", "CASFS_", "CLOUDSDK_", "GOOGLE_", "IDENTITY_", "MSI_", "STORAGE_EMULATOR_")


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="Run only the tests that need no root, mount or server.")
    parser.addoption("--record", action="store_true", help="Rewrite the manual's reference and its commands' output.")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """What collection makes lives to the end, so the garbage collector need never walk it."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_collection_modifyitems(config, items):
    """Every server, node and mount lives in a `make_directory`, so using that keeps a test out of the quick run.

    Any other test is in it unless it is marked. One that needs root and does not say so therefore fails there.
    """
    # The modules that start servers go first, so that the short ones keep every worker busy to the end.
    slow = collections.Counter(item.path for item in items if "make_directory" in item.fixturenames)
    items.sort(key=lambda item: (-slow[item.path], item.path))
    if config.option.quick:
        marks = {"root", "slow", "conda"}
        left_out = {
            item
            for item in items
            if "make_directory" in item.fixturenames or marks & {mark.name for mark in item.iter_markers()}
        }
        config.hook.pytest_deselected(items=list(left_out))
        items[:] = [item for item in items if item not in left_out]


def pytest_configure(config):
    with contextlib.suppress(PermissionError) if config.option.quick else contextlib.nullcontext():
        enter_private_mounts()
    # A shell's background job ignores SIGINT, and so would the commands that tests interrupt.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    # Nothing of the user's own set-up may reach a test, and no cloud's library may look beyond loopback.
    for name in list(os.environ):
        if name.startswith(_SETTINGS) or name.lower() in ("http_proxy", "https_proxy", "all_proxy"):
            del os.environ[name]
    os.environ.update(servers.S3(servers.free_port()).env, CASFS_CONFIG=os.devnull)
    nowhere = f"127.0.0.1:{servers.free_port()}"
    os.environ.update(GCE_METADATA_HOST=nowhere, GCE_METADATA_IP=nowhere, CLOUDSDK_CONFIG=os.devnull)
    os.environ["AZURE_POD_IDENTITY_AUTHORITY_HOST"] = f"http://{nowhere}"
    os.environ["CASFS_MIN_FREE"] = "0"  # Or results would depend on how full this machine's disk is.
    os.environ["CASFS_WARM_CONNECTIONS"] = "0"  # Tests count a store's requests, and make the next ones fail.
    os.environ["GOGC"] = "400"  # Most servers and clients here are in Go, and start faster with fewer collections.


@pytest.fixture(scope="session")
def make_directory(pytestconfig):
    """Make directories whose paths are short enough for Unix sockets and open to other users, unlike tmp_path."""
    if pytestconfig.option.quick:  # Asked for with getfixturevalue, which collection cannot see.
        pytest.skip("not part of the quick run")
    root = Path(tempfile.mkdtemp(prefix="casfs-")).resolve()
    root.chmod(0o755)

    def make():
        path = Path(tempfile.mkdtemp(prefix="", dir=root))
        path.chmod(0o755)
        return path

    yield make
    for mount in reversed(psutil.disk_partitions(all=True)):
        if Path(mount.mountpoint).is_relative_to(root):
            subprocess.run(["umount", "--lazy", "--no-canonicalize", mount.mountpoint], capture_output=True)
    # Some tests bind /dev and /sys into a folder here, so never delete through a mount that is left.
    subprocess.run(["rm", "-rf", "--one-file-system", root], capture_output=True)


@pytest.fixture(scope="session", autouse=True)
def _no_default_directories(tmp_path_factory):
    """A test that names no store or cache must not use the machine's own."""
    home = tmp_path_factory.mktemp("defaults")
    os.environ.update(CASFS_STORE=str(home / "store"), CASFS_CACHE_DIR=str(home / "cache"))


@pytest.fixture(autouse=True)
def _own_download_cache(tmp_path_factory):
    """What an earlier test has cached must not hide what a store lacks."""
    os.environ["CASFS_DOWNLOAD_DIR"] = str(tmp_path_factory.getbasetemp() / "downloads" / uuid.uuid4().hex)


@pytest.fixture
def short_path(make_directory):
    return make_directory()


@pytest.fixture(scope="session")
def minio(make_directory):
    with servers.minio(make_directory()) as server:
        yield server


@pytest.fixture(scope="session")
def seaweedfs(make_directory):
    with servers.seaweedfs(make_directory()) as server:
        yield server


@pytest.fixture(scope="session")
def registry(make_directory):
    with servers.registry(make_directory()) as server:
        yield server


@pytest.fixture
def new_s3_store(monkeypatch):
    """Point boto3, here and in subprocesses, at an S3 server, and return the URL of an empty store on it."""

    def new(server):
        for name, value in server.env.items():
            monkeypatch.setenv(name, value)
        return f"s3://{server.bucket}/{uuid.uuid4().hex}"

    return new


@pytest.fixture
def s3_store(minio, new_s3_store):
    return new_s3_store(minio)


@pytest.fixture(scope="session")
def busybox(make_directory):
    """The source of a small image that runs."""
    return busybox_image(make_directory() / "busybox")


@pytest.fixture
def make_node(make_directory):
    """`make_node(store=None, env=None)` gives a node with an empty cache; its daemon ends with the test."""
    with contextlib.ExitStack() as stack:
        yield lambda *args, **options: stack.enter_context(contextlib.closing(Node(make_directory(), *args, **options)))


@pytest.fixture
def node(make_node):
    return make_node()
