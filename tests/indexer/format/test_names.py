import itertools

import pytest

from cache_tiers.errors import Damaged, Error, NotFound, Unsupported
from cache_tiers.stores.directory import DirectoryStore
from cache_tiers.stores.opener import open_store
from indexer.format import names
from indexer.format.names import ImageRef, list_names, load_name, parse_image, publish_name, remove_name, resolve
from indexer.format.platforms import ANY, this_platform
from tests.support.maintenance import Interrupted
from tools.faults import faulty_proxy

A, B, C = (bytes([number]) * 32 for number in range(3))
APP = ImageRef("app")


@pytest.fixture
def store(tmp_path):
    return DirectoryStore(tmp_path)


@pytest.mark.parametrize(
    ("text", "ref"),
    [
        ("app", APP),
        (" app:5000\r\n", ImageRef("app", "5000")),
        ("host:5000/a/b", ImageRef("host:5000/a/b")),
        ("host:5000/a/b:v1.2-x", ImageRef("host:5000/a/b", "v1.2-x")),
        (f"app@blake3:{B.hex()}", ImageRef("app", "latest", B)),
        (f"app:1@{B.hex()}", ImageRef("app", "1", B)),
    ],
)
def test_parsing(text, ref):
    assert parse_image(text) == ref == parse_image(str(ref))


@pytest.mark.parametrize(
    "text", ["", "..", "a/../b", "/a", "a//b", "a:", "a:b:c", "a:..", "a b", "a~b", "\x1b[0m", "a@", "a" * 251]
)
def test_a_bad_name_is_refused(text):
    with pytest.raises(Error) as caught:
        parse_image(text)
    assert str(caught.value).isprintable()


def test_names_that_contain_each_other_and_the_longest_name(store):
    refs = sorted(map(parse_image, ["a:b", "a/b", "a/b/latest", "a:1/b", "a/1/b", f"h:1/{'x' * 246}:{'t' * 128}"]))
    for number, ref in enumerate(refs):
        publish_name(store, ref, {ANY: bytes([number]) * 32})
    assert list_names(store) == refs
    assert [resolve(store, ref)[0] for ref in refs] == list(range(len(refs)))


def test_resolving_is_one_request_and_a_digest_needs_none(minio, s3_store, monkeypatch):
    with faulty_proxy(minio.port) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.url)
        store = open_store(s3_store)
        publish_name(store, APP, {this_platform(): A, "linux/s390x": B})
        proxy.requests.clear()
        assert (resolve(store, APP), resolve(store, APP._replace(digest=C))) == (A, C)
        assert proxy.count() == 1


def test_platforms_add_up_until_a_folder_or_a_removal_replaces_them(store):
    publish_name(store, APP, {"linux/amd64": A})
    publish_name(store, APP, {"linux/arm64/v8": B})
    publish_name(store, APP, {"linux/amd64": C})
    assert load_name(store, APP).platforms == {"linux/amd64": C, "linux/arm64": B}
    with pytest.raises(NotFound, match="indexed for linux/amd64, linux/arm64, not for linux/s390x"):
        resolve(store, APP, "linux/s390x")
    publish_name(store, APP, {ANY: A})
    assert load_name(store, APP).platforms == {ANY: A}
    publish_name(store, APP, {"linux/arm64": B})
    assert remove_name(store, APP) == {"linux/arm64": B}
    for call in (resolve, remove_name):
        with pytest.raises(NotFound, match="no image app:latest in the store"):
            call(store, APP)
    publish_name(store, APP, {"linux/amd64": A})
    assert load_name(store, APP).platforms == {"linux/amd64": A}


def test_two_writers_of_one_tag_lose_no_platform_however_they_interleave(tmp_path):
    for step in itertools.count():
        other = DirectoryStore(tmp_path / str(step))
        store = Interrupted(other.url, step, lambda other=other: publish_name(other, APP, {"linux/arm64": B}))
        publish_name(store, APP, {"linux/amd64": A})
        if not store.happened:
            break
        assert load_name(other, APP).platforms == {"linux/amd64": A, "linux/arm64": B}
    assert step > 5


def test_a_damaged_head_can_be_replaced_or_removed_but_a_newer_one_cannot(store):
    store.put(names.name_key(APP), b"junk")
    with pytest.raises(Damaged):
        resolve(store, APP)
    publish_name(store, APP, {ANY: A})
    assert resolve(store, APP) == A
    store.put(names.name_key(APP), b"junk")
    remove_name(store, APP)
    assert list_names(store) == []
    store.put(names.name_key(APP), b"casfs name 2\n")
    with pytest.raises(Unsupported, match="upgrade"):
        publish_name(store, APP, {ANY: A})
