"""What the commands do on each kind of bucket."""

import pytest

from cache_tiers.errors import Unavailable
from cache_tiers.stores.opener import open_store
from indexer.format.names import parse_image, remove_name
from indexer.gc.collect import collect
from tests.support.indexing import files_of
from tests.support.layers import file, layer, oci_image
from tests.support.maintenance import add_image, keys, noise, problems


@pytest.mark.conda
def test_an_image_is_copied_through_every_cloud(node, s3_store, azurite, gcs_emulator, new_cloud_store, tmp_path):
    azure, google = new_cloud_store(azurite), new_cloud_store(gcs_emulator)
    add_image(open_store(azure), oci_image(tmp_path / "img", layer(file("a", noise(1)))), "app:1")
    node.env |= azurite.env | gcs_emulator.env
    for source, target in [(azure, google), (google, s3_store)]:
        node("copy", "--store", source, "app:1", target)
    assert files_of(open_store(s3_store), "app:1") == {"a": noise(1)}
    for store in map(open_store, (azure, google)):
        assert not problems(store)
        remove_name(store, parse_image("app:1"))
        for _ in range(2):
            collect(store, grace=0)
        assert not list(store.list("packs/"))


@pytest.mark.conda
def test_gc_says_that_a_versioned_bucket_frees_nothing(minio, s3_store):
    client, warnings = minio.client(), []
    collect(open_store(s3_store), warn=warnings.append)
    assert not warnings
    client.create_bucket(Bucket="versioned")
    client.put_bucket_versioning(Bucket="versioned", VersioningConfiguration={"Status": "Enabled"})
    for dry_run in (True, False):
        collect(open_store("s3://versioned"), dry_run=dry_run, warn=warnings.append)
        assert "keeps old versions, so gc frees no space" in warnings.pop()
    store = open_store("s3://versioned", retry=False)
    store.put("a", b"1")
    store.delete("a")
    store._client.api.meta.events.register(
        "before-call.s3.GetBucketVersioning", lambda **_: pytest.fail("needs a right")
    )
    assert store.keeps_deleted_objects()


def test_gc_deletes_nothing_on_the_word_of_a_truncated_listing(s3_store, tmp_path):
    store = open_store(s3_store, retry=False)
    add_image(store, oci_image(tmp_path / "img", layer(file("a", "1"))), "app:1")

    def truncate(parsed, **_):
        if parsed["Prefix"].endswith(("/names/", "/history/")):
            parsed.update(Contents=[], KeyCount=0, IsTruncated=True)

    before = keys(open_store(s3_store))
    store._client.api.meta.events.register("after-call.s3.ListObjectsV2", truncate)
    for _ in range(2):
        with pytest.raises(Unavailable, match=r"the listing of names/ .* is incomplete"):
            collect(store, grace=0)
    assert keys(open_store(s3_store)) == before
