"""The manual's settings for containerd, as each real containerd reads them."""

import re
import shutil

import pytest

from casfs.observe import checks
from tests.support.walkthroughs import CHECKOUT

RECIPES = re.findall(r"(?s)```toml\n(.*?)```", (CHECKOUT / "docs/containerd.md").read_text())


@pytest.mark.conda
@pytest.mark.parametrize(("program", "recipe"), [("containerd", 0), ("containerd2", 1)])
def test_doctor_fails_where_an_image_could_claim_a_repository(tmp_path, monkeypatch, program, recipe):
    (tmp_path / "containerd").write_text(f'#!/bin/sh\nexec {shutil.which(program)} -c {tmp_path}/config.toml "$@"')
    (tmp_path / "containerd").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))

    def statuses(config):
        (tmp_path / "config.toml").write_text(config)
        return [finding.status for finding in checks.check_containerd()]

    assert statuses(RECIPES[recipe]) == ["ok"]
    assert statuses(RECIPES[recipe].replace("disable_snapshot_annotations = false", "")) == ["failed"]
    assert statuses("version = 2") == []
