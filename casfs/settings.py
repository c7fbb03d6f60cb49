"""Where settings come from: an option, then its CASFS_* variable, then the TOML file, then the default."""

import functools
import os
import re
from pathlib import Path
from typing import Any

from cache_tiers.errors import Error
from indexer.format import keys

_HALF_URL = r"(?i)(s3|az|gs|https?):(?!//)"
_PATHS = ("store", "cache_dir", "state_dir", "snapshotter", "snapshotter_root", "csi", "checkpoint_key")


def config_path() -> Path | None:
    if named := os.environ.get("CASFS_CONFIG"):
        return Path(named)
    home = "/etc" if os.geteuid() == 0 else os.environ.get("XDG_CONFIG_HOME") or "~/.config"
    path = Path(home, "casfs", "config.toml").expanduser()
    return path if path.exists() else None


@functools.cache
def from_file() -> dict[str, Any]:
    """Return the TOML file's settings, named as Python parameters: `cache-size` and `cache_size` are one."""
    if (path := config_path()) is None:
        return {}
    import tomllib

    try:
        values = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise Error(f"cannot read the settings in {path}: {error.strerror}") from error
    except ValueError as error:
        raise Error(f'{path} must be TOML in UTF-8, with lines like cache-size = "50G": {error}') from error
    found: dict[str, Any] = {}
    for key, value in values.items():
        if (name := key.replace("-", "_")) in found:
            raise Error(f"{path} sets {key!r} twice, in two spellings: remove one")
        if name in _PATHS and isinstance(value, str) and (value := value.strip()) and not re.match(r"\w+:", value):
            # Commands run in any directory, and must all mean the same place.
            value = str(path.absolute().parent / os.path.expanduser(value))
        if name in ("store", "cache_dir", "state_dir") and not (value and isinstance(value, str)):
            raise Error(f"{path} gives {key!r} no place: give one in quotes, or remove the line for the default")
        found[name] = value
    return found


def _trust_from_file() -> str | None:
    """Return the file's `trust`: a path, a list of paths, or PEM text. The daemon needs a reload to see it change."""
    if (value := from_file().get("trust")) is None or not (path := config_path()):
        return None
    listed = value if isinstance(value, list) else [value]
    if not listed or not all(isinstance(each, str) and each.strip() for each in listed):
        raise Error(f"{path} gives 'trust' no keys: give the path of NAME.pub in quotes, or remove the line")
    if all("-----BEGIN " in each for each in listed):
        return "\n".join(listed)
    return "\n".join(str(path.absolute().parent / os.path.expanduser(each.strip())) for each in listed)


# This runs on import, so that no command, daemon or program that uses the API can leave the setting out.
keys.set_default_trust(_trust_from_file)


def _data_dir() -> Path:
    import platformdirs

    return platformdirs.user_data_path("casfs")


def store_url(given: str | None) -> str:
    url = str(given or from_file().get("store") or _data_dir() / "store").strip()
    if re.match(_HALF_URL, url):
        # The message leaves the value out, as it may hold a password.
        raise Error("the store's URL lacks a slash: a URL starts like s3://, and a directory can start with ./")
    return url if "://" in url else os.path.realpath(os.path.expanduser(url))


def cache_dir(given: str | None) -> Path:
    # Avoid ~/.cache, which cleaners may empty, because the state directory lies beside this directory.
    path = given or from_file().get("cache_dir") or ("/var/lib/casfs" if os.geteuid() == 0 else _data_dir() / "node")
    return Path(os.path.realpath(os.path.expanduser(str(path))))


def state_dir(cache: Path) -> Path | None:
    """Return the state directory if one is set. The file's is for the file's own cache, as a machine may have more."""
    path = os.environ.get("CASFS_STATE_DIR")
    if not path and "state_dir" in from_file() and cache_dir(None) == cache:
        path = from_file()["state_dir"]
    if not path:
        return None
    if (state := Path(os.path.realpath(os.path.expanduser(path)))).is_relative_to(cache) or cache.is_relative_to(state):
        raise Error(f"state-dir {state} and cache-dir {cache} must lie apart: neither may contain the other")
    return state


def checkpoint_key() -> str | None:
    """Return the path of the checkpoint key's file, if one is set."""
    path = os.environ.get("CASFS_CHECKPOINT_KEY", "").strip() or from_file().get("checkpoint_key")
    return os.path.abspath(os.path.expanduser(str(path))) if path else None


def user_state_dir(cache: Path) -> Path:
    """Where a user who cannot write beside the cache keeps its state."""
    import hashlib

    home = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    return Path(home, "casfs", f"{cache.name}-{hashlib.sha256(bytes(cache)).hexdigest()[:16]}")
