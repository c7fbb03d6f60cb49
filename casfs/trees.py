"""Measures, copies and deletes directory trees with coreutils. Call these functions from a worker thread.

A walk in Python would hold the interpreter that answers page faults. A container can also nest its folders deeper than
Python can recurse, or than the longest path allows.
"""

import subprocess
from pathlib import Path

from cache_tiers.errors import Error


def _run(*command: str | Path) -> subprocess.CompletedProcess[str]:
    return subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")


def _total(tree: Path, unit: str) -> int:
    # The exit status says nothing: files vanish under a running container, and du still adds up the rest.
    done = _run("du", "--summarize", "--one-file-system", unit, tree)
    if not done.stdout:
        raise Error(f"cannot measure {tree} with GNU du: {done.stderr[:200]!r}")
    return int(done.stdout.split()[0])


def disk_usage(tree: Path) -> tuple[int, int]:
    """Return allocated bytes and inodes. A file with many names counts once."""
    return _total(tree, "--block-size=1"), _total(tree, "--inodes")


def copy_tree(tree: Path, copy: Path) -> None:
    """Copy with owners, hard links, devices and extended attributes, and wait until the copy is on the disk."""
    for command in ("cp", "--archive", "--preserve=xattr", "-T", "--", tree, copy), ("sync", "-f", "--", copy):
        if (done := _run(*command)).returncode:
            raise Error(f"cannot copy {tree} to {copy}: {done.stderr[:200]!r}")


def remove_tree(tree: Path) -> None:
    """A failure is only logged: nothing refers to the tree any more, so all that is lost is space."""
    if (done := _run("rm", "-rf", "--one-file-system", "--", tree)).returncode:
        # Imported here, as it would add a tenth of a second to the start of every pod under casfs-runc.
        import structlog

        structlog.get_logger().warning("a removed tree still takes space", path=str(tree), error=done.stderr[:200])
