"""The reference for every tree: what containerd's overlayfs snapshotter shows."""

import dataclasses
import os
import subprocess
import time
import uuid
from unittest import mock

from tools.tree import tree_differences, tree_dump


class NotUnpacked(Exception):
    """containerd refuses the image."""


def _existing_names(directory):
    # Overlayfs lists the whiteouts of a directory that only one layer has, though nothing can open them.
    return [child.name for child in os.scandir(directory) if os.path.lexists(child)]


def containerd_tree(containerd, layout):
    """Return the dump of the image `latest` in an OCI layout."""
    name = uuid.uuid4().hex
    archive, target = containerd.directory / f"{name}.tar", containerd.directory / name
    subprocess.run(["tar", "-C", layout, "-cf", archive, "."], check=True)
    try:
        containerd.ctr("image", "import", "--base-name", f"test/{name}", archive)
    except RuntimeError as error:
        if "failed to extract layer" not in str(error):
            raise
        raise NotUnpacked(error) from error
    target.mkdir()
    containerd.ctr("image", "mount", f"test/{name}:latest", target)
    try:
        with mock.patch("os.listdir", _existing_names):
            return tree_dump(target)
    finally:
        subprocess.run(["umount", target], check=True)


def differences_from_containerd(reference, found):
    """Compare two dumps, but for the two things in containerd's that are accidents of unpacking."""
    expected = {}
    for path, node in reference.items():
        if node.type != "d":
            # Its link counts include names that an upper layer has hidden.
            node = dataclasses.replace(node, nlink=len(node.links) or 1)
        elif path in found and abs(node.mtime_ns / 1e9 - time.time()) < 3600:
            # A directory that a layer writes in without listing it has the time of the unpacking.
            node = dataclasses.replace(node, mtime_ns=found[path].mtime_ns)
        expected[path] = node
    return tree_differences(expected, found)
