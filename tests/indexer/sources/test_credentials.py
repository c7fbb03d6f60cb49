import base64
import errno
import json
import os
from pathlib import Path

import pytest

from cache_tiers.errors import Error
from indexer.sources.base import SourceOptions
from indexer.sources.credentials import find_credential
from indexer.sources.reference import parse_reference


def auths(*pairs):
    return {"auths": {key: {"auth": base64.b64encode(login.encode()).decode()} for key, login in pairs}}


def save(path, document, encoding="utf-8"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(document, indent=1), encoding, newline="\r\n")
    return path


def find(text="r.example/team/app", **options):
    return find_credential(parse_reference(text), SourceOptions(**options))


@pytest.fixture
def helper(tmp_path, monkeypatch):
    def install(script):
        program = tmp_path / "docker-credential-test"
        program.write_text(f"#!/bin/sh\n{script}\n")
        program.chmod(0o755)
        save(tmp_path / ".docker/config.json", {"auths": {"r.example": {}}, "credHelpers": {"r.example": "test"}})

    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    return install


def test_each_place_overrides_the_one_before(tmp_path, monkeypatch):
    assert find() is None
    monkeypatch.setenv("REGISTRY_AUTH_FILE", str(tmp_path / "named"))
    for place in (".docker/config.json", ".config/containers/auth.json", "run/containers/auth.json", "named"):
        save(tmp_path / place, auths(("r.example", f"{place}:p:w")), "utf-8-sig")
        assert find().login == (place.encode(), b"p:w")
    monkeypatch.setenv("DOCKER_AUTH_CONFIG", json.dumps({"auths": {"r.example": {"username": "u", "password": "p"}}}))
    assert find().login == (b"u", b"p")
    assert find(auth_file=save(tmp_path / "given", {})) is None


def test_the_most_specific_key_counts(tmp_path):
    keys = ["https://r.example/v2/", "r.example/team", "https://index.docker.io/v1/"]
    save(tmp_path / ".docker/config.json", auths(*((key, f"{place}:pw") for place, key in enumerate(keys))))
    assert [find(text).login[0] for text in ("r.example/teams/a", "r.example/team/a", "ubuntu")] == [b"0", b"1", b"2"]
    assert find("r.example:5000/team/a") is None


@pytest.mark.parametrize(
    ("image", "best_first"),
    [
        (
            "r.example/team/app",
            "r.example/team/app r.example/team r.example r.example/v2/ https://r.example/team https://r.example/v1/ "
            "http://r.example https://r.example/other",
        ),
        ("r.example:5000/app", "r.example:5000 R.example:5000/ https://r.example:5000"),
        (
            "ubuntu",
            "docker.io/library docker.io https://index.docker.io/v1/ index.docker.io https://registry-1.docker.io "
            "https://index.docker.io/v1/refresh-token",
        ),
    ],
)
def test_the_most_exact_key_wins_in_any_order(tmp_path, image, best_first):
    keys, unrelated = best_first.split(), ["r.example/tea", "r.example/team/app/x", "r.example:1", "https://example"]
    for start in range(len(keys) + 1):
        for order in 1, -1:
            entries = {key: {"username": key} for key in (keys[start:] + unrelated)[::order]}
            found = find(image, auth_file=save(tmp_path / "given", {"auths": entries}))
            assert (found and found.login[0].decode()) == next(iter(keys[start:]), None)


def test_the_most_exact_key_names_the_helper(tmp_path, helper):
    helper("""echo '{"Username": "u", "Secret": "s"}'""")
    helpers = {"r.example": "test", "https://r.example": "retired"}
    assert find(auth_file=save(tmp_path / "given", {"credHelpers": helpers})).login == (b"u", b"s")


def test_a_file_that_cannot_be_read_is_an_error_only_when_it_was_asked_for(tmp_path, monkeypatch):
    save(tmp_path / ".docker/config.json", auths(("r.example", "u:p")))
    unreadable = save(tmp_path / ".config/containers/auth.json", {})
    read_bytes = Path.read_bytes

    def read_as_another_user(path):  # No mode stops root.
        if path == unreadable:
            raise PermissionError(errno.EACCES, "Permission denied")
        return read_bytes(path)

    monkeypatch.setattr(Path, "read_bytes", read_as_another_user)
    warnings = []
    assert find(warn=warnings.append).login == (b"u", b"p")
    assert [str(unreadable) in warning for warning in warnings] == [True]
    with pytest.raises(Error, match="cannot read the auth file"):
        find(auth_file=unreadable)


def test_files_and_helpers_are_read_as_go_reads_them(tmp_path, helper):
    entries = {"other": None, "r.example": {"auth": None, "UserName": "u", "PASSWORD": "p", "identityToken": "t"}}
    found = find(auth_file=save(tmp_path / "given", {"Auths": entries, "credsStore": None}))
    assert (found.login, found.identity_token) == ((b"u", b"p"), "t")
    helper("""echo '{"ServerURL": null, "username": "u", "secret": "s"}'""")
    assert find().login == (b"u", b"s")


def test_helpers(helper):
    helper("""echo '{"Username": "'$1-$(cat)'", "Secret": "s"}'""")
    assert find().login == (b"get-r.example", b"s")
    helper("""echo '{"Username": "<token>", "Secret": "hunter2"}'""")
    assert (find().login, find().identity_token) == (None, "hunter2")
    assert "hunter2" not in repr(find())


@pytest.mark.parametrize(
    ("script", "count"), [("echo credentials not found in keychain; exit 1", 0), ("echo hunter2", 1), ("exit 3", 1)]
)
def test_a_helper_that_gives_nothing(helper, script, count):
    helper(script)
    warnings = []
    assert find(warn=warnings.append) is None
    assert len(warnings) == count
    assert "hunter2" not in str(warnings)


@pytest.mark.parametrize("text", ['{"auths": {"r.example": {"auth": "hunter2"}}}', '{"auths": "hunter2"}', "hunter2"])
def test_a_bad_file_is_named_but_not_quoted(tmp_path, text):
    (tmp_path / "auth.json").write_text(text)
    with pytest.raises(Error, match=r"auth\.json") as refusal:
        find(auth_file=tmp_path / "auth.json")
    assert "hunter2" not in str(refusal.value)
