"""Protocol buffer messages from a table, so that no generated code ties casfs to one release of protobuf."""

from types import SimpleNamespace

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

_Field = descriptor_pb2.FieldDescriptorProto
_SCALARS = {
    "string": _Field.TYPE_STRING,
    "bool": _Field.TYPE_BOOL,
    "int32": _Field.TYPE_INT32,
    "int64": _Field.TYPE_INT64,
    "uint64": _Field.TYPE_UINT64,
}

Fields = dict[str, tuple[int, str]]
"""Name -> (number, type). A type is a scalar, a message of the same table, `repeated <type>`, or `map` (of strings)."""


def _describe(message: descriptor_pb2.DescriptorProto, fields: Fields) -> None:
    for name, (number, declared) in fields.items():
        type_ = declared.removeprefix("repeated ")
        single = type_ == declared != "map"
        field = message.field.add(
            name=name, number=number, label=_Field.LABEL_OPTIONAL if single else _Field.LABEL_REPEATED
        )
        if type_ == "map":
            type_ = f"{name.title()}Entry"
            entry = message.nested_type.add(name=type_, options=descriptor_pb2.MessageOptions(map_entry=True))
            _describe(entry, {"key": (1, "string"), "value": (2, "string")})
        field.type = _SCALARS.get(type_, _Field.TYPE_MESSAGE)
        if type_ not in _SCALARS:
            field.type_name = type_


def define(table: dict[str, Fields]) -> SimpleNamespace:
    """Return a class for each message. Only numbers and types go on the wire, so the names are ours to choose."""
    file = descriptor_pb2.FileDescriptorProto(name="table.proto", syntax="proto3")
    for name, fields in table.items():
        _describe(file.message_type.add(name=name), fields)
    return SimpleNamespace(**message_factory.GetMessages([file], descriptor_pool.DescriptorPool()))
