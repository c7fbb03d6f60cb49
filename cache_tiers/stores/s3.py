"""A store in an S3 bucket. Endpoint, region and credentials are boto3's own settings; boto3 renews what expires."""

import base64
import contextlib
import hashlib
import os
import re
import threading
import zlib
from collections.abc import Iterator
from typing import Any

import botocore.exceptions as boto
from botocore.parsers import ResponseParserError

from cache_tiers.errors import Denied, Error, NotFound, Unavailable, Unreachable
from cache_tiers.stores import ranges
from cache_tiers.stores.base import NoStore, ObjectInfo, Pieces, Store, check_key, check_prefix
from cache_tiers.stores.s3_client import BucketClient, NotS3
from cache_tiers.stores.s3_listing import list_objects
from cache_tiers.stores.transport.base import ConnectionFailed

_EXPIRED = {"ExpiredToken", "TokenRefreshRequired", "InvalidToken", "InvalidTokenId", "InvalidAccessKeyId"}
_TRANSIENT = re.compile(
    "Throttl|SlowDown|TooManyRequests|(Request|Bandwidth|Rate|Qps)LimitExceeded|RequestTimeout|PriorRequestNotComplete"
    "|IncompleteBody|BadDigest|XAmzContentSHA256Mismatch|IDPCommunicationError"
)
"""Codes that are worth another attempt, whatever their status. KMS and STS throttle with 400."""
_ENCRYPTIONS = ("AES256", "aws:kms", "aws:kms:dsse")
# The names of S3 Express's directory buckets, and of their access points, have these endings.
_EXPRESS = ("--x-s3", "--xa-s3")


