"""The chaos run's scenarios, at full scale, against MinIO with no slow link. Each is run once."""

import functools

from tools.bench.jobs import job
from tools.bench.results import Result
from tools.bench.rig import Rig
from tools.stress.scenarios import FULL, SCENARIOS, Run


@functools.cache
def _run(rig: Rig) -> Run:
    return Run(rig.enter_context(rig.scratch()), rig.minio, FULL, seed=1)


def _register(name: str) -> None:
    title, scenario = SCENARIOS[name]

    @job(name, title)
    def measure(rig: Rig, result: Result) -> None:
        scenario(_run(rig), result)


for _name in SCENARIOS:
    _register(_name)
