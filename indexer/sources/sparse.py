"""Sparse files in tar: the old GNU header, and PAX versions 0.0, 0.1 and 1.0. Bad maps raise `ValueError`."""

from collections.abc import Callable, Iterator

from indexer.sources.base import Body
from indexer.sources.blocks import BLOCK_SIZE
from indexer.sources.tar_header import BLOCK, Records, decimal, number

ReadBlock = Callable[[], bytes]
SparseMap = list[int]
"""An offset, then a length, for each stretch of the file that is stored."""

_MAP = b"GNU.sparse.map"
_PAIR = (b"GNU.sparse.offset", b"GNU.sparse.numbytes")
_VERSIONS = ((b"0", b"0"), (b"0", b"1"), (b"1", b"0"))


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


def pax_fields(records: Records) -> dict[bytes, bytes]:
    """Return the last value of each key. Version 0.0 repeats two keys, which become the one map of version 0.1."""
    pax = dict(records)
    if _PAIR[0] in pax or _PAIR[1] in pax:
        listed = [record for record in records if record[0] in _PAIR]
        if any(key != _PAIR[place % 2] or b"," in value for place, (key, value) in enumerate(listed)):
            raise ValueError("a sparse map is malformed")
        pax[_MAP] = b",".join(value for _, value in listed)
    return pax


def is_pax_sparse(pax: dict[bytes, bytes]) -> bool:
    """Go takes a file of an unknown version for an ordinary one."""
    version = pax.get(b"GNU.sparse.major", b""), pax.get(b"GNU.sparse.minor", b"")
    return version in _VERSIONS if any(version) else bool(pax.get(_MAP))


def pax_map(pax: dict[bytes, bytes], stored_size: int, read_block: ReadBlock) -> tuple[int, SparseMap]:
    """Return the file's size and its map. Version 1.0 keeps the map in the first blocks of the file's data."""
    stated = pax.get(b"GNU.sparse.size") or pax.get(b"GNU.sparse.realsize")
    size = decimal(stated) if stated else stored_size
    if pax.get(b"GNU.sparse.major") == b"1":
        lines = _lines(read_block)
        count = decimal(next(lines))
        numbers = [decimal(next(lines)) for _ in range(2 * count)]
    else:
        count = decimal(pax.get(b"GNU.sparse.numblocks", b""))
        numbers = list(map(decimal, pax[_MAP].split(b","))) if pax.get(_MAP) else []
    if len(numbers) != 2 * count:
        raise ValueError("a sparse map has another length than it states")
    return size, numbers


def _lines(read_block: ReadBlock) -> Iterator[bytes]:
    rest = b""
    while len(rest) < BLOCK:
        *lines, rest = (rest + read_block()).split(b"\n")
        yield from lines
    raise ValueError("a sparse map is malformed")


def expand(size: int, numbers: SparseMap, stored_size: int, stored: Body) -> Iterator[bytes]:
    """Check the map now, and return the file's bytes, holes included, as blocks."""
    stretches = list(zip(numbers[::2], numbers[1::2], strict=True))
    end = 0
    for offset, length in stretches:
        if offset < end or length < 0:
            raise ValueError("a sparse map is out of order")
        end = offset + length
    if end > size or sum(numbers[1::2]) != stored_size:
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
