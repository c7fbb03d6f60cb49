import pytest

from cache_tiers.errors import Error
from indexer.sources.reference import is_loopback, parse_reference

DIGEST = "sha256:" + "ab" * 32


@pytest.mark.parametrize(
    ("text", "parts", "familiar"),
    [
        ("ubuntu", ("docker.io", "library/ubuntu", None, None), "ubuntu"),
        ("index.docker.io/library/ubuntu:24.04", ("docker.io", "library/ubuntu", "24.04", None), "ubuntu:24.04"),
        ("team/app:5000", ("docker.io", "team/app", "5000", None), "team/app:5000"),
        ("host:5000/a/b:tag", ("host:5000", "a/b", "tag", None), "host:5000/a/b:tag"),
        ("localhost/a__b", ("localhost", "a__b", None, None), "localhost/a__b"),
        ("[::1]:5000/a", ("[::1]:5000", "a", None, None), "[::1]:5000/a"),
        (f"r.example/a:1@{DIGEST}", ("r.example", "a", "1", DIGEST), "r.example/a:1"),
        (f"ubuntu@{DIGEST}", ("docker.io", "library/ubuntu", None, DIGEST), "ubuntu:sha256-abababababab"),
    ],
)
def test_references(text, parts, familiar):
    reference = parse_reference(text)
    assert (reference, reference.familiar()) == (parts, familiar)


@pytest.mark.parametrize(
    "text", ["", "Ubuntu", "a:", "a//b", "a/../b", "a@sha256:12", "a b", "a" * 600, "a" * 60 + "!"]
)
def test_malformed_references(text):
    with pytest.raises(Error, match="not an image source"):
        parse_reference(text)


def test_a_password_in_a_reference_is_not_repeated():
    with pytest.raises(Error, match="docker login") as refusal:
        parse_reference("me:hunter2@r.example/a")
    assert "hunter2" not in str(refusal.value)


def test_loopback():
    assert all(map(is_loopback, ["localhost:5000", "127.0.0.2", "[::1]:5000", "[::1]"]))
    assert not any(map(is_loopback, ["localhost.example", "127.0.0.1.example:80", "192.0.2.1"]))
