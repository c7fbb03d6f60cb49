import dataclasses

import pytest

from indexer.sources import throttling, transport


@pytest.fixture(autouse=True)
def _no_logins_and_no_pauses(monkeypatch, tmp_path):
    for name in (
        "DOCKER_CONFIG",
        "DOCKER_AUTH_CONFIG",
        "REGISTRY_AUTH_FILE",
        "XDG_CONFIG_HOME",
        "NO_PROXY",
        "no_proxy",
    ):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_RUNTIME_DIR", str(tmp_path / "run"))
    monkeypatch.setattr(transport, "RETRIES", dataclasses.replace(transport.RETRIES, first_wait=0))


@pytest.fixture(autouse=True)
def waits(monkeypatch):
    """The seconds that casfs has waited for busy servers, without any time passing."""
    waits = []
    monkeypatch.setattr(throttling, "sleep", waits.append)
    return waits
