import pytest

from indexer.sources.auth import parse_challenges


@pytest.mark.parametrize(
    ("header", "expected"),
    [
        ('Bearer realm="r",scope="a:b:pull,push c"', [("bearer", {"realm": "r", "scope": "a:b:pull,push c"})]),
        ('BEARER Realm = "r" , SERVICE=s:1,scope=""', [("bearer", {"realm": "r", "service": "s:1", "scope": ""})]),
        ("Bearer realm=https://h/t?a=b", [("bearer", {"realm": "https://h/t?a=b"})]),
        (r'Basic realm="say \"Bearer realm=x\", \\"', [("basic", {"realm": 'say "Bearer realm=x", \\'})]),
        ('Bearer realm="r", Basic realm="b"', [("bearer", {"realm": "r"}), ("basic", {"realm": "b"})]),
        ('Negotiate, Basic, Bearer realm="r"', [("negotiate", {}), ("basic", {}), ("bearer", {"realm": "r"})]),
        ("Bearer scope=a:pull,push,realm=r", [("bearer", {"scope": "a:pull", "realm": "r"}), ("push", {})]),
        ("", []),
    ],
)
def test_challenges(header, expected):
    assert parse_challenges(header) == expected
