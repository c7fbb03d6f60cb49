"""A store in an S3 bucket. Endpoint, region and credentials are boto3's own settings; boto3 renews what expires."""

import contextlib
import threading
from collections.abc import Generator, Iterator
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

import boto3
import botocore.config
import botocore.exceptions as boto_errors
import botocore.loaders
import botocore.session
from botocore.parsers import ResponseParserError
from urllib3.exceptions import HTTPError

from cache_tiers.errors import Denied, Error, Unavailable
from cache_tiers.stores import ranges
from cache_tiers.stores.base import NoStore, ObjectInfo, Store, check_key, check_prefix

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client

_CONFIG = botocore.config.Config(
    max_pool_connections=ranges.CONNECTIONS,
    connect_timeout=ranges.CONNECT_TIMEOUT,
    read_timeout=ranges.READ_TIMEOUT,
    retries={"total_max_attempts": 1, "mode": "standard"},
    tcp_keepalive=True,
    # Other makers' servers do not know the checksums that boto3 sends by default.
    request_checksum_calculation="when_required",
    response_checksum_validation="when_required",
)
_EXPIRED = {"ExpiredToken", "TokenRefreshRequired", "InvalidToken", "InvalidTokenId", "InvalidAccessKeyId"}
_PASSING = {"RequestTimeout", "SlowDown", "IncompleteBody", "BadDigest", "XAmzContentSHA256Mismatch"}

# Holds the parsed service model, which is most of what a new client costs.
_loader = botocore.loaders.create_loader()


def _new_client(**settings: Any) -> "S3Client":
    session = botocore.session.get_session()
    session.register_component("data_loader", _loader)
    return boto3.Session(botocore_session=session).client("s3", config=_CONFIG, **settings)


def preload() -> None:
    """Build a client that is never used. Its made-up credentials keep boto3 from asking the network for real ones."""
    with contextlib.suppress(boto_errors.BotoCoreError, ValueError):
        client = _new_client(aws_access_key_id="none", aws_secret_access_key="none")
        client.generate_presigned_url("get_object", {"Bucket": "none", "Key": "none"})


class S3Store(Store):
    def __init__(self, url: str) -> None:
        bucket, _, prefix = url.partition("://")[2].partition("/")
        if not bucket or "@" in bucket or ":" in bucket:
            raise Error("an S3 store is s3://BUCKET[/PREFIX]: the server goes in AWS_ENDPOINT_URL, keys in AWS_* too")
        self._bucket = bucket
        self._prefix = check_prefix("/".join(filter(None, prefix.split("/"))))
        self.url = f"s3://{bucket}/{self._prefix}".rstrip("/")
        self._lock = threading.Lock()
        self._current: S3Client | None = None
        self._server = "S3"

    def _client(self) -> "S3Client":
        with self._lock:
            if self._current is None:
                try:
                    self._current = _new_client()
                except ValueError:
                    raise Error("the S3 endpoint is not a URL: set AWS_ENDPOINT_URL to http(s)://HOST[:PORT]") from None
                endpoint = urlsplit(self._current.meta.endpoint_url)
                self._server = f"{endpoint.scheme}://{endpoint.netloc.rpartition('@')[2]}"
            return self._current

    def _what(self, key: str) -> str:
        return f"{key} in the store {self.url}"

    def _object(self, key: str) -> dict[str, Any]:
        return {"Bucket": self._bucket, "Key": self._prefix + check_key(key)}

    def stream(self, key: str, start: int = 0, length: int | None = None) -> Generator[bytes, None, None]:
        arguments = self._object(key) | ranges.range_header(start, length)
        with self._classified("read", key):
            body: Any = self._client().get_object(**arguments)["Body"]
        yield from ranges.read_range(body._raw_stream, start, length, self._what(key))

    def put(self, key: str, data: bytes) -> None:
        with self._classified("write", key):
            self._client().put_object(**self._object(key), Body=data)

    def delete(self, key: str) -> None:
        with self._classified("delete", key):
            self._client().delete_object(**self._object(key))

    def stat(self, key: str) -> ObjectInfo:
        with self._classified("read", key):
            head = self._client().head_object(**self._object(key))
        return ObjectInfo(key, head["ContentLength"], head["LastModified"].timestamp())

    def list(self, prefix: str) -> Iterator[ObjectInfo]:
        with self._classified("list", prefix or "/"):
            pages = self._client().get_paginator("list_objects_v2")
            for page in pages.paginate(Bucket=self._bucket, Prefix=self._prefix + check_prefix(prefix)):
                for item in page.get("Contents", []):
                    # Consoles make empty objects to stand for folders.
                    if not item["Key"].endswith("/"):
                        yield ObjectInfo(
                            item["Key"][len(self._prefix) :], item["Size"], item["LastModified"].timestamp()
                        )

    @contextlib.contextmanager
    def _classified(self, action: str, key: str) -> Iterator[None]:
        try:
            yield
        except boto_errors.ClientError as error:
            raise self._refusal(error, action, key) from None
        except (boto_errors.ConnectionError, boto_errors.HTTPClientError, ResponseParserError, HTTPError) as error:
            raise ranges.connection_failure(error, action, self._what(key), self._server) from None
        except (boto_errors.NoCredentialsError, boto_errors.PartialCredentialsError):
            self._current = None
            raise Denied(
                f"no credentials for the store {self.url}: set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE"
            ) from None
        except (boto_errors.CredentialRetrievalError, RuntimeError):
            # boto3 raises RuntimeError when renewed credentials have expired too. Its message can quote a helper's output.
            raise Unavailable(f"cannot get fresh credentials for the store {self.url}: check their source") from None
        except boto_errors.BotoCoreError as error:
            raise Error(f"cannot use the store {self.url}: {' '.join(str(error).split())}") from None

    def _refusal(self, error: boto_errors.ClientError, action: str, key: str) -> Error:
        code = error.response.get("Error", {}).get("Code", "")
        status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 500)
        if code == "NoSuchBucket":
            return NoStore(f"the bucket {self._bucket} does not exist at {self._server}: create it, or check --store")
        if code in _EXPIRED:
            # boto3 reads a credentials file once. A new client sees what has been written there since.
            self._current = None
            return Denied(f"the credentials for the store {self.url} are unknown or expired ({code}): renew them")
        if code in _PASSING:
            return Unavailable(f"cannot {action} {self._what(key)}: the server answered {status} {code}")
        return ranges.status_failure(status, "" if code == str(status) else code, action, self._what(key))
