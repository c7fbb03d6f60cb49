import base64
import random
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from msgspec.structs import replace

from cache_tiers.digest import digest_of
from cache_tiers.errors import Damaged, Denied, Error
from cache_tiers.packs import decode_chunk, pack_key
from cache_tiers.stores.opener import open_store
from indexer.format import checkpoints
from indexer.format.checkpoint_keys import CheckpointKeys, create_key_file, read_keys
from indexer.format.checkpoints import Checkpoint, Launch, Machine
from indexer.format.encrypted_files import DecryptedFiles
from indexer.format.metadata import load_index, load_locations
from indexer.gc import marks
from indexer.ingest.encrypt import files_in_folder, store_encrypted
from tests.support.maintenance import add_image, noise, problems
from tests.support.node import CHECKPOINT_KEY
from tests.support.plain_text import objects_showing
from tests.support.weights import weights

IMAGE = bytes(32)
OLD, NEW = b"o" * 32, b"n" * 32
KEYS = CheckpointKeys([OLD])


def checkpoint(number, created=1.0, namespace="team"):
    launch = Launch("runc", [str(number)], {"TOKEN": "hush"}, "/", "", [], "", {"namespace": namespace})
    draft = Checkpoint(IMAGE, "app", launch, Machine("1", "x86_64", [], [], ""), bytes([number]) * 32, 1, created)
    return replace(draft, id=KEYS.id_of(draft))


def publish(store, *arguments):
    checkpoints.publish_checkpoint(store, KEYS.encrypt(checkpoint(*arguments)), b"")


def decrypted_files(store, saved):
    outer = load_index(store, saved.files)
    files, locations = DecryptedFiles(outer, saved.key), load_locations(store, outer)
    tree = files.index

    def chunk(chunk_id):
        pack, offset, length, _ = locations[chunk_id]
        stored = files.decrypt_chunk(digest := tree.chunks.digest(chunk_id), store.get(pack_key(pack), offset, length))
        return decode_chunk(stored, digest, tree.chunks.sizes[chunk_id])

    file_ids = {path: tree.content_of(tree.inode(number)) for path, number in tree.walk()}
    contents = {path[1:].decode(): tree.content(file_id) for path, file_id in file_ids.items() if file_id is not None}
    return {path: content.head + b"".join(map(chunk, content.chunk_ids)) for path, content in contents.items()}


def test_concurrent_writers_lose_no_checkpoint(tmp_path):
    store = open_store(str(tmp_path))
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda number: publish(store, number), range(8)))
    named = checkpoints.images_named_by(store, checkpoints.catalog_key(IMAGE))
    assert sorted(named) == [bytes([number]) * 32 for number in range(8)]


def test_the_same_launch_replaces_and_removal_leaves_nothing(tmp_path):
    store = open_store(str(tmp_path))
    for created in (1.0, 2.0):
        publish(store, 1, created)
    assert list(map(KEYS.decrypt, checkpoints.checkpoints_of(store, IMAGE))) == [checkpoint(1, 2.0)]
    checkpoints.remove_checkpoint(store, IMAGE, checkpoint(1).id)
    assert not list(store.list(checkpoints.PREFIX))


def test_no_field_of_a_record_can_be_changed():
    record = KEYS.encrypt(checkpoint(1))
    others = {"id": "0" * 12, "image": NEW, "name": "other", "namespace": "other", "architecture": "aarch64"}
    others |= {"volumes": [NEW], "files": NEW, "size": 2, "created": 2.0, "key_name": "0" * 8}
    others["encrypted"] = KEYS.encrypt(checkpoint(2)).encrypted
    assert set(others) == set(record.__struct_fields__)
    dice = random.Random(0)
    flipped = bytearray(record.encrypted)
    flipped[dice.randrange(len(flipped))] ^= 1
    for field, value in [*others.items(), ("encrypted", bytes(flipped)), ("encrypted", b"short")]:
        with pytest.raises((Damaged, Denied)):
            KEYS.decrypt(replace(record, **{field: value}))


def test_an_id_cannot_be_worked_out_without_the_key():
    assert len({keys.id_of(checkpoint(1)) for keys in (KEYS, CheckpointKeys([NEW]))}) == 2


