"""Signs the records that a store already has: once to begin signing it, and again for each new key.

A signature vouches for whatever it is put on. So in a store that has trusted signatures, an unsigned record is taken
for one that someone planted, and is left alone unless the user says otherwise.
"""

import enum
from collections.abc import Callable
from concurrent.futures import Executor
from typing import Any, NamedTuple

from cache_tiers.errors import Damaged, Error, NotFound
from cache_tiers.formats import Format
from cache_tiers.stores.base import Store
from indexer.format import keys, names
from indexer.format.chains import CHAIN
from indexer.format.layers import LAYER, WITNESS
from indexer.format.signatures import Signed, begin_signing, encode_signed, signer_of
from indexer.gc import marks

# From the leaves up, so that a run which stops early leaves no signed name on unsigned layers.
_KINDS: dict[str, Format[Any]] = {
    "layers": LAYER,
    "blobs": WITNESS,
    "chains": CHAIN,
    "history": names.EVENT,
    "names": names.HEAD,
}


class _State(enum.Enum):
    """A state in which a record can be left unsigned has the reason as its value."""

    GONE = enum.auto()
    OURS = enum.auto()
    TRUSTED = enum.auto()
    UNSIGNED = "it is not signed, although other records are"
    FOREIGN = f"it is signed by a key that {keys.TRUST} does not have"
    BROKEN = "it is damaged, or does not match its signature"


class Signing(NamedTuple):
    signed: int
    unchanged: int
    left: dict[str, str]
    """By key, why a record was not signed."""


def sign_store(store: Store, pool: Executor, warn: Callable[[str], None], *, unsigned: bool, dry_run: bool) -> Signing:
    """With `unsigned`, records without a signature are signed even if the store has signed ones."""
    if not keys.signing_key():
        raise Error(f"there is no key to sign with: set {keys.SIGNING_KEY}, to a key from `casfs key create`")
    listed = [info.key for prefix in _KINDS for info in store.list(f"{prefix}/")]
    states = dict(zip(listed, pool.map(lambda key: _load(store, key)[0], listed), strict=True))
    accepted = {_State.TRUSTED}
    if unsigned or {_State.OURS, _State.TRUSTED, _State.FOREIGN}.isdisjoint(states.values()):
        accepted.add(_State.UNSIGNED)
    wanted = [key for key, state in states.items() if state in accepted]
    settled = {*wanted, *_superseded(listed)}
    left = {key: state.value for key, state in states.items() if isinstance(state.value, str) and key not in settled}

    def sign(key: str) -> None:
        # Read again: it may have been replaced, and holding every layer's record would take too much memory.
        state, record = _load(store, key)
        if record and state in accepted:
            store.put(key, encode_signed(_kind(key), key, record))
            if isinstance(record, names.Head):
                names.catch_up(store, names.ref_of_key(key), record)

    if not dry_run:
        begin_signing(store)
        with marks.writing(store, warn) as writer:
            writer.claim(None, planned=[key for key in wanted if key.startswith(("layers/", "chains/"))])
            for prefix in _KINDS:
                list(pool.map(sign, [key for key in wanted if key.startswith(f"{prefix}/")]))
    return Signing(len(wanted), sum(state is _State.OURS for state in states.values()), left)


def _kind(key: str) -> Format[Any]:
    return _KINDS[key.partition("/")[0]]


def _superseded(listed: list[str]) -> set[str]:
    """Return the events that no longer decide a name. No repair replaces one, and gc deletes it after the grace."""
    histories: dict[names.ImageRef, list[str]] = {}
    for key in (key for key in listed if key.startswith("history/")):
        histories.setdefault(names.ref_of_key(key), []).append(key)
    return {key for history in histories.values() for key in set(history) - {*names.events_in_force(history).values()}}


def _load(store: Store, key: str) -> tuple[_State, Signed | None]:
    try:
        record: Signed = _kind(key).decode(store.get(key), store.describe(key))
    except NotFound:
        return _State.GONE, None
    except Damaged:
        return _State.BROKEN, None
    if not record.signature:
        return _State.UNSIGNED, record
    signer, ours = signer_of(_kind(key), key, record), keys.signing_key()
    if signer is None:
        return _State.BROKEN, record
    if ours and signer == keys.public_half(ours):
        return _State.OURS, record
    return _State.TRUSTED if signer in (keys.trusted_keys() or ()) else _State.FOREIGN, record
