import json
import os
import subprocess
import sys
from datetime import UTC, datetime, timedelta

import pytest

from cache_tiers.errors import Denied, Error
from cache_tiers.stores.base import NoStore
from cache_tiers.stores.opener import open_store, preload
from tools.servers import ACCESS_KEY, SECRET_KEY

# moto, which stands in for MinIO on a machine without conda, takes any credentials.
checks_signatures = pytest.mark.conda


@pytest.fixture
def aws_file(s3_store, tmp_path, monkeypatch):
    """An empty AWS config file that is the only source of credentials. The store holds the object `a`."""
    open_store(s3_store).put("a", b"1")
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    return tmp_path / "config"


def test_a_missing_bucket_is_named(s3_store):
    store = open_store("s3://no-such-bucket/x")
    for call in (store.get, lambda key: store.put(key, b""), lambda key: list(store.list(""))):
        with pytest.raises(NoStore, match="the bucket no-such-bucket does not exist"):
            call("a")


@checks_signatures
def test_a_wrong_secret_is_denied_and_not_shown(s3_store, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "hunter2")
    with pytest.raises(Denied, match="403 SignatureDoesNotMatch") as caught:
        open_store(s3_store).get("a")
    assert "hunter2" not in str(caught.value)


@checks_signatures
def test_credentials_that_are_missing_or_replaced_are_read_again(s3_store, aws_file):
    store = open_store(s3_store)
    with pytest.raises(Denied, match="no credentials"):
        store.get("a")
    aws_file.write_text("[default]\naws_access_key_id = retired\naws_secret_access_key = retired\n")
    with pytest.raises(Denied, match="unknown or expired"):
        store.get("a")
    aws_file.write_text(f"[default]\naws_access_key_id = {ACCESS_KEY}\naws_secret_access_key = {SECRET_KEY}\n")
    assert store.get("a") == b"1"


@checks_signatures
def test_temporary_credentials_are_renewed_as_they_expire(s3_store, aws_file, tmp_path):
    def issue(secret, minutes):
        expiry = (datetime.now(UTC) + timedelta(minutes=minutes)).isoformat()
        keys = {"Version": 1, "AccessKeyId": ACCESS_KEY, "SecretAccessKey": secret, "Expiration": expiry}
        (tmp_path / "issued").write_text(json.dumps(keys))

    aws_file.write_text(f"[default]\ncredential_process = cat {tmp_path / 'issued'}\n")
    issue(SECRET_KEY, 1)
    store = open_store(s3_store, retry=False)
    assert store.get("a") == store.get("a") == b"1"
    # That the next credentials are refused shows that they, and not the first, signed the request.
    issue("next", 1)
    with pytest.raises(Denied):
        store.get("a")
    issue(SECRET_KEY, -1)
    with pytest.raises(Error, match="cannot get fresh credentials"):
        store.get("a")
    issue(SECRET_KEY, 60)
    assert store.get("a") == b"1"


def test_only_the_first_get_takes_the_long_way(s3_store):
    preload()
    store = open_store(s3_store, retry=False)
    store.put("a", b"12")
    calls = []
    store._client.api.meta.events.register("before-call.s3.GetObject", lambda **_: calls.append(1))
    assert [store.get("a", start, 1) for start in (0, 1, 0)] == [b"1", b"2", b"1"]
    assert len(calls) == 1


def test_a_listing_has_every_page(s3_store):
    store = open_store(s3_store, retry=False)
    for number in range(5):
        store.put(f"k/{number}", b"")
    store._client.api.meta.events.register(
        "before-parameter-build.s3.ListObjectsV2", lambda params, **_: params.update(MaxKeys=2)
    )
    assert [info.key for info in store.list("k/")] == [f"k/{number}" for number in range(5)]


@pytest.mark.parametrize(
    "url", ["s3://", "s3://key:hunter2@bucket/x", "s3://a b/x", "s3://b/../x", "ftp://u:hunter2@h"]
)
def test_a_bad_url_is_refused(url):
    with pytest.raises(Error) as caught:
        open_store(url, retry=False).get("a")
    assert type(caught.value) is Error
    assert "hunter2" not in str(caught.value)


def test_a_directory_needs_no_network_library():
    code = "import sys, indexer.format.names, cache_tiers.stores.opener as o; o.open_store('x'); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True, env=os.environ)
    assert not {"botocore", "requests", "urllib3"} & set(loaded.stdout.split())
