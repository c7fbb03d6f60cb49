import pytest

from indexer.platforms import ANY, choose, normalise


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("x86_64", "linux/amd64"),
        ("Linux/AArch64", "linux/arm64"),
        ("linux/arm64/v8", "linux/arm64"),
        ("linux/arm/v6", "linux/arm/v6"),
        ("linux/amd64/", "linux/amd64"),
        (ANY, ANY),
    ],
)
def test_one_spelling(given, expected):
    assert normalise(given) == expected


def test_choose():
    assert choose("arm64", ["linux/amd64", ANY, "linux/arm64/v8"]) == "linux/arm64/v8"
    assert choose("arm64", ["linux/amd64", ANY]) == ANY
    assert choose("linux/amd64/v3", ["linux/amd64", "linux/amd64/v2"]) == "linux/amd64/v2"
    assert choose("armv7l", ["linux/arm/v5", "linux/arm/v6", "linux/arm64"]) == "linux/arm/v6"
    assert choose("amd64", ["linux/amd64/v4", "windows/amd64"]) is None
