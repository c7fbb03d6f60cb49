"""boto3's S3 client, with a short cut for GET.

Most of what a GET costs in boto3 goes on working out its URL and signing region. So the first one goes through
the client, and later ones follow the same route with only its signer and its connection pool.
"""

import contextlib
import re
import threading
from typing import TYPE_CHECKING, Any, NamedTuple, cast
from urllib.parse import quote, urlsplit

import botocore.config
import botocore.session
from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSPreparedRequest, AWSRequest
from botocore.exceptions import BotoCoreError, ClientError
from botocore.httpsession import ProxyConfiguration
from urllib3 import BaseHTTPResponse

from cache_tiers.errors import Error
from cache_tiers.stores import ranges
from cache_tiers.stores.proxies import Proxies

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client

# A directory bucket's requests are signed for `s3express`, with a session's keys, so they all go through the client.
_SCOPE = re.compile(rb"AWS4-HMAC-SHA256 Credential=[^ ]+/([^/ ]+)/s3/aws4_request")

_preloaded: list[botocore.session.Session] = []


def _config() -> botocore.config.Config:
    return botocore.config.Config(
        max_pool_connections=ranges.CONNECTIONS,
        connect_timeout=ranges.CONNECT_TIMEOUT,
        read_timeout=ranges.READ_TIMEOUT,
        retries={"total_max_attempts": 1, "mode": "standard"},
        tcp_keepalive=True,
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


def _send_small_body_at_once(request: AWSPreparedRequest, **_: object) -> None:
    """boto3 sends `Expect: 100-continue` before every body. That round trip is worth it only for a large one."""
    if int(request.headers.get("Content-Length", 0)) < 1 << 20:
        request.headers.pop("Expect", None)  # type: ignore[attr-defined]  # The stubs name another class.


class _Proxies(ProxyConfiguration):
    """boto3 chooses once, by the endpoint's name without the bucket's, and knows no ranges and no `*.` in NO_PROXY."""

    def __init__(self) -> None:
        super().__init__()
        self._choice = Proxies()

    def proxy_url_for(self, url: str) -> Any:
        return self._choice.for_url(url)


class _Route(NamedTuple):
    base_url: str
    region: str


class BucketClient:
    def __init__(self, bucket: str) -> None:
        try:
            session = _preloaded.pop()
        except IndexError:
            session = botocore.session.get_session()
        try:
            self.api = cast("S3Client", session.create_client("s3", config=_config()))
        except ValueError:
            raise Error("the S3 endpoint is not a URL: set AWS_ENDPOINT_URL to http(s)://HOST[:PORT]") from None
        endpoint = urlsplit(self.api.meta.endpoint_url)
        self.server = f"{endpoint.scheme}://{endpoint.netloc.rpartition('@')[2]}"
        self.credentials = session.get_credentials()
        self._bucket = bucket
        # Not a public attribute. Without it, every GET goes through the client, and boto3 chooses the proxy.
        self._pool = getattr(getattr(self.api, "_endpoint", None), "http_session", None)
        if self._pool:
            self._pool._proxy_config = _Proxies()
        self._route: _Route | None = None
        self._sent = threading.local()
        self.api.meta.events.register("before-send.s3.GetObject", self._note_request)
        self.api.meta.events.register("before-send.s3.PutObject", _send_small_body_at_once)

    def get(self, key: str, headers: dict[str, Any]) -> BaseHTTPResponse:
        """Return the answer with its body unread. Failures are boto3's own."""
        path = quote(key)
        if (route := self._route) and (response := self._get_directly(route, path, headers)):
            return response
        body = self.api.get_object(Bucket=self._bucket, Key=key, **headers)["Body"]
        sent = self._sent.request
        if (scope := _SCOPE.match(sent.headers.get("Authorization", b""))) and sent.url.endswith(path):
            self._route = _Route(sent.url.removesuffix(path), scope[1].decode())
        return cast(BaseHTTPResponse, body.__enter__())

    def _note_request(self, request: AWSPreparedRequest, **_: object) -> None:
        self._sent.request = request

    def _get_directly(self, route: _Route, path: str, headers: dict[str, str]) -> BaseHTTPResponse | None:
        if not self._pool or not self.credentials:
            return None
        request = AWSRequest("GET", route.base_url + path, stream_output=True)
        S3SigV4Auth(self.credentials.get_frozen_credentials(), "s3", route.region).add_auth(request)
        prepared = request.prepare()
        for name, value in headers.items():
            prepared.headers[name] = value
        answer = self._pool.send(prepared)
        if answer.status_code in (200, 206):
            return cast(BaseHTTPResponse, answer.raw)
        found = re.search(rb"<Code>(\w+)</Code>", answer.content)
        if answer.status_code < 400:
            self._route = None
            return None
        code = found[1].decode() if found else str(answer.status_code)
        failure: Any = {"Error": {"Code": code}, "ResponseMetadata": {"HTTPStatusCode": answer.status_code}}
        raise ClientError(failure, "GetObject")
