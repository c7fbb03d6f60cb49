"""The Ed25519 keys that sign a store's records, and those that are trusted, from CASFS_SIGNING_KEY and CASFS_TRUST.

Keys are PEM, as `openssl genpkey -algorithm ed25519` writes them. A setting holds the paths of files or, as a CI secret
does, their text. `cryptography` is imported only to parse a key, so a command without keys never loads it.
"""

import contextlib
import contextvars
import functools
import importlib
import os
import re
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from cache_tiers.errors import Error

if TYPE_CHECKING:
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

SIGNING_KEY, TRUST = "CASFS_SIGNING_KEY", "CASFS_TRUST"

PublicKey = bytes
"""The 32 bytes of an Ed25519 public key."""

_BEGIN = "-----BEGIN "
_BLOCK = r"-----BEGIN ([A-Z ]+)-----(.*?)-----END \1-----"
_MAX_FILE = 1 << 20

_callers_trust: contextvars.ContextVar[str | None] = contextvars.ContextVar("callers_trust", default=None)
_default_trust: Callable[[], str | None] | None = None


def set_default_trust(read: Callable[[], str | None]) -> None:
    """Say where the setting comes from when CASFS_TRUST is not set."""
    global _default_trust
    _default_trust = read


def trust_text() -> str | None:
    """Return the PEM text of the trusted keys. Files are read each time, so a rotation needs no restart."""
    setting = os.environ.get(TRUST, "").strip() or (_default_trust and _default_trust())
    if not setting or _BEGIN in setting:
        return setting or None
    return "\n".join(_read(path, TRUST) for path in _paths(setting)) or setting


def preload() -> None:
    """Import what checking a signature needs, so that a daemon's first start of an image does not wait for that."""
    importlib.import_module("cryptography.hazmat.primitives.serialization")
    importlib.import_module("cryptography.hazmat.primitives.asymmetric.ed25519")


def become_node() -> None:
    """Fit the environment for a daemon, which changes its directory, and must not hold the signing key."""
    os.environ.pop(SIGNING_KEY, None)
    if _BEGIN not in (setting := os.environ.get(TRUST, "").strip()) and (paths := _paths(setting)):
        os.environ[TRUST] = "\n".join(map(os.path.abspath, paths))


def _paths(setting: str) -> list[str]:
    parts = [setting] if os.path.exists(setting) else re.split(r"[,:\n]", setting)
    return [os.path.expanduser(part.strip()) for part in parts if part.strip()]


@contextlib.contextmanager
def also_requiring(text: str | None) -> Iterator[None]:
    """Within the block, a key counts only if this PEM text has it too. The daemon serves each command this way."""
    token = _callers_trust.set(text)
    try:
        yield
    finally:
        _callers_trust.reset(token)


def trusted_keys() -> frozenset[PublicKey] | None:
    """Return None if signatures are not checked. A signer always checks them, and trusts its own key."""
    text, signer, callers = trust_text(), signing_key(), _callers_trust.get()
    keys = _public_keys(text) if text else None
    if signer:
        keys = (keys or frozenset()) | {public_half(signer)}
    if callers:
        keys = _public_keys(callers) if keys is None else keys & _public_keys(callers)
    return keys


def signing_key() -> "Ed25519PrivateKey | None":
    value = os.environ.get(SIGNING_KEY, "").strip()
    return load_signing_key(value, SIGNING_KEY) if value else None


def load_signing_key(value: str, setting: str) -> "Ed25519PrivateKey":
    """`value` is a path or PEM text, and `setting` names it in errors."""
    return _private_key(value if _BEGIN in value else _read(value, setting), setting)


def public_half(key: "Ed25519PrivateKey") -> PublicKey:
    return key.public_key().public_bytes_raw()


def key_id(key: PublicKey) -> str:
    """Name a key in messages."""
    return key.hex()[:16]


def new_key() -> tuple[str, PublicKey]:
    """Return a new key's PEM text, and its public half."""
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
    from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

    key = Ed25519PrivateKey.generate()
    return key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()).decode(), public_half(key)


def public_pem(key: PublicKey) -> str:
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey
    from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat

    return (
        Ed25519PublicKey.from_public_bytes(key).public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo).decode()
    )


def _read(path: str, setting: str) -> str:
    try:
        with open(os.path.expanduser(path), encoding="utf-8-sig", errors="replace") as file:
            text = file.read(_MAX_FILE)
    except OSError as error:
        # The value is not repeated: it may be a secret key that has lost its first line.
        what = path if setting == TRUST and os.sep in path else "the file"
        raise Error(f"cannot read {what} that {setting} names: {error.strerror}") from None
    if _BEGIN not in text:
        raise Error(f"{path}, which {setting} names, holds no key in PEM: `casfs key create` makes one")
    return text


def _blocks(text: str) -> list[tuple[str, bytes]]:
    """Return each PEM block's label and bytes. CI systems often turn a secret's line ends into spaces or `\\n`."""
    import base64

    blocks = re.findall(_BLOCK, text.replace("\\n", "\n"), re.DOTALL)
    if not blocks or len(blocks) != text.count(_BEGIN):
        raise ValueError("a PEM block is cut short")
    return [(label, base64.b64decode(body)) for label, body in blocks]


@functools.lru_cache(8)
def _public_keys(text: str) -> frozenset[PublicKey]:
    from cryptography.exceptions import UnsupportedAlgorithm
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey
    from cryptography.hazmat.primitives.serialization import load_der_public_key

    if "PRIVATE KEY" in text:
        raise Error(f"{TRUST} holds a secret key: give it the public half, NAME.pub, and keep NAME.key for signing")
    with contextlib.suppress(ValueError, UnsupportedAlgorithm):
        parsed = [load_der_public_key(data) for _, data in _blocks(text)]
        if len(keys := [key for key in parsed if isinstance(key, Ed25519PublicKey)]) == len(parsed):
            return frozenset(key.public_bytes_raw() for key in keys)
    raise Error(f"{TRUST} must hold whole Ed25519 public keys in PEM, such as NAME.pub from `casfs key create`")


@functools.lru_cache(2)
def _private_key(text: str, setting: str) -> "Ed25519PrivateKey":
    from cryptography.exceptions import UnsupportedAlgorithm
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
    from cryptography.hazmat.primitives.serialization import load_der_private_key

    with contextlib.suppress(ValueError, UnsupportedAlgorithm):
        (data,) = (data for label, data in _blocks(text) if label == "PRIVATE KEY")
        if isinstance(key := load_der_private_key(data, None), Ed25519PrivateKey):
            return key
    raise Error(
        f"{setting} must hold one whole Ed25519 secret key in PEM, with no passphrase, "
        "such as NAME.key from `casfs key create`"
    )
