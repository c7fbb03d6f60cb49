"""Against mocks of services that speak S3 with differences, as their documentation gives them."""

import base64
import zlib
from datetime import UTC, datetime, timedelta
from urllib.parse import parse_qs, urlsplit

import pytest

from cache_tiers.errors import Denied
from cache_tiers.stores.base import NoStore
from cache_tiers.stores.opener import open_store


def refusal(status, code):
    return status, f"<Error><Code>{code}</Code></Error>".encode(), {}


class DirectoryBucket:
    def __init__(self):
        self.objects = {}
        self.sessions = 0
        self.lifetime = timedelta(minutes=5)

    def __call__(self, request):
        url = urlsplit(request.path)
        query, key = parse_qs(url.query, keep_blank_values=True), url.path[1:].partition("/")[2]
        if "session" in query:
            return self.new_session()
        signed = f"Credential=key{self.sessions}/" in request.headers["Authorization"]
        if not signed or request.headers["x-amz-s3session-token"] != f"token{self.sessions}":
            return refusal(403, "AccessDenied")
        if "list-type" in query:
            return self.listing(query["prefix"][0])
        if request.command == "GET":
            return 200, self.objects[key], {}
        if "Content-MD5" in request.headers:
            return refusal(501, "NotImplemented")
        if base64.b64decode(request.headers["x-amz-checksum-crc32"]) != zlib.crc32(request.body).to_bytes(4, "big"):
            return refusal(400, "BadDigest")
        self.objects[key] = request.body
        return 200, b"", {}

    def new_session(self):
        self.sessions += 1
        fields = {"AccessKeyId": f"key{self.sessions}", "SecretAccessKey": "s", "SessionToken": f"token{self.sessions}"}
        fields["Expiration"] = (datetime.now(UTC) + self.lifetime).isoformat()
        text = "".join(f"<{name}>{value}</{name}>" for name, value in fields.items())
        return 200, f"<CreateSessionResult><Credentials>{text}</Credentials></CreateSessionResult>".encode(), {}

    def listing(self, prefix):
        if prefix[-1:] not in ("", "/"):
            return refusal(400, "InvalidRequest")
        item = "<Contents><Key>{}</Key><Size>1</Size><LastModified>2024-01-01T00:00:00Z</LastModified></Contents>"
        text = "".join(item.format(key) for key in self.objects if key.startswith(prefix))
        return 200, f"<ListBucketResult>{text}</ListBucketResult>".encode(), {}


@pytest.fixture
def mocked(mock_server, monkeypatch):
    def open_on(respond, url):
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{mock_server(respond)}")
        return open_store(url, retry=False)

    return open_on


@pytest.mark.parametrize("prefix", ["", "/p"])
def test_a_directory_bucket(mocked, prefix):
    bucket = DirectoryBucket()
    store = mocked(bucket, f"s3://images--use1-az4--x-s3{prefix}")
    for key in ("k/b", "z", "k/a"):
        store.put(key, key.encode())
    assert [store.get(key) for key in ("k/a", "k/b", "z")] == [b"k/a", b"k/b", b"z"]
    assert [info.key for info in store.list("")] == ["k/a", "k/b", "z"]
    assert [info.key for info in store.list("k")] == ["k/a", "k/b"]
    assert bucket.sessions == 1


def test_a_session_is_renewed_before_it_expires(mocked):
    bucket = DirectoryBucket()
    bucket.objects["a"], bucket.lifetime = b"1", timedelta(seconds=9)
    store = mocked(bucket, "s3://images--use1-az4--x-s3")
    assert store.get("a") == b"1"
    before = bucket.sessions
    assert store.get("a") == b"1"
    assert bucket.sessions > before


def test_a_session_that_is_refused(mocked):
    with pytest.raises(Denied, match="403 AccessDenied"):
        mocked(lambda request: refusal(403, "AccessDenied"), "s3://images--use1-az4--x-s3").get("a")


def test_deleting_a_missing_key_may_answer_404(mocked):
    answers = [refusal(404, "NoSuchBucket"), (404, b"", {}), refusal(404, "NoSuchKey")]
    store = mocked(lambda request: answers.pop(), "s3://images")
    store.delete("a")
    store.delete("a")
    with pytest.raises(NoStore):
        store.delete("a")
