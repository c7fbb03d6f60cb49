"""The registry of jobs. To add some, put a module in tools/bench/groups:

@job("example", "`true`, on an empty cache")
def example(rig: Rig, result: Result) -> None:
    starts = [cold_start(rig, plain_store(rig), APP, ["true"]) for _ in range(rig.runs)]
    result.figure("time", [start.seconds for start in starts], "s", at_most=1)
"""

import importlib
import pkgutil
from collections.abc import Callable
from typing import NamedTuple

from tools.bench import groups
from tools.bench.results import Result
from tools.bench.rig import Rig

Measure = Callable[[Rig, Result], None]


class Job(NamedTuple):
    name: str
    title: str
    measure: Measure

    @property
    def group(self) -> str:
        return self.measure.__module__.rpartition(".")[2]


_JOBS: dict[str, Job] = {}


def job(name: str, title: str) -> Callable[[Measure], Measure]:
    def register(measure: Measure) -> Measure:
        if name in _JOBS:
            raise ValueError(f"two jobs are named {name}")
        _JOBS[name] = Job(name, title, measure)
        return measure

    return register


def all_jobs() -> list[Job]:
    for module in pkgutil.iter_modules(groups.__path__):
        importlib.import_module(f"{groups.__name__}.{module.name}")
    return sorted(_JOBS.values(), key=lambda job: job.group)
