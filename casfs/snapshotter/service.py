"""The Snapshots service: turns gRPC requests into snapshot operations, and failures into statuses."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import grpc
import structlog

from cache_tiers.errors import Error, NotFound, Unavailable
from casfs.snapshotter.api import KINDS, METHODS, SERVICE, messages
from casfs.snapshotter.errors import Exists, Invalid
from casfs.snapshotter.mounts import Mount
from casfs.snapshotter.records import Snapshot
from casfs.snapshotter.snapshots import Snapshots

log = structlog.get_logger()

_STATUSES = {
    Exists: grpc.StatusCode.ALREADY_EXISTS,
    Invalid: grpc.StatusCode.INVALID_ARGUMENT,
    NotFound: grpc.StatusCode.NOT_FOUND,
    Unavailable: grpc.StatusCode.UNAVAILABLE,
}
_LIST_BATCH = 100

Fields = dict[str, Any]


def _time(ns: int) -> Fields:
    return {"seconds": ns // 10**9, "nanos": ns % 10**9}


def _info(snapshot: Snapshot) -> Fields:
    return {
        "name": snapshot.name,
        "parent": snapshot.parent,
        "kind": KINDS[snapshot.kind],
        "created_at": _time(snapshot.created_ns),
        "updated_at": _time(snapshot.updated_ns),
        "labels": snapshot.labels,
    }


def _mounts(mount: Mount) -> Fields:
    return {"mounts": [mount._asdict()]}


@contextlib.contextmanager
def _reporting(method: str, context: grpc.ServicerContext) -> Iterator[None]:
    try:
        yield
    except Error as error:
        statuses = (status for kind, status in _STATUSES.items() if isinstance(error, kind))
        context.abort(next(statuses, grpc.StatusCode.FAILED_PRECONDITION), str(error))
    except Exception as error:
        log.exception("snapshotter request failed", method=method)
        context.abort(grpc.StatusCode.INTERNAL, f"casfs: {method} failed: {error}")


def _unary(method: str, operation: Callable[[Any], Fields | None]) -> "grpc.RpcMethodHandler[Any, Any]":
    request_type, response_type = METHODS[method]

    def handle(request: Any, context: grpc.ServicerContext) -> Any:
        with _reporting(method, context):
            return response_type(**operation(request) or {})

    return grpc.unary_unary_rpc_method_handler(handle, request_type.FromString, response_type.SerializeToString)


def handlers(snapshots: Snapshots) -> grpc.GenericRpcHandler:
    def list_(request: Any, context: grpc.ServicerContext) -> Iterator[Any]:
        with _reporting("List", context):
            found = snapshots.select(request.filters)
        for at in range(0, len(found), _LIST_BATCH):
            yield messages.ListResponse(info=map(_info, found[at : at + _LIST_BATCH]))

    operations: dict[str, Callable[[Any], Fields | None]] = {
        "Prepare": lambda r: _mounts(snapshots.prepare(r.key, r.parent, r.labels)),
        "View": lambda r: _mounts(snapshots.view(r.key, r.parent, r.labels)),
        "Mounts": lambda r: _mounts(snapshots.mounts(r.key)),
        "Commit": lambda r: snapshots.commit(r.name, r.key, r.labels),
        "Remove": lambda r: snapshots.remove(r.key),
        "Stat": lambda r: {"info": _info(snapshots.stat(r.key))},
        "Update": lambda r: {"info": _info(snapshots.update(r.info.name, r.info.labels, r.update_mask.paths))},
        "Usage": lambda r: dict(zip(("size", "inodes"), snapshots.usage(r.key), strict=True)),
        "Cleanup": lambda _: snapshots.cleanup(),
    }
    table = {method: _unary(method, operation) for method, operation in operations.items()}
    table["List"] = grpc.unary_stream_rpc_method_handler(
        list_, messages.ListRequest.FromString, messages.ListResponse.SerializeToString
    )
    return grpc.method_handlers_generic_handler(SERVICE, table)
