"""What the daemon must know and the plan must not show: credentials, and the checkpoint key."""

import json
from pathlib import Path

from cache_tiers.errors import Error
from deploy.installer.network import CLOUD_KEYS, GOOGLE_KEY, PROXY_KEYS
from indexer.format.checkpoint_keys import read_keys

AWS_KEYS = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")
SHARED_CACHE = "CASFS_SHARED_CACHE"
CHECKPOINT_KEY = "checkpoint.key"
_CREDENTIALS = (*AWS_KEYS, *CLOUD_KEYS, SHARED_CACHE, *PROXY_KEYS)


def read_secrets(credentials: Path | None, checkpoint_key: Path | None = None) -> dict[str, str]:
    """`credentials` is a folder with one file for each key. Other files in it, such as a signing key, are not read."""
    secrets = _read_credentials(credentials) if credentials else {}
    if checkpoint_key:
        read_keys(checkpoint_key)  # Raises unless the daemon can use it.
        secrets[CHECKPOINT_KEY] = checkpoint_key.read_bytes().decode("latin-1")
    return secrets


def _read_credentials(folder: Path) -> dict[str, str]:
    found = [folder / key for key in _CREDENTIALS if (folder / key).exists()]
    secrets = {path.name: path.read_text(encoding="utf-8-sig", errors="replace").strip() for path in found}
    if not secrets:
        raise Error(f"the credentials in {folder} have none of the keys {', '.join(_CREDENTIALS)}")
    if GOOGLE_KEY in secrets:
        try:
            secrets[GOOGLE_KEY] = json.dumps(dict(json.loads(secrets[GOOGLE_KEY])))
        except (TypeError, ValueError):
            raise Error(f"the credential {GOOGLE_KEY} must be the content of a key file, in JSON") from None
    if broken := [key for key, value in secrets.items() if not (value and value.isprintable() and value.isascii())]:
        raise Error(f"the credential {broken[0]} must be one line of ASCII text")
    if ("AWS_ACCESS_KEY_ID" in secrets) != ("AWS_SECRET_ACCESS_KEY" in secrets):
        raise Error("the credentials need both AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or neither")
    return secrets
