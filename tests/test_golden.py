"""A store of format version 1 must open in every release, and its source must keep its digest."""

import shutil
import stat
import struct
import tarfile
from pathlib import Path

import msgspec
import pytest
import zstandard
from blake3 import blake3

from cache_tiers.locations import LOCATIONS
from cache_tiers.stores.directory import DirectoryStore
from indexer.build.image import build_prefix
from indexer.format import chains, checkpoints, hooks, layers, names, profiles
from indexer.format.index import INDEX
from indexer.format.metadata import EROFS, load_index
from indexer.gc import marks
from indexer.gc.collect import collect
from indexer.ingest.pipeline import index_source
from indexer.sources.opener import SourceOptions, open_source
from tests.support.maintenance import age, keys, problems

GOLDEN = Path(__file__).with_name("golden") / "v1"
DIGEST = bytes.fromhex("7dd22f7ff02a22862b483b9de00a0d1553fb4b8ead51f68be893409c6278dc52")
NAME = names.parse_image("host:5000/golden:1")
FORMATS = [
    *(INDEX, LOCATIONS, names.HEAD, names.EVENT, layers.LAYER, layers.WITNESS, chains.CHAIN, hooks.HOOK),
    *(profiles.PROFILE, profiles.LINEAGE, checkpoints.CHECKPOINT, checkpoints.PLAIN_CATALOG),
    *(marks.MARKS, marks.WRITER, marks.COLLECTOR),
]


@pytest.fixture
def store(tmp_path):
    return DirectoryStore(shutil.copytree(GOLDEN / "store", tmp_path / "store"))


def test_every_kind_of_document_is_there_and_opens(store):
    readers = {each.kind: each.decode for each in FORMATS} | {EROFS.kind: EROFS.unseal}
    found = set()
    for key in keys(store) - keys(store, "packs/"):
        data = store.get(key)
        found.add(kind := data.split()[1].decode())
        readers[kind](data, key)
    assert found == set(readers)


def test_the_image_is_whole_with_its_prefixes_profile_and_checkpoint(store):
    assert names.resolve(store, NAME, "linux/amd64") == DIGEST
    assert not problems(store)
    assert profiles.load_profile(store, DIGEST).commands == [["/bin/tool"]]
    assert profiles.lineage_key(NAME.name, "linux/amd64") in keys(store)
    [checkpoint] = checkpoints.checkpoints_of(store, DIGEST)
    assert checkpoints.record_key(DIGEST, checkpoint.id) in keys(store)
    lower = chains.lookup(store, load_index(store, DIGEST).tables.diff_ids[0])
    prefix = build_prefix(store, lower)
    assert b"deleted" in INDEX.decode(prefix.index_data, "the prefix").text


def test_files_read_as_the_format_page_says_equal_the_source(store):
    def document(key):
        return msgspec.msgpack.decode(zstandard.decompress(store.get(key).partition(b"\n")[2]))

    digest = document("names/host~~5000~golden/1")["platforms"]["linux/amd64"]
    index, where = load_index(store, digest), document(f"images/{digest.hex()}/locations")

    def chunk(chunk_id):
        pack, offset, length = (
            struct.unpack_from("<I", where[key], 4 * chunk_id)[0] for key in ("pack", "offset", "length")
        )
        name = where["packs"][pack].hex()
        stored = store.get(f"packs/{name[:2]}/{name}", offset, length)
        return stored if length == index.chunks.sizes[chunk_id] else zstandard.decompress(stored)

    in_source = set()
    for blob in (GOLDEN / "source/blobs/sha256").iterdir():
        if tarfile.is_tarfile(blob):
            with tarfile.open(blob) as tar:
                in_source |= {(e.name, tar.extractfile(e).read()) for e in tar if e.isfile() or e.islnk()}
    contents = {
        path: index.content(inode.first)
        for path, number in index.walk()
        if stat.S_ISREG((inode := index.inode(number)).mode) and inode.size
    }
    assert len(contents) == 6
    assert len(contents[b"/lib/large"].chunk_ids) > 1
    assert len(contents[b"/lib/module.pyc"].head) == 16
    for path, content in contents.items():
        data = content.head + b"".join(map(chunk, content.chunk_ids))
        assert blake3(data).digest() == content.digest
        assert (path[1:].decode(errors="surrogateescape"), data) in in_source


def test_gc_finishes_the_pass_that_marked_it(store):
    age(store, 1)
    marked = set(marks.load_marks(store).keys)
    assert collect(store, grace=0).deleted.objects == len(marked) > 0
    assert marked.isdisjoint(keys(store))
    assert not problems(store)


@pytest.mark.parametrize("into", ["empty", "store"])
def test_the_source_gives_the_same_digest(store, tmp_path, into):
    with open_source(f"oci:{GOLDEN / 'source'}", SourceOptions(all_platforms=True)) as source:
        digests, summary = index_source(DirectoryStore(tmp_path / into), source, NAME, warn=print)
    assert digests == {"linux/amd64": DIGEST}
    assert (summary.bytes_new == 0) == (into == "store")


@pytest.mark.parametrize("mode", ["kernel", "fuse"])
def test_it_mounts(store, make_node, mode):
    root = make_node(store.url).mount(NAME._replace(digest=DIGEST), "--mode", mode)
    assert (root / "etc/motd").read_text() == "hello\n"
    assert (root / "lib/large").read_bytes().count(b"\n") == 5000
    assert list((root / "old").iterdir()) == []
