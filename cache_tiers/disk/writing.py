"""Writes a new file from many small pieces."""

import os
from collections.abc import Iterable, Iterator

from cache_tiers.digest import Buffer

_MAX_VECTOR = 1024


def _batches(pieces: Iterable[Buffer]) -> Iterator[list[Buffer]]:
    """Group the pieces without joining them, since a copy into fresh memory costs as much as the write."""
    batch, size = [], 0
    for piece in pieces:
        batch.append(piece)
        size += len(piece)
        if size >= 2 << 20 or len(batch) == _MAX_VECTOR:
            yield batch
            batch, size = [], 0
    yield batch


def write_new(path: str, pieces: Iterable[Buffer], mode: int) -> None:
    """A write that fails, or whose `pieces` raise, leaves no file."""
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
    try:
        for batch in _batches(pieces):
            # Only a full disk makes a write short, and the second attempt then says so.
            if (written := os.writev(descriptor, batch)) < sum(map(len, batch)):
                rest = memoryview(b"".join(batch))[written:]
                while rest:
                    rest = rest[os.write(descriptor, rest) :]
    except BaseException:
        os.unlink(path)
        raise
    finally:
        os.close(descriptor)
