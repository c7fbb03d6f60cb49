"""A containerd proxy snapshotter: indexed layers come from the store, and all others are unpacked as usual."""

from pathlib import Path

DEFAULT_ROOT = Path("/var/lib/containerd/io.containerd.snapshotter.v1.casfs")
"""Where containerd tells kubelet that the files of a snapshotter named `casfs` lie."""
