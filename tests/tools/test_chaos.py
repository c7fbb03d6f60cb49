"""The chaos run in its short form. Times and memory are the full run's to judge, on an idle machine."""

import contextlib

import pytest

from tools.bench.results import Result
from tools.stress.reader import OpenFile, expected
from tools.stress.scenarios import SCENARIOS, SHORT, Run


@pytest.fixture(scope="module")
def run(make_directory, minio):
    return Run(make_directory(), minio, SHORT, seed=1)


# The daemon's own tests have each of the situations of the two that are left out.
@pytest.mark.parametrize("name", [name for name in SCENARIOS if name not in ("upsets", "hung-store")])
def test_no_target_is_missed(run, name):
    title, scenario = SCENARIOS[name]
    scenario(run, result := Result(title, "", ""))
    judged = [row for row in result.rows if row.unit != "s" and not row.label.startswith("memory")]
    assert judged and [row.cells() for row in judged if row.missed] == []


@pytest.mark.parametrize("mapped", [False, True])
def test_a_reader_notices_one_wrong_byte(tmp_path, mapped):
    (tmp_path / "file").write_bytes(expected("file", 0, 9999) + bytes([expected("file", 9999, 1)[0] ^ 1]))
    with contextlib.closing(OpenFile(tmp_path / "file")) as file:
        assert file.is_right(5, 9994, mapped) and not file.is_right(5, 9995, mapped)
