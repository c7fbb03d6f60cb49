"""Serves generated services on a Unix socket, and turns failures into statuses."""

import os
import socket
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import grpc
import structlog
from google.protobuf.descriptor import MethodDescriptor, ServiceDescriptor
from google.protobuf.message_factory import GetMessageClass

from cache_tiers.errors import Error
from casfs.rpc.statuses import status_of

_MAX_SOCKET_PATH = 107

log = structlog.get_logger()

Operation = Callable[[Any], Any]
"""Takes a request and returns its reply, None for an empty reply, or a list of replies for a stream."""


def _handler(method: MethodDescriptor, operation: Operation) -> "grpc.RpcMethodHandler[Any, Any]":
    request_type, reply_type = GetMessageClass(method.input_type), GetMessageClass(method.output_type)

    def handle(request: Any, context: grpc.ServicerContext) -> Any:
        try:
            reply = operation(request)
        except Error as error:
            context.abort(status_of(error), str(error))
        except Exception as error:
            log.exception("request failed", method=method.full_name)
            context.abort(grpc.StatusCode.INTERNAL, f"casfs: {method.name} failed: {error}")
        return iter(reply) if method.server_streaming else reply or reply_type()

    kind = grpc.unary_stream_rpc_method_handler if method.server_streaming else grpc.unary_unary_rpc_method_handler
    return kind(handle, request_type.FromString, reply_type.SerializeToString)


def service(described: ServiceDescriptor, operations: Mapping[str, Operation]) -> grpc.GenericRpcHandler:
    """`operations` has each of the service's methods, by name."""
    handlers = {method.name: _handler(method, operations[method.name]) for method in described.methods}
    return grpc.method_handlers_generic_handler(described.full_name, handlers)


def listen(server: grpc.Server, path: Path, option: str) -> None:
    """Listen on a socket that only this user can reach. `option` is the one that chose the path, for messages."""
    if len(os.fsencode(path)) > _MAX_SOCKET_PATH:
        raise Error(f"the socket path {path} is over {_MAX_SOCKET_PATH} bytes: give {option} a shorter one")
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    # gRPC replaces whatever socket it finds, and containerd's own is an easy one to give by mistake.
    with socket.socket(socket.AF_UNIX) as probe:
        if path.exists() and (not path.is_socket() or probe.connect_ex(str(path)) == 0):
            raise Error(f"{path} is in use: stop what listens there, or give {option} another path")
    try:
        server.add_insecure_port(f"unix:{path}")
    except RuntimeError as error:
        raise Error(f"cannot listen on {path}: give {option} a path that this user can write") from error
    path.chmod(0o600)
