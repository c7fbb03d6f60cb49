"""Cuts a file into chunks. The cuts depend on the file's bytes alone, so one image has one index digest everywhere."""

import re
from collections.abc import Callable, Iterator

from blake3 import blake3
from pyfastcdc import FastCDC

from cache_tiers.digest import Buffer, Digest, digest_of
from cache_tiers.errors import Damaged
from indexer.format.entries import CHUNK_REF, Content
from indexer.sources.base import Body

# Changing any of these changes index digests, and stops new images from sharing chunks with stored ones.
SMALL_FILE = 256 << 10
_AVERAGE, _LEAST, _MOST = 192 << 10, 64 << 10, 1 << 20
_HEAD_SIZE = 16
_PYC = re.compile(rb".[\x0d-\x1f]\r\n[\x00\x01\x03]\0\0\0.{8}[c\xe3]", re.DOTALL)
"""CPython's magic number and flags, a time and size or a hash, then the mark of a code object."""

_BLOCK = 4 << 20

Emit = Callable[[Digest, Buffer], None]


def cut_file(body: Body, size: int, emit: Emit, block_size: int = _BLOCK) -> Content:
    """Read `size` bytes, hand each chunk to `emit` in order, and return what an entry records of them."""
    data = _read(body, min(size, SMALL_FILE))
    head = data[:_HEAD_SIZE] if _PYC.match(data) else b""
    chunk: Buffer = data[len(head) :]
    if size <= SMALL_FILE:
        digest = digest_of(chunk)
        emit(digest, chunk)
        return Content(digest_of(data) if head else digest, size, head, CHUNK_REF.pack(digest, len(chunk)))

    whole = blake3(head)
    refs = bytearray()
    for cut in _cut(chunk, body, size - len(data), block_size, whole.update):
        digest = digest_of(cut)
        emit(digest, cut)
        refs += CHUNK_REF.pack(digest, len(cut))
    return Content(whole.digest(), size, head, bytes(refs))


def _cut(rest: Buffer, body: Body, unread: int, block_size: int, see: Callable[[Buffer], object]) -> Iterator[Buffer]:
    cutter = FastCDC(_AVERAGE, min_size=_LEAST, max_size=_MOST)
    see(rest)
    while unread:
        block = _read(body, min(unread, block_size))
        unread -= len(block)
        see(block)
        # The last piece may end only because the block does, so it is cut again with what follows.
        *chunks, rest = (chunk.data for chunk in cutter.cut_buf(b"".join((rest, block))))
        yield from chunks
    yield rest


def _read(body: Body, size: int) -> bytes:
    data = body.read(size)
    if len(data) != size:
        raise Damaged("a file ends before its stated size: if it was being written, index it again")
    return data
