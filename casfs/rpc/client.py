"""Calls the methods of generated services."""

from collections.abc import Sequence
from types import ModuleType
from typing import Any

import grpc
from google.protobuf.message_factory import GetMessageClass

from casfs.rpc.statuses import error_of


def call(
    channel: grpc.Channel,
    api: ModuleType,
    method: str,
    /,
    *,
    headers: Sequence[tuple[str, str]] = (),
    timeout: float = 60,
    **fields: object,
) -> Any:
    """Call `SERVICE.METHOD` of a generated module with a request's fields. A stream's replies come as a list."""
    service_name, name = method.split(".")
    service = api.DESCRIPTOR.services_by_name[service_name]
    described = service.methods_by_name[name]
    request, reply = GetMessageClass(described.input_type), GetMessageClass(described.output_type)
    kind: Any = channel.unary_stream if described.server_streaming else channel.unary_unary
    stub = kind(f"/{service.full_name}/{name}", request.SerializeToString, reply.FromString)
    try:
        answer = stub(request(**fields), metadata=tuple(headers), timeout=timeout)
        return list(answer) if described.server_streaming else answer
    except grpc.RpcError as error:
        raise error_of(error.code())(f"{method} failed: {error.details()}") from error
