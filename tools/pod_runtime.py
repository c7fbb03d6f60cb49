"""This checkout's `casfs-runc`, set up for a one-node cluster in the tests and the benchmark."""

import shlex
import shutil
import sys
from pathlib import Path

from deploy.installer.containerd_config import with_runtime
from deploy.installer.runtime import runtime_table
from tools.cluster import Cluster

_CHECKOUT = Path(__file__).parents[1]


def casfs_runtime(directory: Path, cache: Path) -> str:
    """Return containerd's settings for it. The launcher runs the `python3` beside it, which is told of our cache."""
    (folder := directory / "bin").mkdir()
    shutil.copy(_CHECKOUT / "casfs/pods/casfs-runc", folder)
    settings = [f"PYTHONPATH={_CHECKOUT}", f"CASFS_CACHE_DIR={cache}", "CASFS_CONFIG=/dev/null"]
    python = shlex.join(["exec", "env", *settings, sys.executable, "-P"])
    (folder / "python3").write_text(f'#!/bin/sh\nshift # -I would hide the checkout\n{python} "$@"\n')
    (folder / "python3").chmod(0o755)
    blank = b"version = 3\n"
    return with_runtime(blank, runtime_table(str(folder / "casfs-runc"), {})).removeprefix(blank).decode()


def add_runtime_class(cluster: Cluster) -> None:
    cluster.create("RuntimeClass", "casfs", "node.k8s.io/v1", handler="casfs")
