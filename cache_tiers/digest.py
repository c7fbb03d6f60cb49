"""BLAKE3 digests: 32 bytes in memory, hex in keys and file names, `blake3:<hex>` for people."""

import re

from blake3 import blake3

from cache_tiers.errors import Error

Digest = bytes
Buffer = bytes | bytearray | memoryview
DIGEST_SIZE = 32


def digest_of(data: Buffer) -> Digest:
    return blake3(data).digest()


def format_digest(digest: Digest) -> str:
    return f"blake3:{digest.hex()}"


def parse_digest(text: str) -> Digest:
    if match := re.fullmatch(r"(?:blake3:)?([0-9a-fA-F]{64})", text):
        return bytes.fromhex(match[1])
    raise Error(f"{text!r} is not an index digest: expected blake3: and 64 hex digits, as `casfs images` prints")
