from cache_tiers.stores.directory import DirectoryStore
from indexer.format.large_files import LARGE, content_at, shard_sets
from tests.support.indexing import index_into, load_image
from tests.support.layers import file, hardlink, layer, oci_image, symlink


def test_shards_are_found_at_any_depth_and_through_both_kinds_of_link(tmp_path):
    entries = [
        file("blobs/a", b"a" * LARGE),
        file("blobs/b", b"b"),
        file("opt/models/plain/model-1-of-2.bin", b"c" * LARGE),
        file("opt/models/plain/model-2-of-2.bin", b"d"),
        symlink("hub/snapshots/main/part.00.pth", "../../../blobs/a"),
        symlink("hub/snapshots/main/part.01.pth", "../../../blobs/b"),
        hardlink("part-01.bin", "blobs/b"),
        hardlink("part-02.bin", "blobs/a"),
        file("pictures/cat-01.png", b"e"),
        file("pictures/cat-02.png", b"f"),
    ]
    index_into(store := DirectoryStore(tmp_path / "store"), oci_image(tmp_path / "img", layer(*entries)))
    index, _ = load_image(store)
    a, b, c, d = (content_at(index, entry[0].name.encode()) for entry in entries[:4])
    assert sorted(shard_sets(index)) == sorted([[c, d], [a, b], [b, a]])
