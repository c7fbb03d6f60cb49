"""Sparse files in tar: the old GNU header, and PAX versions 0.0, 0.1 and 1.0. Bad maps raise `ValueError`."""

from collections.abc import Callable, Iterator

from indexer.sources.base import Body
from indexer.sources.blocks import BLOCK_SIZE
from indexer.sources.tar_header import BLOCK, Records, decimal, number

ReadBlock = Callable[[], bytes]
SparseMap = list[int]
"""An offset, then a length, for each stretch of the file that is stored."""


def gnu_map(header: bytes, read_block: ReadBlock) -> tuple[int, SparseMap]:
    """Return the file's size and its map, which goes on in extra blocks for as long as a flag says so."""
    numbers: SparseMap = []
    table, more = header[386:482], header[482]
    while True:
        for start in range(0, len(table), 24):
            if not table[start]:
                break
            numbers += number(table[start : start + 12]), number(table[start + 12 : start + 24])
        if not more:
            return number(header[483:495]), numbers
        block = read_block()
        table, more = block[:504], block[504]


def pax_map(records: Records, read_block: ReadBlock) -> tuple[int, SparseMap]:
    """Return the file's size and its map. Version 1.0 keeps the map in the first blocks of the file's data."""
    pax = dict(records)
    size = decimal(pax.get(b"GNU.sparse.realsize") or pax.get(b"GNU.sparse.size", b""))
    major = pax.get(b"GNU.sparse.major", b"0")
    if major == b"1":
        lines = _lines(read_block)
        return size, [decimal(next(lines)) for _ in range(2 * decimal(next(lines)))]
    if major != b"0":
        raise ValueError("a sparse file has an unknown version")
    if listed := pax.get(b"GNU.sparse.map"):
        return size, list(map(decimal, listed.split(b",")))
    return size, [decimal(value) for key, value in records if key in (b"GNU.sparse.offset", b"GNU.sparse.numbytes")]


def _lines(read_block: ReadBlock) -> Iterator[bytes]:
    rest = b""
    while len(rest) < BLOCK:
        *lines, rest = (rest + read_block()).split(b"\n")
        yield from lines
    raise ValueError("a sparse map is malformed")


def expand(size: int, numbers: SparseMap, stored_size: int, stored: Body) -> Iterator[bytes]:
    """Check the map now, and return the file's bytes, holes included, as blocks."""
    stretches = list(zip(numbers[::2], numbers[1::2], strict=False))
    end = 0
    for offset, length in stretches:
        if offset < end or length < 0:
            raise ValueError("a sparse map is out of order")
        end = offset + length
    if len(numbers) % 2 or not end <= size or sum(numbers[1::2]) != stored_size:
        raise ValueError("a sparse map does not fit its file")
    return _blocks([*stretches, (size, 0)], stored)


def _blocks(stretches: list[tuple[int, int]], stored: Body) -> Iterator[bytes]:
    position = 0
    for offset, length in stretches:
        yield from map(bytes, _steps(offset - position))
        yield from map(stored.read, _steps(length))
        position = offset + length


def _steps(total: int) -> Iterator[int]:
    return (min(BLOCK_SIZE, total - done) for done in range(0, total, BLOCK_SIZE))
