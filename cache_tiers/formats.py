"""The envelope of every stored document: a text line `casfs <kind> <version>`, then zstd around MessagePack."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

import msgspec
import zstandard

from cache_tiers.errors import Damaged, Unsupported

T = TypeVar("T")

MAX_BODY = 2 << 30


@dataclass(frozen=True)
class Format(Generic[T]):
    """One kind of document. A field with a default can be added within a version; readers skip unknown fields."""

    kind: str
    version: int
    """The newest version. Every earlier one is read as well."""
    type: type[T]
    max_body: int = MAX_BODY
    version_for: Callable[[T], int] | None = None
    """Gives the oldest version that can express a value, so that older releases read as much as they can."""

    def encode(self, value: T) -> bytes:
        return self.seal(msgspec.msgpack.encode(value), self.version_for(value) if self.version_for else None)

    def decode(self, data: bytes, what: str) -> T:
        """`what` names the document in errors."""
        return self.parse(self.unseal(data, what), what)

    def seal(self, body: bytes, version: int | None = None) -> bytes:
        # The wide window lets tables that repeat each other's digests pay for them once.
        settings = zstandard.ZstdCompressionParameters.from_level(
            3, source_size=len(body), write_checksum=True, window_log=25, hash_log=20 if len(body) > 1 << 20 else 14
        )
        header = f"casfs {self.kind} {version or self.version}\n".encode()
        return header + zstandard.ZstdCompressor(compression_params=settings).compress(body)

    def unseal(self, data: bytes, what: str) -> bytes:
        header = re.match(rb"casfs ([a-z-]+) (\d{1,9})\n", data)
        if not header or header[1].decode() != self.kind:
            raise Damaged(f"{what} is damaged: it is not a casfs {self.kind}")
        if not 1 <= int(header[2]) <= self.version:
            raise Unsupported(f"{what} has format version {int(header[2])}, not {self.version}: upgrade casfs")
        frame = memoryview(data)[header.end() :]
        try:
            if not 0 <= zstandard.frame_content_size(frame) <= self.max_body:
                limit = f"{self.max_body >> 30} GiB" if self.max_body >> 30 else f"{self.max_body >> 20} MiB"
                raise Damaged(f"{what} is damaged: its size is not stated, or is over {limit}")
            return zstandard.ZstdDecompressor().decompress(frame)
        except zstandard.ZstdError as error:
            raise Damaged(f"{what} is damaged: {error}") from error

    def parse(self, body: bytes, what: str) -> T:
        try:
            return msgspec.msgpack.decode(body, type=self.type)
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise Damaged(f"{what} is damaged: {error}") from error
