"""containerd's filter language, as `List` takes it: `labels."a.b"==x,parent!="",name~=^k8s,labels.c`."""

import json
import re
from collections.abc import Callable, Sequence

from casfs.rpc.errors import Invalid
from casfs.snapshotter.records import Snapshot

Filter = Callable[[Snapshot], bool]

_QUOTED = r'"(?:[^"\\]|\\.)*"'
_NAME = rf"(?:\w+|{_QUOTED})"
_VALUE = rf'{_QUOTED}|/(?:[^/\\]|\\.)*/|\|(?:[^|\\]|\\.)*\||[^\s,"]+'
_SELECTOR = re.compile(rf"\s*({_NAME}(?:\.{_NAME})*)\s*(?:(==|!=|~=)\s*({_VALUE}))?\s*(?:,(?!\s*\Z)|\Z)")


def _unquote(text: str) -> str:
    return str(json.loads(text)) if text.startswith('"') else text


def _field(snapshot: Snapshot, path: list[str]) -> str | None:
    if path[0] == "labels":
        return snapshot.labels.get(".".join(path[1:]))
    return {"name": snapshot.name, "parent": snapshot.parent, "kind": snapshot.kind}.get(path[0])


def _selector(field: str, operator: str | None, value: str) -> Filter:
    path = [_unquote(name) for name in re.findall(_NAME, field)]
    if operator is None:
        return lambda snapshot: _field(snapshot, path) is not None
    wanted = _unquote(value)
    if operator == "==":
        return lambda snapshot: _field(snapshot, path) == wanted
    if operator == "!=":
        return lambda snapshot: (_field(snapshot, path) or "") != wanted
    pattern = re.compile(value[1:-1] if value[0] in "/|" else wanted)
    return lambda snapshot: pattern.search(_field(snapshot, path) or "") is not None


def _selectors(text: str) -> list[Filter]:
    selectors = []
    at = 0
    try:
        while at < len(text):
            if not (match := _SELECTOR.match(text, at)):
                raise ValueError(f"expected FIELD, FIELD==VALUE, FIELD!=VALUE or FIELD~=PATTERN at column {at + 1}")
            selectors.append(_selector(*match.groups()))
            at = match.end()
    except (ValueError, re.error) as error:
        raise Invalid(f"cannot read the filter {text!r}: {error}") from error
    return selectors


def parse_filters(texts: Sequence[str]) -> Filter:
    """A snapshot passes if all the selectors of any one filter hold, or if there is no filter."""
    choices = [_selectors(text) for text in texts or [""]]
    return lambda snapshot: any(all(holds(snapshot) for holds in choice) for choice in choices)
