"""Signatures on the records that decide a container's bytes. Everything else in a store hangs from these by digests.

A signature is a field of its record, so checking it costs no request, and a release that knows nothing of it passes it
over. It covers the record's kind and its key in the store, so a record cannot be replayed under another name.
"""

import contextlib
import functools
from typing import Any, ClassVar, TypeVar

import msgspec

from cache_tiers.digest import digest_of
from cache_tiers.errors import Damaged, Denied, Error
from cache_tiers.formats import Format
from cache_tiers.stores.base import Store
from indexer.format import keys
from indexer.format.keys import PublicKey

_PUBLIC_KEY_SIZE = 32


class Untrusted(Damaged):
    """A record lacks a valid signature by a trusted key."""


class Signed(msgspec.Struct, frozen=True, kw_only=True):
    hints: ClassVar[tuple[str, ...]] = ()
    """Fields that cannot change a container's bytes. They are not signed, so gc can rewrite them without the key."""
    signature: bytes = b""
    """The signer's public key, then the Ed25519 signature."""


S = TypeVar("S", bound=Signed)


class _Marker(msgspec.Struct):
    """An empty document. Its presence stops a writer without a key from replacing signed records by mistake."""


MARKER = Format("signed", 1, _Marker)
MARKER_KEY = "signed"


def encode_signed(kind: Format[S], key: str, record: S) -> bytes:
    """Encode a record for this key of a store, and sign it if there is a signing key."""
    if signer := keys.signing_key():
        signature = keys.public_half(signer) + signer.sign(_message(kind, key, record))
        record = msgspec.structs.replace(record, signature=signature)
    return kind.encode(record)


def load_signed(store: Store, kind: Format[S], key: str, what: str) -> S:
    """Read a record. If any key is trusted, raise `Untrusted` unless one of them signed it."""
    record = kind.decode(store.get(key), what)
    check_signature(kind, key, record, what)
    return record


def check_signature(kind: Format[S], key: str, record: S, what: str) -> None:
    if (trusted := keys.trusted_keys()) is None:
        return
    if not record.signature:
        raise Untrusted(f"{what} is not signed: index its image again with {keys.SIGNING_KEY} set")
    if (signer := signer_of(kind, key, record)) is None:
        raise Untrusted(f"{what} does not match its signature, so it was changed or moved: run `casfs index --repair`")
    if signer not in trusted:
        raise Untrusted(f"{what} is signed by the key {keys.key_id(signer)}, which {keys.TRUST} does not have")


def checked_signer(record: Signed) -> PublicKey:
    """Return the key that signed a record which has passed `check_signature`, or nothing if no key is trusted."""
    return b"" if keys.trusted_keys() is None else record.signature[:_PUBLIC_KEY_SIZE]


def signer_of(kind: Format[S], key: str, record: S) -> PublicKey | None:
    """Return the key that signed the record, trusted or not, or None if it has no valid signature."""
    from cryptography.exceptions import InvalidSignature
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

    signer, signature = record.signature[:_PUBLIC_KEY_SIZE], record.signature[_PUBLIC_KEY_SIZE:]
    with contextlib.suppress(InvalidSignature, ValueError):
        Ed25519PublicKey.from_public_bytes(signer).verify(signature, _message(kind, key, record))
        return signer
    return None


def is_signed(store: Store) -> bool:
    with contextlib.suppress(Denied):  # S3 answers so for a missing key when we may not list.
        return store.exists(MARKER_KEY)
    return False


def begin_signing(store: Store) -> None:
    """Call this before writing names. It refuses a writer whose records the store's readers would not accept."""
    if keys.signing_key():
        if not is_signed(store):
            store.put(MARKER_KEY, MARKER.encode(_Marker()))
    elif keys.trust_text():
        raise Error(f"{keys.TRUST} is set, so nothing unsigned can be used: set {keys.SIGNING_KEY} to write a store")
    elif is_signed(store):
        raise Error(
            f"the store {store.url} is signed, and its nodes would refuse what this writes: set {keys.SIGNING_KEY}, "
            f"or delete the store's object `{MARKER_KEY}` to stop signing it"
        )


def _message(kind: Format[S], key: str, record: S) -> bytes:
    # Fields at their defaults are left out, so that adding a field leaves earlier signatures valid.
    values = ((name, getattr(record, name), default) for name, default in _signed_fields(type(record)))
    body = msgspec.msgpack.encode({name: value for name, value, default in values if value != default})
    return f"casfs signature 1\n{kind.kind}\n{key}\n".encode() + digest_of(body)


@functools.cache
def _signed_fields(record: type[Signed]) -> list[tuple[str, Any]]:
    """Return the name and the default of each field that is signed, by name."""
    fields = {field.name: field for field in msgspec.structs.fields(record)}
    return [
        (name, field.default if field.default_factory is msgspec.NODEFAULT else field.default_factory())
        for name, field in sorted(fields.items())
        if name not in ("signature", *record.hints)
    ]
