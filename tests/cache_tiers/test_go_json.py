import msgspec
import pytest

from cache_tiers.go_json import decode


class Inner(msgspec.Struct, rename="pascal"):
    user: str = ""
    cmd: list[str] | None = None


class Outer(msgspec.Struct):
    config: Inner | None = None
    named: dict[str, Inner] | None = None
    size: int = 0


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (b'{"CONFIG": {"uSER": "a"}, "other": {"size": []}}', Outer(Inner("a"))),
        (b'{"config": {"User": "a", "user": "b"}}', Outer(Inner("b"))),
        (b'{"config": {"User": "a", "user": "b", "User": "c"}}', Outer(Inner("c"))),
        (b'{"config": {"User": "a", "user": null, "Cmd": ["x"], "cmd": null}}', Outer(Inner("a"))),
        (b'{"config": {"User": "a", "Cmd": ["x", "y"]}, "Config": {"Cmd": ["z"]}}', Outer(Inner("a", ["z"]))),
        (b'{"config": {"Cmd": ["x", null]}, "size": null}', Outer(Inner(cmd=["x", ""]))),
        (b'{"named": {"a": {"user": "a"}}, "Named": {"A": null}}', Outer(named={"a": Inner("a"), "A": Inner()})),
        (b'\xef\xbb\xbf{"config": {"User": "\xe9\\ud800\\ud83d\\ude00"}}', Outer(Inner("\ufffd\ufffd\U0001f600"))),
        (b"null", Outer()),
        ('\ufeff{"size": 1}', Outer(size=1)),
    ],
)
def test_as_go_reads_it(text, expected):
    assert decode(text, Outer) == expected


@pytest.mark.parametrize(
    "text",
    ["", "[]", '{"size": 1.5}', '{"size": {"a": 1}}', '{"config": [{}]}', '{"config": {"Cmd": {}}}', '{"a": NaN}'],
)
def test_what_go_refuses(text):
    with pytest.raises(ValueError):
        decode(text, Outer)


def test_endless_nesting_is_refused():
    with pytest.raises(ValueError, match="recursion"):
        decode("[" * 100_000, Outer)
