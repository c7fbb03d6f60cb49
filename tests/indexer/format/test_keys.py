"""Keys as users really give them."""

import subprocess

import pytest

from cache_tiers.errors import Error
from indexer.format import keys
from tests.support.signing import Key, holding

ONE, TWO = Key.new(), Key.new()
SPELLINGS = {
    "clean": lambda text: text,
    "BOM and CRLF": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "one line": lambda text: text.replace("\n", " "),
    "escaped": lambda text: text.replace("\n", "\\n"),
    "with a comment": lambda text: f"# release\n{text}\n\n",
}


@pytest.mark.parametrize("in_file", [False, True])
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_each_spelling_gives_the_same_keys(tmp_path, monkeypatch, spelling, in_file):
    with holding(ONE, trust=[TWO]):
        expected = keys.trusted_keys()
    for name, text in (keys.SIGNING_KEY, ONE.secret), (keys.TRUST, TWO.public):
        (tmp_path / name).write_bytes(SPELLINGS[spelling](text).encode())
        monkeypatch.setenv(name, str(tmp_path / name) if in_file else SPELLINGS[spelling](text))
    assert keys.trusted_keys() == expected
    assert len(expected) == 2


def test_openssl_makes_and_reads_the_same_keys():
    def openssl(*words, text=None):
        return subprocess.run(["openssl", *words], input=text, text=True, capture_output=True, check=True).stdout

    secret = openssl("genpkey", "-algorithm", "ed25519")
    public = keys.public_pem(keys.public_half(keys.load_signing_key(secret, "a key")))
    assert public == openssl("pkey", "-pubout", text=secret)
    assert openssl("pkey", "-pubout", text=ONE.secret) == ONE.public


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        (keys.TRUST, ONE.secret, "holds a secret key"),
        (keys.TRUST, ONE.public + TWO.public[:50], "must hold whole Ed25519 public keys"),
        (keys.TRUST, "/absent/release.pub", "cannot read /absent/release.pub"),
        (keys.TRUST, "/dev/null", "holds no key"),
        (keys.TRUST, ",", "must hold whole"),
        (keys.SIGNING_KEY, ONE.public, "must hold one whole Ed25519 secret key"),
        (keys.SIGNING_KEY, ONE.secret.partition("\n")[2], "cannot read the file"),
    ],
    ids=range(7),
)
def test_a_bad_setting_is_an_error_that_shows_no_secret(monkeypatch, name, value, message):
    monkeypatch.setenv(name, value)
    with pytest.raises(Error, match=message) as raised:
        keys.trusted_keys()
    assert ONE.secret.splitlines()[1] not in str(raised.value)
