"""Real nodes that read one image through one Valkey."""

import random

import pytest
import redis

from tests.support.layers import file, layer, oci_image
from tests.support.node import casfs
from tools import servers

FILES = {f"file{number}": random.Random(number).randbytes(900_000) for number in range(10)}
SIZE = sum(map(len, FILES.values()))
PASSWORD = "s3cret-word"


@pytest.fixture(scope="module")
def store(make_directory):
    store, source = make_directory(), oci_image(make_directory(), layer(*map(file, FILES, FILES.values())))
    casfs("index", "--store", store, source, "app")
    return store


@pytest.fixture
def admin(make_directory):
    with (
        servers.valkey(make_directory(), "--requirepass", PASSWORD) as server,
        redis.Redis("127.0.0.1", server.port, password=PASSWORD) as client,
    ):
        yield client


@pytest.fixture
def read_on_new_node(make_node, store, admin):
    url = f"redis://:{PASSWORD}@127.0.0.1:{admin.config_get('port')['port']}?timeout=5"

    def read():
        node = make_node(store, {"CASFS_SHARED_CACHE": url})
        root = node.mount("app")
        assert [name for name, data in FILES.items() if (root / name).read_bytes() != data] == []
        stats = node.stats()
        assert PASSWORD not in node.log + str(stats)
        return stats["tiers"], node.log

    return read


def test_a_second_node_reads_from_the_cache_and_a_third_outlives_it(read_on_new_node, admin):
    first, _ = read_on_new_node()
    assert first["store"]["bytes"] >= SIZE and first["shared"]["misses"]
    second, _ = read_on_new_node()
    assert second["shared"]["bytes"] >= SIZE and second["shared"]["hit_rate"] == 1
    assert second["store"]["bytes"] < SIZE / 100
    assert len(admin.keys("*/index:*")) == len(admin.keys("*/erofs:*")) == 1
    admin.shutdown(nosave=True)
    third, log = read_on_new_node()
    assert third["store"]["bytes"] >= SIZE
    assert log.count("passing over the shared cache") == 1


def test_poisoned_blocks_never_reach_a_reader_and_are_dropped(read_on_new_node, admin):
    read_on_new_node()
    poison = {key: bytes(admin.strlen(key)) for key in admin.scan_iter()}
    admin.mset(poison)
    read_on_new_node()
    assert len(poison) > 30
    assert [key for key, value in poison.items() if admin.get(key) == value] == []


def test_a_bad_url_is_refused_without_its_password(node):
    refusal = node.refused("daemon", "--shared-cache", f"http://:{PASSWORD}@127.0.0.1")
    assert "shared cache's URL" in refusal and PASSWORD not in refusal
