"""boto3's S3 client, sending through casfs's transport, with a short cut for GET.

Most of what a GET costs in boto3 goes on working out its URL and signing region. So the first one goes through
the client, and later ones follow the same route with only its signer.
"""

import contextlib
import io
import os
import re
import threading
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple, cast
from urllib.parse import quote

import botocore.config
import botocore.session
from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest, AWSResponse
from botocore.credentials import Credentials
from botocore.exceptions import BotoCoreError, ClientError

from cache_tiers.errors import Error
from cache_tiers.stores import ranges
from cache_tiers.stores.transport import Transport
from cache_tiers.stores.transport.base import Response, origin

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client

# A directory bucket's requests are signed for `s3express`, with a session's keys, so they all go through the client.
_SCOPE = re.compile(r"AWS4-HMAC-SHA256 Credential=[^ ]+/([^/ ]+)/s3/aws4_request")
_LONGEST_ANSWER = 64 << 20
_SLOW_METADATA_SECONDS = 5
_RESULTS = {
    "ListObjectsV2": rb"<(\w+:)?ListBucket",
    "PutObject": rb"\A\s*\Z|<PutObject",
    "DeleteObject": rb"\A\s*\Z|<Delete",
}
"""What the body of a success holds. boto3 takes any other body, such as a maintenance page, for an empty result."""

_preloaded: list[botocore.session.Session] = []


class NotS3(Exception):
    """A request was answered with success, and with a body that S3 would not send."""


def _config() -> botocore.config.Config:
    return botocore.config.Config(
        # The time-outs are for the clients that boto3 derives from this one to get credentials.
        connect_timeout=5,
        read_timeout=15,
        retries={"total_max_attempts": 1, "mode": "standard"},
        # A PUT carries a signed checksum that servers compute anyway. SHA-256 would be a second pass at both ends.
        s3={"payload_signing_enabled": False},
        # Other makers' servers do not know the checksums that boto3 sends by default.
        request_checksum_calculation="when_required",
        response_checksum_validation="when_required",
    )


def preload() -> None:
    """Warm a session for the first client. Made-up credentials keep boto3 from asking the network for real ones."""
    with contextlib.suppress(BotoCoreError, ValueError):
        session = botocore.session.get_session()
        client: Any = session.create_client("s3", config=_config(), aws_access_key_id="-", aws_secret_access_key="-")
        client.generate_presigned_url("get_object", {"Bucket": "none", "Key": "none"})
        _preloaded[:] = [session]


def _find_credentials(session: botocore.session.Session) -> tuple[Credentials | None, bool]:
    """Also tell whether the metadata service timed out, which boto3 hides: only the time that it took shows it."""
    began = time.monotonic()
    credentials = session.get_credentials()
    waited = time.monotonic() - began >= session.get_config_variable("metadata_service_timeout")
    asked = os.environ.get("AWS_EC2_METADATA_DISABLED", "").lower() != "true"
    return credentials, not credentials and asked and waited


class _Route(NamedTuple):
    base_url: str
    region: str


class _Body(io.BytesIO):
    """A body in the shape that boto3 reads."""

    def stream(self) -> Iterator[bytes]:
        yield self.getvalue()


class BucketClient:
    def __init__(self, bucket: str, *, wait_for_metadata: bool = False) -> None:
        """`wait_for_metadata` gives the instance's metadata service longer than boto3's one second."""
        if wait_for_metadata:
            _preloaded.clear()
        try:
            session = _preloaded.pop()
        except IndexError:
            session = botocore.session.get_session()
        session.set_default_client_config(_config())
        if wait_for_metadata:
            timeout = max(session.get_config_variable("metadata_service_timeout"), _SLOW_METADATA_SECONDS)
            session.set_config_variable("metadata_service_timeout", timeout)
        self.credentials, self.metadata_timed_out = _find_credentials(session)
        try:
            self.api = cast("S3Client", session.create_client("s3", config=_config()))
        except ValueError:
            raise Error("the S3 endpoint is not a URL: set AWS_ENDPOINT_URL to http(s)://HOST[:PORT]") from None
        self.server = origin(self.api.meta.endpoint_url)
        self._bucket = bucket
        self._transport = Transport(session.get_config_variable("ca_bundle"))
        self._route: _Route | None = None
        self._download = threading.local()
        self.api.meta.events.register("before-send.s3", cast(Any, self._send))

    def get(self, key: str, headers: dict[str, Any]) -> Response:
        """Return the answer with its body unread. A refusal is boto3's `ClientError`."""
        path = quote(key)
        if (route := self._route) and (response := self._get_directly(route, path, headers)):
            return response
        self.api.get_object(Bucket=self._bucket, Key=key, **headers)
        url, authorization, response = vars(self._download).pop("answered")
        if (scope := _SCOPE.match(authorization)) and url.endswith(path):
            self._route = _Route(url.removesuffix(path), scope[1])
        return cast(Response, response)

    def _send(self, request: Any, event_name: str, **_: object) -> AWSResponse:
        """boto3 calls this with each signed request, and sends nothing itself when it is given an answer."""
        operation = event_name.rpartition(".")[2]
        headers = {name: each.decode() if isinstance(each, bytes) else each for name, each in request.headers.items()}
        headers.pop("Expect", None)
        body = request.body.read() if hasattr(request.body, "read") else request.body
        response = self._transport.send(request.method, request.url, headers, body)
        if operation == "GetObject" and response.status < 300:
            self._download.answered = request.url, headers.get("Authorization", ""), response
            return AWSResponse(request.url, response.status, cast(Any, {}), _Body())
        content = response.content(_LONGEST_ANSWER)
        if response.status < 300 and not re.search(_RESULTS.get(operation, b""), content):
            raise NotS3
        return AWSResponse(request.url, response.status, cast(Any, dict(response.headers.items())), _Body(content))

    def _get_directly(self, route: _Route, path: str, headers: dict[str, str]) -> Response | None:
        if not self.credentials:
            return None
        url = route.base_url + path
        request = AWSRequest("GET", url)
        S3SigV4Auth(self.credentials.get_frozen_credentials(), "s3", route.region).add_auth(request)
        response = self._transport.send("GET", url, dict(request.headers.items(), **headers))
        if response.status in (200, 206):
            return response
        found = re.search(rb"<Code>([\w.]+)</Code>", response.content(ranges.LONGEST_ERROR_BODY))
        if response.status < 400:
            self._route = None
            return None
        metadata = {"HTTPStatusCode": response.status, "HTTPHeaders": response.headers}
        code = found[1].decode() if found else str(response.status)
        raise ClientError(cast(Any, {"Error": {"Code": code}, "ResponseMetadata": metadata}), "GetObject")
