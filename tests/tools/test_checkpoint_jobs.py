from tools.bench.groups.checkpoints import for_each_runtime
from tools.bench.results import Result


def test_a_runtime_that_fails_is_marked_and_costs_the_other_nothing(capsys):
    result = Result("a restore", "a machine", "abc")

    def measure(runtime):
        if runtime == "runc":
            raise RuntimeError("criu gave up")
        result.figure(f"{runtime}: first answer", [1], "s")

    for_each_runtime(result, measure)
    assert [(row.label.partition(":")[0], row.missed) for row in result.rows] == [("runc", True), ("runsc", False)]
    assert "criu gave up" in capsys.readouterr().err
