import mmap
import random
from types import SimpleNamespace

from hypothesis import given
from hypothesis import strategies as st

from cache_tiers.digest import digest_of
from cache_tiers.locations import ChunkTable, FileContent, pack_u32
from casfs.prefetch.pages import Pager, runs

PAGE = mmap.PAGESIZE


def test_runs_are_in_order_of_first_use():
    assert runs([7, 1, 6, 3, 2, 9]) == [[6, 7], [1, 2, 3], [9]]


@given(st.sampled_from([0, 16]), st.lists(st.tuples(st.integers(1, 3 * PAGE), st.booleans()), min_size=1, max_size=8))
def test_exactly_the_pages_that_the_chunks_cover_are_pushed_with_the_right_bytes(head, shape):
    data = random.Random(0).randbytes(head + sum(size for size, _ in shape))
    ends = [head + sum(size for size, _ in shape[: place + 1]) for place in range(len(shape))]
    content = FileContent(digest_of(data), len(data), data[:head], range(len(shape)), ends)
    chunks = {bytes([place]) * 32: data[content.start(place) : end] for place, end in enumerate(ends)}
    table = ChunkTable(b"".join(chunks), pack_u32(map(len, chunks.values())))
    image = SimpleNamespace(
        index=SimpleNamespace(chunks=table), tiers=SimpleNamespace(local=SimpleNamespace(get=lambda d, _: chunks[d]))
    )
    wanted = [place for place, (_, chosen) in enumerate(shape) if chosen]
    pushed = {}

    def push(offset, piece):
        pushed.update({offset + start: bytes(piece[start : start + PAGE]) for start in range(0, len(piece), PAGE)})

    Pager(image, content, push).push(wanted)
    pages = [at for at in range(0, len(data), PAGE) if set(content.span(at, PAGE)) <= set(wanted)]
    assert pushed == {at: data[at : at + PAGE] for at in pages}
