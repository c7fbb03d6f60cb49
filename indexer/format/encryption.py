"""AES-256-GCM, as everything in a checkpoint uses it: a random nonce, the ciphertext, and the tag."""

import os

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from cache_tiers.digest import Buffer
from cache_tiers.errors import Damaged

KEY_SIZE = 32
_NONCE_SIZE = 12


def new_key() -> bytes:
    return os.urandom(KEY_SIZE)


class Cipher:
    """`context` says what the data is and where it belongs. It is authenticated, but not stored."""

    def __init__(self, key: bytes) -> None:
        self._aead = AESGCM(key)

    def encrypt(self, data: bytes, context: bytes) -> bytes:
        nonce = os.urandom(_NONCE_SIZE)
        return nonce + self._aead.encrypt(nonce, data, context)

    def decrypt(self, data: Buffer, context: bytes) -> bytes:
        view = memoryview(data)
        try:
            return self._aead.decrypt(view[:_NONCE_SIZE], view[_NONCE_SIZE:], context)
        except (InvalidTag, ValueError):
            raise Damaged("it fails authentication, so it was changed in the store or made without the key") from None
