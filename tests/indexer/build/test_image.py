"""The tables of a built index."""

from cache_tiers.digest import digest_of
from cache_tiers.packs import Location
from indexer.format.entries import CHUNK_REF, Content, Kind
from indexer.format.metadata import decode_locations
from tests.support.trees import Built, entry


def cut(head, *chunks):
    data = head + b"".join(chunks)
    refs = b"".join(CHUNK_REF.pack(digest_of(chunk), len(chunk)) for chunk in chunks)
    return Content(digest_of(data), len(data), head, refs)


LOWER = [
    entry("z", content=cut(b"", b"last", b"common")),
    entry("a.pyc", content=cut(b"h" * 16, b"common", b"own", b"common")),
    entry("a/first", content=cut(b"", b"first")),
    entry("copy", content=cut(b"", b"first")),
    entry("gone", content=cut(b"", b"gone")),
    entry("link", Kind.HARDLINK, target="z"),
]
UPPER = [entry("gone", Kind.WHITEOUT), entry("symlink", Kind.SYMLINK, target="z", xattrs={"security.a": b"1"})]


def test_chunks_are_listed_once_in_path_order_with_their_locations():
    live = [digest_of(chunk) for chunk in (b"first", b"common", b"own", b"last")]
    places = {
        chunk: Location(bytes([chunk_id % 2]) * 32, 100 - chunk_id, chunk_id) for chunk_id, chunk in enumerate(live)
    }
    built = Built(LOWER, UPPER, locate=places.__getitem__)
    chunks = built.index.chunks
    assert [chunks.digest(chunk_id) for chunk_id in range(len(chunks))] == live
    assert list(chunks.sizes) == [5, 6, 3, 4]
    locations = decode_locations(built.documents.locations_data, built.index)
    assert [locations[chunk_id] for chunk_id in range(4)] == list(places.values())


def test_equal_files_share_a_content_and_hard_links_count_once():
    index = Built(LOWER, UPPER).index
    assert index.content_count == 3
    assert index.tables.size == 10 + 31 + 5 + 5
    file_id = index.content_of(index.inode(index.find(b"a.pyc")))
    pyc = index.content(file_id)
    assert (pyc.head, list(pyc.chunk_ids), list(pyc.ends)) == (b"h" * 16, [1, 2, 1], [22, 25, 31])
    assert index.find_content(pyc.digest) == file_id


def test_the_digest_depends_on_the_tree_alone():
    digest = Built(LOWER, UPPER).documents.digest
    assert Built(LOWER[4::-1], LOWER[5:], UPPER, locate=lambda _: Location(b"p" * 32, 9, 9)).documents.digest == digest
    assert Built(LOWER).documents.digest != digest
    # A change here gives every image a new digest, and so needs a new format version.
    assert digest.hex() == "1ab6d199f22873e4dc051d9eaa884917b3591fc67f6bdc9ac8cb5d581791af0f"
