import contextlib
import os
import shutil
import stat
import subprocess
import sys
import uuid
from pathlib import Path

import pytest

import casfs
from cache_tiers.stores.opener import open_store
from indexer.format.names import parse_image
from indexer.ingest.pipeline import index_source
from indexer.sources.opener import SourceOptions, open_source
from tests.casfs.daemon.nodes import NOBODY, SIZES, content
from tests.support.layers import device, directory, file, hardlink, layer, oci_image, symlink
from tests.support.node import Node
from tools import servers
from tools.faults import faulty_proxy
from tools.stress.reader import expected


@pytest.fixture(scope="session")
def app_store(minio, make_directory):
    """An S3 store with `app`, and with `a` to `e`, which are each one file of 4 MB that has the image's name."""
    store, layout = f"s3://{minio.bucket}/{uuid.uuid4().hex}", make_directory()
    app = layer(
        *(file(name, content(name)) for name in SIZES),
        file("secret", "for root alone", mode=0o600),
        directory("private", mode=0o700),
        file("private/note", "behind a closed door"),
        file("bin/id", Path(shutil.which("id")).read_bytes(), mode=0o4755),
        device("zero", 1, 5, mode=0o666),
        hardlink("again", "small"),
        symlink("link", "private/note"),
        *(file(f"many/{number:04}-{'x' * (number % 50)}") for number in range(700)),
    )
    layers = {"app": app} | {name: layer(file(name, expected(name, 0, 4_000_000))) for name in "abcde"}
    with pytest.MonkeyPatch.context() as patch:
        for name, value in minio.env.items():
            patch.setenv(name, value)
        opened = open_store(store)
        for name, tar in layers.items():
            with open_source(oci_image(layout, tar, tag=name, compression=None), SourceOptions()) as source:
                index_source(opened, source, parse_image(name), warn=pytest.fail)
    return store


@pytest.fixture
def proxy(minio):
    with faulty_proxy(minio.port, seed=1) as running:
        yield running


def _mount(*words):
    subprocess.run(["mount", *words], check=True)


@pytest.fixture
def ordinary_user(make_directory, app_store):
    """Give `NOBODY` what a user's machine does: a /dev/fuse for all, and a Python and a casfs that they can reach.

    It is done with mounts, which only this process's private namespace sees, and which end with the test.
    """
    closed = {}
    for needed in {Path(path).resolve() for path in (sys.base_prefix, sys.prefix, Path(casfs.__file__).parents[1])}:
        if shut := [parent for parent in [needed, *needed.parents] if not parent.stat().st_mode & stat.S_IXOTH]:
            closed.setdefault(shut[-1], []).append(needed)
    with contextlib.ExitStack() as stack:

        def mount(*words):
            _mount(*words)
            stack.callback(subprocess.run, ["umount", "--lazy", words[-1]], check=True)

        mount("-t", "tmpfs", "-o", "mode=755", "tmpfs", stage := make_directory())
        os.mknod(stage / "fuse", stat.S_IFCHR, os.stat("/dev/fuse").st_rdev)
        (stage / "fuse").chmod(0o666)
        mount("--bind", stage / "fuse", "/dev/fuse")
        for number, (parent, paths) in enumerate(closed.items()):
            for path in sorted(paths):
                (place := stage / str(number) / path.relative_to(parent)).mkdir(parents=True, exist_ok=True)
                _mount("--bind", path, place)
            mount("--rbind", stage / str(number), parent)
        yield NOBODY


@pytest.fixture
def new_node(request, make_directory, app_store, proxy):
    """`new_node(user=False, cache_size="9M")` gives a node that reaches `app_store` through `proxy`."""

    def new(user=False, **settings):
        env = servers.S3(proxy.port).env | {f"CASFS_{name.upper()}": value for name, value in settings.items()}
        who = request.getfixturevalue("ordinary_user") if user else None
        node = Node(make_directory(), app_store, env, who)
        # As a finalizer of the test itself, it runs before those of the fixtures.
        request.node.addfinalizer(node.close)
        return node

    return new


@pytest.fixture
def node(new_node):
    return new_node()
