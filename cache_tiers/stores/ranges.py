"""What the stores that speak HTTP share: asking for a range, checking the answer, and classifying failures."""

import contextlib
import re
import time
from collections.abc import Mapping

from cache_tiers.errors import Damaged, Denied, Error, NotFound, Unavailable, Unreachable
from cache_tiers.retry import Throttled
from cache_tiers.stores.base import Piece, Pieces
from cache_tiers.stores.transport.base import ConnectionFailed, Response

LONGEST_ERROR_BODY = 64 << 10
_LONGEST_PAUSE = 30

_PIECE_SECONDS = 0.1
_SMALLEST_PIECE = 8 << 10
_FIRST_PIECE = 64 << 10
_LARGEST_PIECE = 1 << 20


class Pace:
    """Sizes a store's pieces so that one takes about a tenth of a second to arrive, whatever the link's speed."""

    def __init__(self) -> None:
        self.latest = _FIRST_PIECE

    def first(self) -> int:
        """A reader may be waiting for the first bytes, and a new connection may be slower than the others."""
        return min(self.latest, _FIRST_PIECE)

    def after(self, size: int, seconds: float) -> int:
        # Bytes that had been buffered arrive in no time, so one quick piece proves little.
        wanted = min(size * _PIECE_SECONDS / max(seconds, 1e-6), 2 * size, _LARGEST_PIECE)
        self.latest = size = max(int(wanted), _SMALLEST_PIECE)
        return size


def range_header(start: int, length: int | None) -> dict[str, str]:
    if length is None:
        return {"Range": f"bytes={start}-"} if start else {}
    # HTTP cannot ask for no bytes.
    return {"Range": f"bytes={start}-{start + max(length, 1) - 1}"}


def _offset_of_body(status: int, headers: Mapping[str, str], start: int, what: str) -> tuple[int, int | None]:
    """Return where in the object the body begins, and the object's size if it is stated."""
    if stated := re.fullmatch(r"bytes (\d+)-\d+/(?:(\d+)|\*)", headers.get("Content-Range", "")):
        if int(stated[1]) <= start:
            return int(stated[1]), int(stated[2]) if stated[2] else None
    elif status == 200:
        size = headers.get("Content-Length", "")
        return 0, int(size) if size.isdecimal() else None
    raise Unavailable(f"cannot read {what}: the server answered with another range than was asked for")


def read_range(response: Response, start: int, length: int | None, what: str, pace: Pace) -> Pieces:
    """Yield the range from a 200 or 206 answer. A server that ignored `Range` is read past what was not asked for."""
    try:
        with contextlib.closing(response):
            body = _without_web_page(response, what)
            position, size = _offset_of_body(body.status, body.headers, start, what)
            end = size if length is None else start + length
            if length and size is not None and start + length > size:
                raise Damaged(f"{what} ends before byte {end}")
            most = pace.first()
            while end is None or position < end:
                limit = start if position < start else end
                began = time.monotonic()
                piece = body.read(most if limit is None else min(most, limit - position))
                if not piece:
                    if end is None:
                        return
                    raise Unavailable(f"cannot read {what}: the body broke off")
                if len(piece) == most:
                    most = pace.after(most, time.monotonic() - began)
                position += len(piece)
                if position > start:
                    yield piece
    except ConnectionFailed as error:
        raise Unavailable(f"cannot read {what}: the body broke off ({error})") from None


def is_html(headers: Mapping[str, str]) -> bool:
    return "html" in headers.get("Content-Type", "").lower()


def _without_web_page(response: Response, what: str) -> Response:
    """Refuse a maintenance or login page. The label alone proves nothing: servers guess it from the key's ending."""
    if not is_html(response.headers) or response.status != 200:
        return response
    opening = bytes(response.read(256))
    if opening.removeprefix(b"\xef\xbb\xbf").lstrip().startswith(b"<"):
        raise web_page_failure("read", what)

    def read(size: int) -> Piece:
        nonlocal opening
        piece, opening = opening[:size], opening[size:]
        return piece or response.read(size)

    return Response(response.status, response.headers, read, response.close)


def web_page_failure(action: str, what: str) -> Unavailable:
    return Unreachable(f"cannot {action} {what}: the server sent a web page, as for maintenance or a proxy's login")


def status_failure(status: int, detail: str, action: str, what: str, retry_after: str = "") -> Error:
    message = f"cannot {action} {what}: the server answered {status} {detail}".rstrip()
    if status in (404, 410):
        return NotFound(f"{what} does not exist")
    if status == 416:
        return Damaged(f"{what} ends before the range that was asked for")
    if status in (401, 403):
        return Denied(f"{message}; check the credentials and their rights (a missing object can also answer so)")
    if status in (429, 503) and retry_after.isdecimal():
        return Throttled(message, min(int(retry_after), _LONGEST_PAUSE))
    if status in (408, 409, 429) or (status >= 500 and status != 501):
        return Unavailable(message)
    return Error(message)


def connection_failure(error: ConnectionFailed, action: str, what: str, server: str) -> Unavailable:
    if error.untrusted:
        advice = "name its CA in AWS_CA_BUNDLE for S3, or in SSL_CERT_FILE"
        return Unreachable(f"the TLS certificate of {server} is not trusted ({error}): {advice}")
    if not error.connected:
        return Unreachable(f"cannot connect to {server} for {what}: {error}; check the address and that it is up")
    return Unavailable(f"cannot {action} {what}: {error}")
