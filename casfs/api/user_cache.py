"""Where a user's own processes keep downloads and chunks, and how much. No daemon has a part in this cache."""

import os
from pathlib import Path

import platformdirs

from cache_tiers.errors import Denied, Error
from casfs.sizes import parse_size


def directory(name: str, mode: int) -> Path:
    """Make a directory of the cache if need be, and return it. Raises `OSError`."""
    given = os.environ.get("CASFS_DOWNLOAD_DIR", "").strip()
    root = Path(os.path.realpath(os.path.expanduser(given) if given else platformdirs.user_cache_path("casfs")))
    root.mkdir(0o700, parents=True, exist_ok=True)
    (path := root / name).mkdir(mode, exist_ok=True)
    # Its owner could change a file after it has been checked.
    if path.stat().st_uid != os.geteuid():
        raise Denied(f"{path} belongs to another user: set CASFS_DOWNLOAD_DIR to a directory of your own")
    return path


def limit(variable: str, default: str) -> int:
    try:
        return parse_size(os.environ.get(variable, "").strip() or default)
    except ValueError as error:
        raise Error(f"{variable}: {error}") from None