def test_the_first_key_encrypts_and_every_key_decrypts():
    rotated = CheckpointKeys([NEW, OLD])
    assert rotated.decrypt(KEYS.encrypt(checkpoint(1))) == checkpoint(1)
    record = rotated.encrypt(checkpoint(1))
    assert CheckpointKeys([NEW]).decrypt(record) == checkpoint(1)
    with pytest.raises(Denied, match="encrypted with another key"):
        KEYS.decrypt(record)


@pytest.mark.parametrize("encoding", ["ascii", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("layout", ["{}", "{}\n", "# ours\r\n\r\n  {} \r\n"])
def test_a_key_file_may_be_saved_by_any_editor(tmp_path, layout, encoding):
    (path := tmp_path / "key").write_bytes(layout.format(base64.b64encode(OLD).decode()).encode(encoding))
    assert read_keys(path).decrypt(KEYS.encrypt(checkpoint(1))) == checkpoint(1)


@pytest.mark.parametrize(
    ("data", "words"), [(b"", "holds no checkpoint key"), (b"\nhunter22", "line 2 of"), (b"\xff" * 32, "line 1 of")]
)
def test_a_bad_key_file_is_named_and_not_quoted(tmp_path, data, words):
    (path := tmp_path / "key").write_bytes(data)
    with pytest.raises(Error, match=words) as caught:
        read_keys(path)
    assert "hunter22" not in str(caught.value)


def test_of_those_that_make_a_key_at_once_one_wins(tmp_path):
    with ThreadPoolExecutor(8) as pool:
        assert sum(pool.map(create_key_file, [tmp_path / "key"] * 8)) == 1
    assert [(path.name, path.stat().st_mode & 0o777) for path in tmp_path.iterdir()] == [("key", 0o600)]


def test_files_come_back_whole_and_share_chunks_only_with_their_own_images(tmp_path):
    store = open_store(str(tmp_path / "store"))
    model, guess = noise(1, 2 << 20), b"password=hunter2\n"
    files = {"guessed": guess, "secret-name": b"secret-text " * 99, "bf16": weights(60_000), "model": model}
    files |= {"raw": noise(2, 3 << 20), "zeros": bytes(3 << 20), "x.pyc": b"\xa7\r\r\n" + bytes(12) + b"\xe3 code"}
    for name, members in {"own": {"model": model}, "planted": {"guess": guess}, "saved": files}.items():
        (tmp_path / name).mkdir()
        for path, data in members.items():
            (tmp_path / name / path).write_bytes(data)
    own, planted = (add_image(store, f"path:{tmp_path / name}", name) for name in ("own", "planted"))
    with marks.writing(store) as writer:
        stored = store_encrypted(store, writer, files_in_folder(tmp_path / "saved", pytest.fail), [own])
    assert decrypted_files(store, replace(checkpoint(1), files=stored.digest, key=stored.key)) == files
    assert stored.bytes_added < (3 << 20) + 150_000
    assert not problems(store, stored.digest)
    locations = load_locations(store, outer := load_index(store, stored.digest))
    assert set(locations.packs).isdisjoint(load_locations(store, load_index(store, planted)).packs)
    assert digest_of(guess) not in outer.tables.chunk_digests
    for text in b"secret-name", b"secret-text", digest_of(files["secret-name"]), files["raw"][:64]:
        assert not objects_showing(store, text)
    with pytest.raises(Damaged, match="cannot be decrypted"):
        DecryptedFiles(outer, NEW)


def test_the_golden_checkpoint_decrypts(tmp_path):
    store = open_store(str(shutil.copytree(CHECKPOINT_KEY.with_name("store"), tmp_path / "store")))
    [(image, checkpoint_id)] = checkpoints.record_keys(store)
    [record] = checkpoints.checkpoints_of(store, image)
    saved = read_keys(CHECKPOINT_KEY).decrypt(record)
    assert (saved.id, saved.launch.env) == (checkpoint_id, {"A": "1"})
    assert decrypted_files(store, saved) == {"copy": b"hello\n", "pages": b"memory" * 100}
    assert not problems(store)