class S3Store(Store):
    def __init__(self, url: str) -> None:
        bucket, _, prefix = url.partition("://")[2].partition("/")
        if not bucket or "@" in url.partition("://")[2] or ":" in bucket:
            raise Error("an S3 store is s3://BUCKET[/PREFIX]: the server goes in AWS_ENDPOINT_URL, keys in AWS_* too")
        self._bucket = bucket
        self._prefix = check_prefix("/".join(filter(None, prefix.split("/"))))
        self.url = f"s3://{bucket}/{self._prefix}".rstrip("/")
        self._lock = threading.Lock()
        self._client: BucketClient | None = None
        self._metadata_was_slow = False
        self._left_marker = False
        self._encryption = _encryption()
        self._pace = ranges.Pace()

    def stream(self, key: str, start: int = 0, length: int | None = None) -> Pieces:
        with self._attempt("read", key) as client:
            response = client.get(self._path(key), ranges.range_header(start, length))
        yield from ranges.read_range(response, start, length, self.describe(key), self._pace)

    def put(self, key: str, data: bytes) -> None:
        options: dict[str, Any] = self._checksum(data) | self._encryption
        with self._attempt("write", key) as client:
            client.api.put_object(Bucket=self._bucket, Key=self._path(key), Body=data, **options)

    def _checksum(self, data: bytes) -> dict[str, Any]:
        """Directory buckets refuse MD5, which is the only checksum that all other servers know."""
        if self._bucket.endswith(_EXPRESS):
            return {"ChecksumCRC32": base64.b64encode(zlib.crc32(data).to_bytes(4)).decode()}
        return {"ContentMD5": base64.b64encode(hashlib.md5(data, usedforsecurity=False).digest()).decode()}

    def delete(self, key: str) -> None:
        try:
            with self._attempt("delete", key) as client:
                answer = client.api.delete_object(Bucket=self._bucket, Key=self._path(key))
            self._left_marker = answer.get("DeleteMarker", False)
        except NoStore:
            raise
        except NotFound:
            pass  # Google Cloud Storage answers this for a missing key, where S3 reports success.

    def keeps_deleted_objects(self) -> bool:
        """The answer to a deletion shows versioning, even to a caller who may not read the bucket's settings."""
        if not self._left_marker:
            with contextlib.suppress(Error), self._attempt("read", "the settings") as client:
                return client.api.get_bucket_versioning(Bucket=self._bucket).get("Status") == "Enabled"
        return self._left_marker

    def stat(self, key: str) -> ObjectInfo:
        with self._attempt("read", key) as client:
            try:
                head = client.api.head_object(Bucket=self._bucket, Key=self._path(key))
            except boto.ClientError as error:
                # The answer to a HEAD has no body, so only a GET tells a throttle from an expired token.
                if error.response.get("Error", {}).get("Code") != "400":
                    raise
                client.get(self._path(key), {}).close()
                raise Unavailable(f"cannot read {self.describe(key)}: the server answered 400") from None
            if "ContentLength" not in head or "LastModified" not in head:
                raise NotS3
        if "html" in head.get("ContentType", ""):
            self.get(key)  # Only the body tells a maintenance page from an object that is labelled as HTML.
        return ObjectInfo(key, head["ContentLength"], head["LastModified"].timestamp())

    def list(self, prefix: str) -> Iterator[ObjectInfo]:
        """Sort the objects by key, which a directory bucket does not do by itself."""
        with self._attempt("list", prefix or "/") as client:
            found = list_objects(
                client.api, self._bucket, self._prefix + check_prefix(prefix), self.describe(prefix or "/")
            )
        # Consoles make empty objects to stand for folders.
        yield from (info._replace(key=info.key.removeprefix(self._prefix)) for info in found if info.key[-1] != "/")

    def _path(self, key: str) -> str:
        return self._prefix + check_key(key)

    def _connect(self, stale: BucketClient | None = None) -> BucketClient:
        with self._lock:
            if self._client is None or self._client is stale or not self._client.credentials:
                self._client = BucketClient(self._bucket, wait_for_metadata=self._metadata_was_slow)
                self._metadata_was_slow = self._client.metadata_timed_out
            return self._client

    @contextlib.contextmanager
    def _attempt(self, action: str, key: str) -> Iterator[BucketClient]:
        client = None
        try:
            client = self._connect()
            try:
                yield client
            except boto.ClientError as error:
                raise self._refusal(client, error, action, key) from None
        except ConnectionFailed as error:
            raise ranges.connection_failure(
                error, action, self.describe(key), client.server if client else ""
            ) from None
        except NotS3:
            raise ranges.web_page_failure(action, self.describe(key)) from None
        except ResponseParserError:
            raise Unavailable(f"cannot {action} {self.describe(key)}: the answer is not valid XML") from None
        except (boto.BotoCoreError, boto.ClientError, RuntimeError) as error:
            raise self._credentials_failure(error) from None

    def _credentials_failure(self, error: Exception) -> Error:
        """boto3's own connections go only to the sources of credentials."""
        problem = f"cannot get credentials for the store {self.url}"
        match error:
            case boto.NoCredentialsError() | boto.PartialCredentialsError():
                advice = "set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE"
                if self._metadata_was_slow:
                    return Unreachable(f"{problem}: the metadata service did not answer; outside EC2, {advice}")
                return Denied(f"no credentials for the store {self.url}: {advice}")
            case boto.ConnectionError() | boto.HTTPClientError():
                return Unavailable(f"{problem}: their source did not answer ({type(error).__name__})")
            case boto.CredentialRetrievalError() | RuntimeError():
                # RuntimeError says that renewed credentials have expired too. Messages can quote a helper's output.
                return Unavailable(f"cannot get fresh credentials for the store {self.url}: check their source")
            case boto.ClientError():
                code, status = _code_and_status(error)
                passing = _TRANSIENT.search(code) or status == 429 or status >= 500
                return (Unavailable if passing else Denied)(f"{problem}: their source answered {code}")
        return Error(f"cannot use the store {self.url}: {' '.join(str(error).split())}")

    def _refusal(self, client: BucketClient, error: boto.ClientError, action: str, key: str) -> Error:
        if error.operation_name.startswith(("Assume", "GetRoleCredentials", "CreateToken")):
            # boto3 asks STS or SSO for credentials when it first signs with them.
            return self._credentials_failure(error)
        code, status = _code_and_status(error)
        if code == "NoSuchBucket":
            return NoStore(f"the bucket {self._bucket} does not exist at {client.server}: create it, or check --store")
        if code in _EXPIRED:
            # boto3 reads a credentials file once. A new client sees what has been written there since.
            old, new = client.credentials, self._connect(stale=client).credentials
            if old and new and old.get_frozen_credentials() != new.get_frozen_credentials():
                return Unavailable(f"the credentials for the store {self.url} had expired ({code})")
            return Denied(f"the credentials for the store {self.url} are unknown or expired ({code}): renew them")
        message = f"cannot {action} {self.describe(key)}: the server answered {status} {code}"
        if _TRANSIENT.search(code) and status not in (429, 503):
            return Unavailable(message)
        if action == "write" and code == "AccessDenied" and not self._encryption:
            return Denied(f"{message}; check the rights, and set CASFS_S3_ENCRYPTION if the bucket demands encryption")
        pause = error.response.get("ResponseMetadata", {}).get("HTTPHeaders", {}).get("retry-after", "")
        return ranges.status_failure(status, "" if code == str(status) else code, action, self.describe(key), pause)


def _code_and_status(error: boto.ClientError) -> tuple[str, int]:
    status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 500)
    return error.response.get("Error", {}).get("Code") or "", status


def _encryption() -> dict[str, str]:
    """Return the arguments of a PUT that ask for server-side encryption."""
    key = os.environ.get("CASFS_S3_KMS_KEY", "").strip()
    typed = os.environ.get("CASFS_S3_ENCRYPTION", "").strip() or (key and "aws:kms")
    if not typed:
        return {}
    if not (kind := {each.lower(): each for each in _ENCRYPTIONS}.get(typed.lower())):
        raise Error(f"CASFS_S3_ENCRYPTION is {typed!r}: expected one of {', '.join(_ENCRYPTIONS)}")
    if key and kind == "AES256":
        raise Error("CASFS_S3_KMS_KEY does not go with CASFS_S3_ENCRYPTION=AES256: use aws:kms, or unset the key")
    return {"ServerSideEncryption": kind} | ({"SSEKMSKeyId": key} if key else {})
