"""JSON that other container tools wrote, read as they read it: by the rules of Go's `encoding/json`.

A field's key matches in any letter case. Of two keys for one field the later wins, but two objects are merged. Null
empties a list or a map, and leaves any other field as it was. Text that is not Unicode becomes U+FFFD.
"""

import functools
import json
import re
import types
from typing import Any, NoReturn, TypeVar, get_args, get_origin

import msgspec

T = TypeVar("T")


def decode(data: bytes | str, shape: type[T]) -> T:
    """`shape` is made of structs, lists, dicts, scalars and `X | None`. A `ValueError` never quotes the data."""
    text = data if isinstance(data, str) else data.decode(errors="replace")
    try:
        # An object stays a tuple of pairs, which keeps repeated keys.
        parsed = json.loads(text.removeprefix("\ufeff"), object_pairs_hook=tuple, parse_constant=_refuse)
        return msgspec.convert(_element(parsed, shape), shape)
    except (msgspec.ValidationError, RecursionError) as error:
        raise ValueError(str(error)) from None


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not JSON")


def _element(value: Any, shape: Any) -> Any:
    """Decode a value that is not a struct's field. It cannot be left out, so null gives the empty value."""
    if value is None:
        return {} if _fields(shape) else (get_origin(shape) or shape)()
    return _merged(None, value, shape)


def _merged(earlier: Any, value: Any, shape: Any) -> Any:
    if isinstance(value, str):
        return re.sub("[\ud800-\udfff]", "\ufffd", value)
    if isinstance(value, list) and get_origin(shape) is list:
        return [_element(item, get_args(shape)[0]) for item in value]
    if not isinstance(value, tuple):
        return value
    result = earlier if isinstance(earlier, dict) else {}
    if get_origin(shape) is dict:
        return result | {_element(key, str): _element(item, get_args(shape)[1]) for key, item in value}
    fields = _fields(shape)
    for key, item in value:
        if field := fields.get(key.casefold()):
            name, inner = field
            if item is not None:
                result[name] = _merged(result.get(name), item, inner)
            elif get_origin(inner):
                result.pop(name, None)
    return result


@functools.cache
def _fields(shape: Any) -> dict[str, tuple[str, Any]]:
    """Map a struct's case-folded keys to their own spelling and their type, without any `| None`."""
    if get_origin(shape) or not issubclass(shape, msgspec.Struct):
        return {}
    return {
        field.encode_name.casefold(): (
            field.encode_name,
            get_args(field.type)[0] if isinstance(field.type, types.UnionType) else field.type,
        )
        for field in msgspec.structs.fields(shape)
    }
