"""A store in an S3 bucket. Endpoint, region and credentials are boto3's own settings; boto3 renews what expires."""

import base64
import contextlib
import hashlib
import threading
import zlib
from collections.abc import Generator, Iterator
from typing import Any

import botocore.exceptions as boto
from botocore.parsers import ResponseParserError
from urllib3.exceptions import HTTPError

from cache_tiers.errors import Denied, Error, NotFound, Unavailable
from cache_tiers.stores import ranges
from cache_tiers.stores.base import NoStore, ObjectInfo, Store, check_key, check_prefix
from cache_tiers.stores.s3_client import BucketClient

# The answer to a HEAD has no body, so there an expired token is a bare 400.
_EXPIRED = {"ExpiredToken", "TokenRefreshRequired", "InvalidToken", "InvalidTokenId", "InvalidAccessKeyId", "400"}
_TRANSIENT = {"RequestTimeout", "SlowDown", "IncompleteBody", "BadDigest", "XAmzContentSHA256Mismatch"}
# The names of S3 Express's directory buckets, and of their access points, end so.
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

    def stream(self, key: str, start: int = 0, length: int | None = None) -> Generator[bytes, None, None]:
        with self._attempt("read", key) as client:
            response = client.get(self._path(key), ranges.range_header(start, length))
        yield from ranges.read_range(response, start, length, self.describe(key))

    def put(self, key: str, data: bytes) -> None:
        checksum = self._checksum(data)
        with self._attempt("write", key) as client:
            client.api.put_object(Bucket=self._bucket, Key=self._path(key), Body=data, **checksum)

    def _checksum(self, data: bytes) -> dict[str, Any]:
        """Directory buckets refuse MD5, which is the only checksum that all other servers know."""
        if self._bucket.endswith(_EXPRESS):
            return {"ChecksumCRC32": base64.b64encode(zlib.crc32(data).to_bytes(4)).decode()}
        return {"ContentMD5": base64.b64encode(hashlib.md5(data, usedforsecurity=False).digest()).decode()}

    def delete(self, key: str) -> None:
        try:
            with self._attempt("delete", key) as client:
                client.api.delete_object(Bucket=self._bucket, Key=self._path(key))
        except NoStore:
            raise
        except NotFound:
            pass  # Google Cloud Storage's answer for a missing key, where S3 reports success.

    def stat(self, key: str) -> ObjectInfo:
        with self._attempt("read", key) as client:
            head = client.api.head_object(Bucket=self._bucket, Key=self._path(key))
        return ObjectInfo(key, head["ContentLength"], head["LastModified"].timestamp())

    def list(self, prefix: str) -> Iterator[ObjectInfo]:
        """In the order of the keys, which a directory bucket does not keep by itself."""
        found = self._list(prefix)
        yield from sorted(found) if self._bucket.endswith(_EXPRESS) else found

    def _list(self, prefix: str) -> Iterator[ObjectInfo]:
        with self._attempt("list", prefix or "/") as client:
            pages = client.api.get_paginator("list_objects_v2")
            for page in pages.paginate(Bucket=self._bucket, Prefix=self._prefix + check_prefix(prefix)):
                for item in page.get("Contents", []):
                    # Consoles make empty objects to stand for folders.
                    if not item["Key"].endswith("/"):
                        key = item["Key"].removeprefix(self._prefix)
                        yield ObjectInfo(key, item["Size"], item["LastModified"].timestamp())

    def _path(self, key: str) -> str:
        return self._prefix + check_key(key)

    def _connect(self, stale: BucketClient | None = None) -> BucketClient:
        with self._lock:
            if self._client is None or self._client is stale or not self._client.credentials:
                self._client = BucketClient(self._bucket)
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
        except (boto.ConnectionError, boto.HTTPClientError, ResponseParserError, HTTPError) as error:
            server = client.server if client else "the source of credentials"
            raise ranges.connection_failure(error, action, self.describe(key), server) from None
        except (boto.NoCredentialsError, boto.PartialCredentialsError):
            advice = "set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE"
            raise Denied(f"no credentials for the store {self.url}: {advice}") from None
        except (boto.CredentialRetrievalError, RuntimeError):
            # RuntimeError says that renewed credentials have expired too. Messages here can quote a helper's output.
            raise Unavailable(f"cannot get fresh credentials for the store {self.url}: check their source") from None
        except boto.ClientError as error:
            code = error.response.get("Error", {}).get("Code")
            raise Denied(f"cannot get credentials for the store {self.url}: their source answered {code}") from None
        except boto.BotoCoreError as error:
            raise Error(f"cannot use the store {self.url}: {' '.join(str(error).split())}") from None

    def _refusal(self, client: BucketClient, error: boto.ClientError, action: str, key: str) -> Error:
        code = error.response.get("Error", {}).get("Code", "")
        status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 500)
        if code == "NoSuchBucket":
            return NoStore(f"the bucket {self._bucket} does not exist at {client.server}: create it, or check --store")
        if code in _EXPIRED:
            # boto3 reads a credentials file once. A new client sees what has been written there since.
            old, new = client.credentials, self._connect(stale=client).credentials
            if old and new and old.get_frozen_credentials() != new.get_frozen_credentials():
                return Unavailable(f"the credentials for the store {self.url} had expired ({code})")
            if code != "400":
                return Denied(f"the credentials for the store {self.url} are unknown or expired ({code}): renew them")
        if code in _TRANSIENT:
            return Unavailable(f"cannot {action} {self.describe(key)}: the server answered {status} {code}")
        return ranges.status_failure(status, "" if code == str(status) else code, action, self.describe(key))
