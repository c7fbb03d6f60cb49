"""Which gRPC status stands for which error, in both directions."""

from grpc import StatusCode

from cache_tiers.errors import Denied, Error, NotFound, Unavailable
from casfs.rpc.errors import Exists, Invalid

_STATUSES = {
    Exists: StatusCode.ALREADY_EXISTS,
    Invalid: StatusCode.INVALID_ARGUMENT,
    NotFound: StatusCode.NOT_FOUND,
    Denied: StatusCode.PERMISSION_DENIED,
    Unavailable: StatusCode.UNAVAILABLE,
}


def status_of(error: Error) -> StatusCode:
    found = (status for kind, status in _STATUSES.items() if isinstance(error, kind))
    return next(found, StatusCode.FAILED_PRECONDITION)


def error_of(status: StatusCode) -> type[Error]:
    return next((kind for kind, each in _STATUSES.items() if each == status), Error)
