import os

import pytest


@pytest.fixture(autouse=True)
def _no_fsync(monkeypatch):
    """These tests write thousands of small objects, and none of them cuts the power."""
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
