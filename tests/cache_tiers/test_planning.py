"""The pure parts of the read path: spans, windows, splitting, read-ahead and the order of eviction."""

import itertools
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cache_tiers.digest import digest_of
from cache_tiers.disk.eviction import EvictionOrder, Need
from cache_tiers.errors import Damaged, Unsupported
from cache_tiers.fetch.readahead import MAX_AHEAD, Readahead
from cache_tiers.fetch.requests import split_pieces
from cache_tiers.fetch.spans import GAP, WINDOW, Part, Span, chunks_in_window, gather
from cache_tiers.formats import Format
from cache_tiers.locations import Locations
from cache_tiers.memory import Memory
from cache_tiers.packs import Location, decode_chunk
from indexer.ingest.encoding import encode_batch

MIB = 1 << 20
READ = 128 << 10


def part(pack, offset, length=100):
    return Part(digest_of(f"{pack} {offset}".encode()), Location(pack, offset, length))


def test_near_chunks_share_a_request_and_the_most_urgent_goes_first():
    near, next_to_it, far, elsewhere = part(b"a", 0), part(b"a", 5000), part(b"a", 6000 + GAP), part(b"b", 0)
    spans = gather([far, elsewhere, next_to_it, near, far])
    assert [span.parts for span in spans] == [[far], [elsewhere], [near, next_to_it]]
    assert (spans[2].start, spans[2].size) == (0, 5100)


def test_spans_take_the_sizes_given_and_then_a_window_each():
    parts = [part(b"a", place * MIB, MIB) for place in range(12)]
    assert [span.size for span in gather(parts, [MIB, 2 * MIB])] == [MIB, 2 * MIB, WINDOW, WINDOW, MIB]


def test_a_window_is_aligned_and_stays_in_its_pack():
    places = [Location(b"a", place * MIB, MIB) for place in (5, 3, 4, 7, 8)] + [Location(b"b", 4 * MIB, MIB)]
    locations = Locations.of(places)
    assert [chunks_in_window(locations, chunk_id) for chunk_id in (1, 0, 4)] == [[1], [2, 0, 3], [4]]
    assert [locations.extent(pack) for pack in (b"a", b"b", b"c")] == [9 * MIB, 5 * MIB, 0]


@given(st.lists(st.tuples(st.integers(0, 9), st.integers(1, 40)), min_size=1, max_size=12), st.integers(1, 50))
def test_split_gives_each_chunk_however_the_bytes_arrive(shape, piece):
    pack, parts, end = random.Random(0).randbytes(1000), [], 0
    for gap, length in shape:
        parts.append(part(b"a", end + gap, length))
        end += gap + length
    span = Span(parts)
    data = pack[span.start : span.start + span.size]
    pieces = [data[start : start + piece] for start in range(0, len(data), piece)]
    found = [(digest, bytes(stored)) for each in split_pieces(span, pieces) for digest, stored in each]
    assert found == [(digest, pack[at : at + length]) for digest, (_, at, length, _) in parts]


def test_a_sequential_read_is_fetched_ahead_once_and_within_bounds():
    readahead, wanted = Readahead(500 * MIB, room=1 << 40), []
    for offset in range(0, 500 * MIB, READ):
        if ahead := readahead.advise(offset, READ):
            assert ahead.stop - offset <= MAX_AHEAD + READ
            wanted.append(ahead)
    assert wanted[0].start < MIB and wanted[-1].stop == 500 * MIB
    assert all(one.stop == following.start for one, following in itertools.pairwise(wanted))


def test_interleaved_readers_are_each_followed():
    readahead = Readahead(1000 * MIB, room=1 << 40)
    wanted = [readahead.advise(base + step * READ, READ) for step in range(8) for base in (0, 600 * MIB)]
    assert {ahead.start // (600 * MIB) for ahead in wanted if ahead} == {0, 1}


def test_random_and_repeated_reads_fetch_nothing_ahead():
    readahead, choose = Readahead(2000 * MIB, room=1 << 40), random.Random(1)
    assert not any(readahead.advise(choose.randrange(2000 * MIB), READ) for _ in range(500))
    assert not any(readahead.advise(0, READ) for _ in range(50))


def test_eviction_takes_the_least_recent_and_spares_what_is_needed():
    needs = {"running": Need.RUNNING, "kept": Need.KEPT}
    order = EvictionOrder(lambda key: needs.get(key, Need.LOOSE))
    for key in ("kept", "running", "used again", "old"):
        order.add(key, 10)
    order.touch("used again")

    def evict(up_to):
        while (victim := order.next_victim(up_to)) is not None:
            order.remove(victim)
            yield victim

    assert list(evict(Need.LOOSE)) == ["old", "used again"]
    assert list(evict(Need.RUNNING)) == ["running"]
    assert (order.used, order.kept) == (10, 10)
    order.add("new", 10)
    needs.clear()
    order.reconsider()
    assert list(evict(Need.LOOSE)) == ["kept", "new"]


def test_memory_is_bounded_in_bytes():
    memory = Memory(100_000)
    for number in range(50):
        memory.put(bytes([number]), bytes(10_000))
        memory.get(bytes([0]))
    memory.put(b"too large", bytes(100_000))
    assert memory.used <= 100_000
    assert [bool(memory.get(key)) for key in (bytes([0]), bytes([1]), bytes([49]), b"too large")] == [1, 0, 1, 0]


@pytest.mark.parametrize("data", [b"compresses " * 50, random.Random(0).randbytes(200)], ids=["zstd", "raw"])
def test_no_flipped_bit_in_a_chunk_gives_wrong_bytes(data):
    [(_, stored)] = encode_batch([(digest_of(data), data)])
    assert decode_chunk(stored, digest_of(data), len(data)) == data
    refused = 0
    for place in range(len(stored)):
        damaged = stored[:place] + bytes([stored[place] ^ 4]) + stored[place + 1 :]
        try:
            assert decode_chunk(damaged, digest_of(data), len(data)) == data
        except Damaged:
            refused += 1
    assert refused > len(stored) // 2


def test_a_document_of_another_kind_or_a_later_version_is_refused_by_name():
    document = Format("example", 1, list[int])
    assert document.decode(document.encode([1]), "it") == [1]
    with pytest.raises(Unsupported, match="version 2, not 1: upgrade"):
        document.decode(Format("example", 2, list[int]).encode([1]), "it")
    for wrong in (b"", Format("other", 1, list[int]).encode([1]), document.encode([1])[:-1], document.encode("text")):
        with pytest.raises(Damaged, match="it is damaged"):
            document.decode(wrong, "it")
