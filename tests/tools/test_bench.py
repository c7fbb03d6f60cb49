import re

import pytest

from tools.bench import report, results
from tools.bench.commands import run, run_for_peak
from tools.bench.jobs import all_jobs
from tools.bench.programs import python


def cold_start_result(seconds):
    result = results.Result("a start", "a machine", "abc")
    result.ratio(report.AGAINST_WARM, seconds, [2, 2, 9], at_most=1.3)
    result.ratio(report.AGAINST_CONTAINERD, [30], seconds, at_least=6)
    return result


def test_a_target_is_judged_on_the_ratio_of_medians():
    met, missed = cold_start_result([2.5, 2.4, 60]), cold_start_result([6])
    assert met.rows[0].cells() == ("time against warm", "1.25x (2.5 s / 2 s)", "3 / 3", "at most 1.3x", "met")
    assert [row.missed for row in met.rows + missed.rows] == [False, False, True, True]


def test_one_job_is_replaced_and_the_page_around_the_table_is_kept(tmp_path):
    path, page = tmp_path / "results.json", tmp_path / "page.md"
    peers = results.Result("the peers", "a machine", "abc")
    theirs = {report.ESTARGZ: 23, report.ESTARGZ_RECORDED: 11, report.SOCI: 12, report.PARALLEL_PULL: 20}
    for profile, ours in (False, 5), (True, 3):
        peers.ratio(report.pulled_against_warm(profile=profile), [ours], [2])
        for peer, seconds in theirs.items():
            peers.ratio(report.faster_than(peer, profile=profile), [seconds], [ours])
    results.merge(path, {"profile": cold_start_result([9]), "no-profile": cold_start_result([4]), "peers": peers})
    results.merge(path, {"profile": cold_start_result([2.5])})
    page.write_text(f"above\n{report.BEGIN}\nstale\n{report.END}\nbelow\n")

    report.write_table(page, results.load(path))
    report.draw_chart(tmp_path / "chart.svg", results.load(path))

    text = page.read_text()
    assert text.startswith("above\n") and text.endswith("below\n") and "stale" not in text
    assert "1.25x" in text and "2x (4 s / 2 s)" in text and "9 s" not in text
    assert "| SOCI, against casfs with a profile | 4x (12 s / 3 s) | 1 |" in text
    bars = re.findall(r">(\d+)\.0 s<", (tmp_path / "chart.svg").read_text())
    assert list(map(int, bars)) == [2, 3, 5, 11, 12, 20, 23]


def test_the_table_has_only_the_selected_rows_that_were_measured():
    start, other = cold_start_result([6]), results.Result("another job", "another machine", "abc")
    start.figure("not selected", [123])
    other.figure("fetched", [456], "MB")

    assert report.markdown({"profile": start, "another": other}).splitlines()[2:] == [
        "| **`import torch` on an empty node** | | |",
        "| With a profile, against warm | 3x (6 s / 2 s); misses its target of at most 1.3x | 1 |",
        "| containerd 1.6, against casfs with a profile | 5x (30 s / 6 s); misses its target of at least 6x | 1 |",
        "",
        "Measured on a machine.",
    ]


def test_a_command_that_fails_has_no_time():
    with pytest.raises(RuntimeError, match="exited with 3"):
        run("sh", "-c", "exit 3")


def test_a_peak_counts_memory_that_was_freed_again():
    _, peak = run_for_peak(*python("import time; data = b'x' * 100_000_000; del data; time.sleep(1)"))
    assert 100 < peak < 150


def test_the_table_has_its_jobs():
    selected = {each.job for selection in report.SELECTION.values() for each in selection}
    assert selected <= {job.name for job in all_jobs()}
