"""Against mocks of services that speak S3 with differences, as their documentation gives them."""

import base64
import json
import time
import zlib
from datetime import UTC, datetime, timedelta
from urllib.parse import parse_qs, urlsplit

import pytest

from cache_tiers.errors import Denied, Error, Unavailable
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


@pytest.mark.parametrize("code", ["Throttling", "KMS.ThrottlingException", "RequestThrottled", "RequestLimitExceeded"])
def test_throttling_with_400_is_worth_another_attempt(mocked, code):
    answers = [(200, b"1", {})]
    store = mocked(lambda request: answers.pop() if answers else refusal(400, code), "s3://images")
    assert store.get("a") == b"1"
    for call in (store.get, store.stat, store.delete, lambda key: store.put(key, b""), lambda _: list(store.list(""))):
        with pytest.raises(Unavailable, match=f"400 {code}"):
            call("a")


def test_a_stated_pause_is_passed_on(mocked):
    store = mocked(lambda request: (*refusal(503, "SlowDown")[:2], {"Retry-After": "7"}), "s3://images")
    with pytest.raises(Unavailable) as caught:
        store.get("a")
    assert caught.value.pause == 7


def test_a_bucket_in_another_region(mocked):
    regions = []

    def respond(request):
        regions.append(request.headers["Authorization"].split("/")[2])
        if regions[-1] != "eu-west-1":
            return *refusal(301, "PermanentRedirect")[:2], {"x-amz-bucket-region": "eu-west-1"}
        return 200, b"1" * (request.command == "GET"), {}

    store = mocked(respond, "s3://images")
    assert store.get("a") == store.get("a") == b"1"
    store.put("a", b"1")
    assert regions == ["us-east-1", *["eu-west-1"] * 3]


def test_the_bucket_in_the_hosts_name(mock_server, monkeypatch, tmp_path):
    (tmp_path / "config").write_text("[default]\ns3 =\n  addressing_style = virtual\n")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://s3.corp.test")
    monkeypatch.setenv("HTTP_PROXY", f"127.0.0.1:{mock_server(lambda request: (200, request.path.encode(), {}))}")
    store = open_store("s3://images", retry=False)
    assert store.get("a") == store.get("a") == b"http://images.s3.corp.test/a"


@pytest.mark.parametrize(
    ("kind", "key", "sent"),
    [
        ("aes256", "", ("AES256", None)),
        ("aws:kms", "", ("aws:kms", None)),
        ("", "alias/images\n", ("aws:kms", "alias/images")),
        (" aws:kms:dsse", "alias/images", ("aws:kms:dsse", "alias/images")),
    ],
)
def test_a_bucket_that_demands_encryption(mocked, monkeypatch, kind, key, sent):
    def respond(request):
        names = ("x-amz-server-side-encryption", "x-amz-server-side-encryption-aws-kms-key-id")
        return (200, b"", {}) if tuple(map(request.headers.get, names)) == sent else refusal(403, "AccessDenied")

    with pytest.raises(Denied, match="set CASFS_S3_ENCRYPTION"):
        mocked(respond, "s3://images").put("a", b"1")
    monkeypatch.setenv("CASFS_S3_ENCRYPTION", kind)
    monkeypatch.setenv("CASFS_S3_KMS_KEY", key)
    mocked(respond, "s3://images").put("a", b"1")


@pytest.mark.parametrize(
    ("kind", "message"), [("kms", "expected one of AES256, aws:kms"), ("AES256", "does not go with")]
)
def test_encryption_that_makes_no_sense_is_refused(monkeypatch, kind, message):
    monkeypatch.setenv("CASFS_S3_ENCRYPTION", kind)
    monkeypatch.setenv("CASFS_S3_KMS_KEY", "alias/images")
    with pytest.raises(Error, match=message):
        open_store("s3://images")


@pytest.fixture
def _no_keys(monkeypatch):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")


@pytest.mark.slow
@pytest.mark.usefixtures("_no_keys")
def test_a_slow_metadata_service_is_waited_for(mocked, mock_server, monkeypatch):
    def metadata(request):
        if request.path.endswith("/role"):
            time.sleep(1.2)
            keys = {"AccessKeyId": "k", "SecretAccessKey": "s", "Token": "t", "Expiration": "2100-01-01T00:00:00Z"}
            return 200, json.dumps(keys).encode(), {}
        return 200, b"role", {}

    monkeypatch.setenv("AWS_EC2_METADATA_SERVICE_ENDPOINT", f"http://127.0.0.1:{mock_server(metadata)}")
    monkeypatch.delenv("AWS_EC2_METADATA_DISABLED")
    store = mocked(lambda request: (200, b"1", {}), "s3://images")
    with pytest.raises(Unavailable, match="the metadata service did not answer"):
        store.get("a")
    assert store.get("a") == b"1"


@pytest.mark.usefixtures("_no_keys")
@pytest.mark.parametrize(
    ("status", "code", "kind"), [(400, "Throttling", Unavailable), (503, "Down", Unavailable), (403, "No", Denied)]
)
def test_an_answer_from_sts_is_not_the_buckets(mocked, monkeypatch, tmp_path, status, code, kind):
    (tmp_path / "token").write_text("token")
    monkeypatch.setenv("AWS_WEB_IDENTITY_TOKEN_FILE", str(tmp_path / "token"))
    monkeypatch.setenv("AWS_ROLE_ARN", "arn:aws:iam::123456789012:role/node")
    answer = status, f"<ErrorResponse><Error><Code>{code}</Code></Error></ErrorResponse>".encode(), {}
    with pytest.raises(kind, match=f"cannot get credentials .* their source answered {code}"):
        mocked(lambda request: answer, "s3://images").get("a")
