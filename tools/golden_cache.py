"""Makes a golden cache and its state directory, as a node leaves them when its power fails. Needs root.

    python -m tools.golden_cache tests/golden/cache-vN

Make one for each new format version. Never make an old one again: it stands for the caches that users have.
"""

import os
import shutil
import sys
from pathlib import Path

from tools.bench.commands import CASFS, run
from tools.namespace import enter_private_mounts

PLACE = Path("/media")
"""Records hold absolute paths, so the cache is made, and opened, in a tmpfs over this directory."""
STORE, TARGET = PLACE / "store", PLACE / "work"


def make(destination: Path) -> None:
    enter_private_mounts()
    run("mount", "-t", "tmpfs", "tmpfs", PLACE)
    source, cache = PLACE / "source", PLACE / "cache"
    source.mkdir()
    (source / "greeting").write_text("hello\n" * 100)
    (source / "motd").write_text("from the image\n")
    env = {"CASFS_STORE": str(STORE), "CASFS_CACHE_DIR": str(cache), "CASFS_CONFIG": os.devnull}
    run(*CASFS, "index", f"path:{source}", "golden:1", env=env)
    try:
        run(*CASFS, "warm", "golden:1", "--all", "--pin", env=env)
        run(*CASFS, "mount", "golden:1", TARGET, "--rw", env=env)
        (TARGET / "motd").write_text("changed by the user\n")
        # These belong to a running daemon.
        left_out = shutil.ignore_patterns("fuse*", "work", "daemon.*", "*.sock", "*.lock")
        for name in "cache", "cache-state":
            shutil.copytree(PLACE / name, destination / name, ignore=left_out)
    finally:
        run(*CASFS, "shutdown", "--force", env=env)


if __name__ == "__main__":
    make(Path(sys.argv[1]))
