import importlib.util
import io
import marshal
import struct

import pytest
from pyfastcdc import FastCDC

from cache_tiers.digest import digest_of
from cache_tiers.errors import Damaged
from cache_tiers.packs import MAX_CHUNK
from indexer.ingest.chunking import SMALL_FILE, cut_file
from tests.support.indexing import MIB, noise


def cut(data, **options):
    chunks = []
    content = cut_file(
        io.BytesIO(data), len(data), lambda digest, chunk: chunks.append((digest, bytes(chunk))), **options
    )
    assert content.head + b"".join(chunk for _, chunk in chunks) == data
    assert (content.digest, content.size) == (digest_of(data), len(data))
    assert list(content.chunks()) == [(digest_of(chunk), len(chunk)) for _, chunk in chunks]
    assert all(digest == digest_of(chunk) and 0 < len(chunk) <= MAX_CHUNK for digest, chunk in chunks)
    return content


def sizes(content):
    return [size for _, size in content.chunks()]


def pyc(code, mtime):
    return importlib.util.MAGIC_NUMBER + struct.pack("<III", 0, mtime, 1) + marshal.dumps(compile(code, "a.py", "exec"))


@pytest.mark.parametrize("size", [1, 16, 17, SMALL_FILE])
def test_a_small_file_is_one_chunk(size):
    assert sizes(cut(noise(size))) == [size]


@pytest.mark.parametrize("size", [SMALL_FILE + 1, MAX_CHUNK, MAX_CHUNK + 1, 5 * MIB + 1])
@pytest.mark.parametrize("block_size", [65_537, 300_001, MIB, 64 * MIB])
def test_cuts_do_not_depend_on_how_the_file_is_read(size, block_size):
    data = (noise(MIB) + bytes(2 * MIB + 7) + noise(3 * MIB, 1))[:size]
    at_once = FastCDC(192 << 10, min_size=64 << 10, max_size=MIB).cut_buf(data)
    assert sizes(cut(data, block_size=block_size)) == [chunk.length for chunk in at_once]


def test_cuts_stay_where_stored_images_have_them():
    assert sizes(cut(noise(2 * MIB))) == [223755, 243344, 203224, 539273, 67272, 235590, 152483, 432211]


def test_an_insertion_changes_only_the_chunks_around_it():
    data = noise(8 * MIB)
    before, after = (set(cut(each).chunks()) for each in (data, data[: 3 * MIB] + b"new" + data[3 * MIB :]))
    assert len(before) > 20
    assert 1 <= len(after - before) <= 2


@pytest.mark.parametrize("code", ["x = 1", f"x = {noise(MIB).hex()!r}"], ids=["small", "large"])
def test_a_pyc_installed_again_keeps_its_chunks(code):
    first, second = cut(pyc(code, 1)), cut(pyc(code, 2))
    assert len(first.head) == 16
    assert first.refs == second.refs
    assert first.digest != second.digest


@pytest.mark.parametrize("data", [pyc("", 1)[:16], b"ok\r\n" + b"c" * 100, b"\xa7\r\r\n\x02\0\0\0" + b"c" * 100])
def test_other_files_have_no_head(data):
    assert cut(data).head == b""


@pytest.mark.parametrize("size", [100, MIB])
def test_a_body_that_ends_early_is_refused(size):
    with pytest.raises(Damaged, match="ends before"):
        cut_file(io.BytesIO(bytes(size - 1)), size, lambda digest, chunk: None)
