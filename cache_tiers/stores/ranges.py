"""What the S3 and HTTP stores share: asking for a range, checking the answer, and classifying failures."""

import re
from collections.abc import Generator, Mapping

import urllib3

from cache_tiers.errors import Damaged, Denied, Error, NotFound, Unavailable, Unreachable
from cache_tiers.stores.base import piece_size

CONNECTIONS = 160
CONNECT_TIMEOUT = 5.0
READ_TIMEOUT = 15.0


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


def read_range(
    response: urllib3.BaseHTTPResponse, start: int, length: int | None, what: str
) -> Generator[bytes, None, None]:
    """Yield the range from a 200 or 206 answer. A server that ignored `Range` is read past what was not asked for."""
    try:
        position, size = _offset_of_body(response.status, response.headers, start, what)
        end = size if length is None else start + length
        if length and size is not None and start + length > size:
            raise Damaged(f"{what} ends before byte {end}")
        most = piece_size(length)
        while end is None or position < end:
            limit = start if position < start else end
            piece = response.read(most if limit is None else min(most, limit - position), decode_content=False)
            if not piece:
                if end is None:
                    return
                raise Unavailable(f"cannot read {what}: the body broke off")
            position += len(piece)
            if position > start:
                yield piece
    except (urllib3.exceptions.HTTPError, OSError) as error:
        raise Unavailable(f"cannot read {what}: the body broke off") from error
    finally:
        # urllib3 has taken the connection back if the body was read to its end. Otherwise this drops it.
        response.close()
        response.release_conn()


def status_failure(status: int, detail: str, action: str, what: str) -> Error:
    message = f"cannot {action} {what}: the server answered {status} {detail}".rstrip()
    if status in (404, 410):
        return NotFound(f"{what} does not exist")
    if status == 416:
        return Damaged(f"{what} ends before the range that was asked for")
    if status in (401, 403):
        return Denied(f"{message}; check the credentials and their rights (a missing object can also answer so)")
    if status in (408, 409, 429) or (status >= 500 and status != 501):
        return Unavailable(message)
    return Error(message)


def connection_failure(error: BaseException, action: str, what: str, server: str) -> Error:
    """Name the innermost cause. The libraries' own messages hold whole URLs, which may carry secrets."""
    chain = [error]
    while (cause := chain[-1].__cause__ or chain[-1].__context__) and cause not in chain:
        chain.append(cause)
    root = chain[-1]
    reason = "timed out" if isinstance(root, TimeoutError) else getattr(root, "strerror", None) or type(root).__name__
    if verdict := getattr(root, "verify_message", None):
        advice = "name its CA in AWS_CA_BUNDLE for S3, or in REQUESTS_CA_BUNDLE"
        return Error(f"the TLS certificate of {server} is not trusted ({verdict}): {advice}")
    # A refused connection and an unknown host are both subclasses of this.
    if any(isinstance(link, urllib3.exceptions.ConnectTimeoutError) for link in chain):
        return Unreachable(f"cannot connect to {server} for {what}: {reason}; check the address and that it is up")
    return Unavailable(f"cannot {action} {what}: {reason}")
